"""The loop that brings the cluster in line with the database.

It keeps nothing that it could not find again, so a restart is just another pass.
"""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from skerry.cluster import Node
from skerry.faults import SpecError
from skerry.job import JobState
from skerry.plan import Plan
from skerry.spec import JobSpec
from skerry_service.cluster import Cluster, ClusterError
from skerry_service.errors import NotFound
from skerry_service.planning import Speeds, plan
from skerry_service.scheduling import attempts
from skerry_service.scheduling.queue import Refuse, Running, Start, Wait, Waiting, decide
from skerry_service.scheduling.tasks import Tasks
from skerry_service.store import Job, Store
from skerry_service.store.transitions import PLACED

PREPARING = "Its data is being prepared."
MAX_PREPARING = 8
_TICK_S = 2.0
"""Only for what sends no signal, such as a node that joins. All else wakes the loop."""
_STOP_S = 30.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Ready:
    """A queued job that lacks only devices."""

    spec: JobSpec
    place: Callable[[list[Node]], Plan]


class Scheduler:
    def __init__(self, store: Store, cluster: Cluster) -> None:
        self._store, self._cluster = store, cluster
        self._awake, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._loop, name="scheduler", daemon=True)
        self._tasks = Tasks(on_done=self.wake)
        self._ready: dict[str, _Ready] = {}
        self._demand = Counter(cpu=0)  # so the first pass withdraws what a killed server asked for
        self._strays = True
        """Whether Ray may hold a supervisor of a job that is not placed."""

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._awake.set()

    def stop(self, *, end_jobs: bool) -> None:
        """Placed jobs go on without a server, unless their Ray is about to stop as well."""
        self._stopping.set()
        self.wake()
        self._thread.join(_STOP_S)
        self._tasks.join("follow", _STOP_S)
        for job in self._store.unfinished() if end_jobs else ():
            if job.state in PLACED:
                reason = "The server was stopped, and its Ray with it. Submit the job again."
                self._store.head_for(job.id, JobState.FAILED, reason)
                self._tasks.ensure("end", job.id, partial(self._end, job.id))
        self._tasks.join("end", _STOP_S)

    def _loop(self) -> None:
        while not self._stopping.is_set():
            self._awake.clear()
            try:
                self._reconcile()
            except ClusterError as error:
                log.warning("Ray does not answer: %s", error)
            except Exception:
                self._strays = True
                log.exception("The scheduler will try again")
            self._awake.wait(_TICK_S)

    def _reconcile(self) -> None:
        queued, placed = [], []
        for job in self._store.unfinished():
            if job.state in PLACED:
                placed.append(job)
                kind, work = ("end", self._end) if job.next_state else ("follow", self._follow)
                self._tasks.ensure(kind, job.id, partial(work, job.id))
            elif job.next_state and job.id in self._tasks.jobs("prepare"):
                self._tasks.ensure("end", job.id, partial(self._end, job.id))
            elif job.next_state:
                self._store.settle(job.id)
            elif job.state == JobState.QUEUED:
                queued.append(job)
        self._prepare_some(queued)
        if self._strays:
            self._release_strays(placed)
        # After a restart, prepared jobs are probed again. None may lose its place meanwhile.
        ready = {job.id: job for job in queued if job.dataset}
        if (ready or self._demand) and all(job_id in self._ready for job_id in ready):
            self._schedule(ready, placed)

    def _prepare_some(self, queued: Sequence[Job]) -> None:
        ids = {job.id for job in queued}
        for job_id in set(self._ready) - ids:
            del self._ready[job_id]
        for job in sorted(queued, key=lambda j: (not j.dataset, -j.spec["resources"]["priority"])):
            if job.id not in self._ready and len(self._tasks.jobs("prepare") & ids) < MAX_PREPARING:
                self._tasks.ensure("prepare", job.id, partial(self._prepare, job))

    def _prepare(self, job: Job) -> None:
        try:
            spec = JobSpec.parse(job.spec)
            shape = self._cluster.probe(spec, job.id)
            degrees = (spec.parallel.tensor, spec.parallel.pipeline, spec.parallel.sequence)
            speeds = self._cluster.speeds(spec.resources.device) if "auto" in degrees else Speeds()
            if job.dataset is None and self._wanted(job.id):
                self._store.set_dataset(job.id, self._cluster.prepare(spec, job.id))
        except Exception as error:
            if self._wanted(job.id):
                context = "" if isinstance(error, SpecError) else "The job could not be prepared: "
                self._store.head_for(job.id, JobState.FAILED, f"{context}{error}")
        else:
            if self._wanted(job.id):
                self._ready[job.id] = _Ready(spec, lambda nodes: plan(spec, shape, nodes, speeds))

    def _wanted(self, job_id: str) -> bool:
        """False once the job is cancelled or deleted, or is left to the next server."""
        with suppress(NotFound):
            if not self._stopping.is_set():
                job = self._store.get(job_id)
                return job.state == JobState.QUEUED and job.next_state is None
        return False

    def _schedule(self, ready: dict[str, Job], placed: Sequence[Job]) -> None:
        try:
            info = self._cluster.info()
        except ClusterError:
            for job in ready.values():
                self._explain(job, "Ray does not answer. The job waits until it does.")
            raise
        waiting = [self._waiting(job) for job in ready.values()]
        running = [Running(Plan.model_validate(job.plan), _steps_left(job)) for job in placed]
        demand: Counter[str] = Counter()
        for decision in decide(waiting, running, info.nodes):
            match decision:
                case Start():
                    self._launch(ready[decision.id], decision)
                case Wait():
                    self._explain(ready[decision.id], decision.reason)
                    demand[decision.device] += decision.workers
                case Refuse():
                    self._store.head_for(decision.id, JobState.FAILED, decision.reason)
                    self.wake()
        self._ask_for(demand if info.autoscaling else Counter())

    def _waiting(self, job: Job) -> Waiting:
        ready = self._ready[job.id]
        priority = ready.spec.resources.priority
        return Waiting(job.id, priority, job.number, _steps_left(job), job.overtaken, ready.place)

    def _launch(self, job: Job, start: Start) -> None:
        # Ray first: a crash before the store knows leaves a stray, which the next server releases.
        assert job.dataset is not None
        spec = self._ready[job.id].spec
        try:
            self._cluster.launch(job.id, job.name, job.attempt + 1, spec, start.plan, job.dataset)
        except ClusterError as error:
            self._strays = True
            self._explain(job, f"It could not be placed, and will be tried again: {error}")
            return
        self._store.start(job.id, start.plan)
        if start.overtakes:
            self._store.count_overtaking(start.overtakes)
        self._tasks.ensure("follow", job.id, partial(self._follow, job.id))
        self.wake()

    def _explain(self, job: Job, reason: str) -> None:
        if reason != job.reason:
            self._store.explain_wait(job.id, reason)

    def _ask_for(self, demand: Counter[str]) -> None:
        # Asked again on every pass, since the request to Ray counts the devices in use as well.
        if self._demand.keys() - demand.keys():
            self._cluster.demand("cpu", 0)  # withdraws every kind
        for device, workers in demand.items():
            self._cluster.demand(device, workers)
        self._demand = demand

    def _follow(self, job_id: str) -> None:
        attempts.follow(self._store, self._cluster, self._store.get(job_id), self._stopping)

    def _end(self, job_id: str) -> None:
        if not attempts.end(self._store, self._cluster, job_id):
            self._strays = True

    def _release_strays(self, placed: Sequence[Job]) -> None:
        self._strays = False
        try:
            for job_id in set(self._cluster.supervised()) - {job.id for job in placed}:
                self._cluster.release(job_id)
        except ClusterError:
            self._strays = True


def _steps_left(job: Job) -> int:
    return (job.steps or 0) - job.step
