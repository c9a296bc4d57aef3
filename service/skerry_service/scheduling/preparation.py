"""What a waiting job needs before it can be placed: its model's sizes, and its data as tokens."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from skerry.faults import SpecError
from skerry.job import JobState
from skerry.spec import JobSpec
from skerry_service.cluster import Cluster, ClusterError
from skerry_service.planning import Speeds
from skerry_service.scheduling.sizing import Planner, needs_speeds
from skerry_service.scheduling.tasks import Tasks
from skerry_service.store import Job, Store

PREPARING = "Its data is being prepared."
MAX_PREPARING = 8
_RETRY_S = 2.0

Confine = Callable[[JobSpec, bool], None]
"""Raises `SpecError` if the spec now reaches too far. With true, its data is read already."""


class Preparation:
    def __init__(
        self,
        store: Store,
        cluster: Cluster,
        tasks: Tasks,
        stopping: threading.Event,
        confine: Confine,
    ) -> None:
        self._store, self._cluster, self._tasks, self._stopping = store, cluster, tasks, stopping
        self._confine = confine
        self._planners: dict[str, tuple[dict[str, Any], Planner]] = {}
        """With the spec that each is for, since a resume can change it."""

    def planner(self, job: Job) -> Planner | None:
        """None until the job lacks only devices."""
        spec, planner = self._planners.get(job.id, (None, None))
        return planner if job.dataset and spec == job.spec else None

    def advance(self, waiting: Sequence[Job], placed: Sequence[Job]) -> None:
        """Placed jobs keep their planners, so that a recovery waits for no probe."""
        ids = {job.id for job in waiting}
        for job_id in set(self._planners) - ids - {job.id for job in placed}:
            del self._planners[job_id]
        for job in sorted(waiting, key=lambda job: (not job.dataset, -job.priority)):
            # Until a job with data has been probed nothing is scheduled, so it waits for no turn.
            room = job.dataset or len(self._tasks.jobs("prepare") & ids) < MAX_PREPARING
            if room and not self.planner(job):
                self._tasks.ensure("prepare", job.id, partial(self._prepare, job.id))

    def _prepare(self, job_id: str) -> None:
        job = self._store.get(job_id)
        try:
            spec = JobSpec.parse(job.spec)
            self._confine(spec, job.dataset is not None)
            shape = self._cluster.probe(spec, job.id)
            speeds = self._cluster.speeds(spec.resources.device) if needs_speeds(spec) else Speeds()
            if job.dataset is None and self._wanted(job):
                try:
                    dataset = self._cluster.prepare(spec, job.id)
                finally:  # a link may have changed meanwhile, and an error can quote a file
                    self._confine(spec, False)
                self._store.set_dataset(job.id, dataset)
            self._planners[job.id] = job.spec, Planner(spec, shape, speeds)
        except ClusterError as error:
            if self._wanted(job):
                self._store.explain_wait(job.id, f"It will be prepared once Ray answers: {error}")
                self._stopping.wait(_RETRY_S)
        except Exception as error:
            if self._wanted(job):
                context = "" if isinstance(error, SpecError) else "The job could not be prepared: "
                self._store.head_for(job.id, JobState.FAILED, f"{context}{error}")

    def _wanted(self, job: Job) -> bool:
        """False once the job is paused or cancelled, or is left to the next server."""
        return not self._stopping.is_set() and self._store.get(job.id).waiting
