"""`skerry run`: a service of its own for one job. And `skerry resume`, which can start it again."""

import os
from contextlib import suppress
from typing import Any

from typer import Exit

from skerry.cli.embedded import local_service
from skerry.cli.extras import require
from skerry.cli.jobs import announce, default_output, pause_and_tell, report
from skerry.cli.kept import KeptRun
from skerry.cli.local import check_room, read_local_spec
from skerry.cli.options import JobId, Json, NoUpload, Output, Overrides, SpecFile, Watch
from skerry.cli.terminal import note, plain, terminal, waiting
from skerry.faults import SkerryError, SpecError
from skerry.job import JobState
from skerry.sdk.blocking import Client, Job
from skerry.sdk.local import is_path
from skerry.sdk.places import Target, located, place_at
from skerry.spec.changes import apply_changes
from skerry.spec.files import read_changes

LOG_LINES_ON_FAILURE = 30
BEST = "best"


def run(
    spec: SpecFile, output: Output = None, overrides: Overrides = None, as_json: Json = False
) -> None:
    """Train one job here, with no set-up, and save the model. Ctrl-C pauses it."""
    job_spec = read_local_spec(spec, overrides or ())
    if fault := _unwritable(output or "out"):
        raise SpecError.at("--output", fault)
    adapter = job_spec.lora and job_spec.lora.adapter
    export = adapter and adapter.removesuffix("/adapter")  # a merged model's is in there
    written = [located(output)] if output else []
    if job_spec.checkpoint.keep_best:
        written += [f"{each}/{BEST}" for each in written]
    for source in filter(is_path, (job_spec.model.name, job_spec.model.tokenizer, adapter, export)):
        if os.path.realpath(str(source)) in map(os.path.realpath, written):
            raise SpecError.at("--output", f"the job reads its model from {source}. Name another.")
    require("run", "service", "worker")  # before a folder is made for it
    with KeptRun.new() as kept, local_service("run", job_spec.workers(), kept.home) as client:
        with waiting("Reading the model"):
            check_room(job_spec, client)
            job = client.submit(job_spec, upload=False)
        _see_through(job, kept, output or default_output(job), as_json)


def resume(
    job_id: JobId,
    watch: Watch = False,
    overrides: Overrides = None,
    no_upload: NoUpload = False,
    as_json: Json = False,
) -> None:
    """Go on with a job that has stopped or succeeded, or with an interrupted `run`."""
    changes = read_changes(overrides or ())
    if kept := KeptRun.find(job_id):
        _run_again(kept, changes, as_json)
        return
    with waiting("Uploading and checking"):
        job = Client().job(job_id).resume(changes, upload=not no_upload)
    announce(job, watch, as_json)


def _run_again(kept: KeptRun, changes: dict[str, Any], as_json: bool) -> None:
    spec, _ = apply_changes(kept.job.spec, changes)
    if fault := _unwritable(kept.output):
        raise SkerryError(f"The model is to go to {kept.output}, but {fault}")
    with kept, local_service("resume", spec.workers(), kept.home) as client:
        check_room(spec, client)
        job = client.job(kept.job.id)
        if not job.state.at_rest:  # its command was killed
            pause_and_tell(job)
        if changes or job.state != JobState.SUCCEEDED:  # or only the download is left
            job.resume(changes, upload=False)
        _see_through(job, kept, kept.output, as_json)


def _see_through(job: Job, kept: KeptRun, output: Target, as_json: bool) -> None:
    try:
        kept.note(job, output)
        report(job, as_json)
        folder, best = job.download(output), _download_best(job, output)
    except KeyboardInterrupt:
        with suppress(SkerryError):
            pause_and_tell(job)
            note(f"Job {job.id} is {job.state} at step {job.step}.")
        with suppress(OSError):  # the first note will do
            kept.note(job, output)
        raise
    except Exit:
        # Shown now, since `skerry logs` has no service to ask afterwards.
        for line in job.logs()[-LOG_LINES_ON_FAILURE:] if job.attempt else []:
            note(f"[rank {line.rank}] {line.text}", "dim")
        kept.needed = job.step > 0
        raise
    kept.needed = False
    is_adapter = (job.spec.get("lora") or {}).get("merge") is False
    what = "adapter, for peft's AutoPeftModelForCausalLM," if is_adapter else "model"
    terminal(stderr=as_json).print(plain(f"The {what} is in {folder}"))
    if best:
        terminal(stderr=as_json).print(plain(best))


def _download_best(job: Job, output: Target) -> str | None:
    """Its checkpoint goes with the run. Returns what to say of it."""
    for each in job.checkpoints() if job.spec["checkpoint"].get("keep_best") else ():
        if each.best:
            folder = job.download(place_at(output).at(BEST), each.step)
            return f"That of step {each.step}, with the lowest held-out loss, is in {folder}"
    return None


def _unwritable(output: Target) -> str | None:
    """Why the model could not be saved there. Better found out now than after the training."""
    try:
        place_at(output).check()
    except SkerryError as error:
        return str(error)
    return None
