"""Each job as one run of Weights & Biases, under the job's id.

W&B's own step must rise, and a job's goes back after a fault. So W&B's is the event's `seq`, and
the job's is the charts' axis. The library uploads in the background, and tells only at a run's end
that all has arrived. After a crash the job is offered again, and the library passes over the steps
that the resumed run already has.
"""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from skerry.job import JobState
from skerry.spec.variants import sweep_of
from skerry_service.rights import for_watchers
from skerry_service.store import Job, StoredEvent
from skerry_service.trackers.tracker import TIMEOUT_S, Tracker, ends_with, has_news, points, samples

_SETTINGS = {
    "init_timeout": TIMEOUT_S,
    "finish_timeout": TIMEOUT_S,
    "finish_timeout_raises": True,
    "stop_on_fatal_error": True,
    # The rest would describe the server and not the job, in part from a cloud's metadata address.
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "sagemaker_disable": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class _Open(NamedTuple):
    run: Any
    stopped: threading.Event
    """The library has given up on uploading, or somebody has pressed W&B's stop button."""

    def check(self) -> None:
        if self.stopped.is_set():
            raise ConnectionError("W&B has stopped the run, or refused its data.")

    def finish(self, exit_code: int = 0) -> None:
        self.run.finish(exit_code=exit_code)
        self.check()


class WandbRuns(Tracker):
    def __init__(self, project: str, folder: Path) -> None:
        """The runs' files go to `wandb` in that folder."""
        os.environ["WANDB_ERROR_REPORTING"] = "false"  # its telemetry too
        os.environ.setdefault("WANDB_SILENT", "true")  # or it warns of each step that it skips
        self._project, self._folder = project, folder
        self._open: dict[str, _Open] = {}

    def send(self, job: Job, events: Sequence[StoredEvent]) -> Iterator[int]:
        if job.started_at or job.state.at_rest:  # no run is kept open for the first wait
            try:
                self._log(job, events)
            except Exception:
                with suppress(Exception):
                    self.release(job.id)
                raise
            if ends_with(job, events):
                is_cut_short = job.state in (JobState.FAILED, JobState.CANCELLED)
                self._open.pop(job.id).finish(int(is_cut_short))
        yield events[-1].seq

    def holds(self, job_id: str) -> bool:
        return job_id in self._open

    def release(self, job_id: str) -> None:
        self._open.pop(job_id).finish()

    def _log(self, job: Job, events: Sequence[StoredEvent]) -> None:
        if is_new := job.id not in self._open:
            self._begin(job)
        self._open[job.id].check()
        run = self._open[job.id].run
        if is_new or has_news(events):
            run.name, run.tags = job.name, job.tags
            run.config.update(_inert(job.spec) | {"owner": job.owner}, allow_val_change=True)
            run.summary.update({"state": job.state.value, "reason": for_watchers(job.reason)})
        rows: dict[int, Mapping[str, object]] = {
            point.seq: {"step": point.step, "_timestamp": point.time.timestamp(), **point.values}
            for point in points(events)
        }
        for sample in samples(job, events):
            texts = {"sample/prompt": sample.prompt, "sample/text": sample.text}
            rows[sample.seq or 0] = {"step": sample.step, **_inert(texts)}
        for seq in sorted(rows):
            run.log(rows[seq], step=seq, commit=True)

    def _begin(self, job: Job) -> None:
        import wandb  # late, since it takes seconds, and reads the environment

        stopped = threading.Event()  # by default the library would send the server a SIGINT
        run = wandb.init(
            project=self._project,
            dir=self._folder,
            id=job.id,
            name=job.name,
            group=sweep_of(job.tags),
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(**_SETTINGS, stop_fn=stopped.set),
        )
        self._open[job.id] = _Open(run, stopped)
        run.define_metric("*", step_metric="step")


def _inert(value: Any) -> Any:
    """In a config, the library takes some texts and maps for artifacts, and looks them up."""
    if isinstance(value, dict):
        return {key: _inert(item) for key, item in value.items() if key != "_type"}
    if isinstance(value, list):
        return list(map(_inert, value))
    return f" {value}" if isinstance(value, str) and value.startswith("wandb-") else value
