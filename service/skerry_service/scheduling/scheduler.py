"""The loop that brings the cluster in line with the database.

It keeps nothing that it could not find again, so a restart is just another pass.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from skerry.faults import SpecError
from skerry.job import JobState
from skerry_service.cluster import Cluster, ClusterError
from skerry_service.cluster.demand import Demand
from skerry_service.scheduling import scaling
from skerry_service.scheduling.attempts import SILENT, Attempts
from skerry_service.scheduling.claims import Running
from skerry_service.scheduling.fair_use import take_turns, within_depth
from skerry_service.scheduling.preparation import Confine, HasModels, Preparation
from skerry_service.scheduling.queue import Grow, Preempt, Start, Wait, decide
from skerry_service.scheduling.resizing import Resizing, is_small
from skerry_service.scheduling.room import Room
from skerry_service.scheduling.roster import Roster, missing
from skerry_service.scheduling.sizing import Planner
from skerry_service.scheduling.suspects import Suspects
from skerry_service.scheduling.tasks import Tasks
from skerry_service.storage import Storage
from skerry_service.store import Job, Store
from skerry_service.store.turns import Precedence
from skerry_service.token_cache import TokenCache

STOPPED = "The server was stopped, and its Ray with it. Resume the job to go on."
SAVE_S = 300.0
"""How long a stop waits for jobs to save."""
_TICK_S = 2.0
"""Only for what sends no signal, such as a node that joins. All else wakes the loop."""
_CALM_TICKS = 5
"""So many make a pause while no job waits for anything."""
_STOP_S = 30.0
_RELAY_S = 0.5
"""At a stop, for events on their way into the store. Later ones stay with their supervisor."""

log = logging.getLogger(__name__)


class Scheduler:
    def __init__(
        self,
        store: Store,
        cluster: Cluster,
        storage: Storage,
        confine: Confine,
        clock: Callable[[], float] = time.time,
        has_models: HasModels = lambda spec: True,
    ) -> None:
        self._store, self._cluster = store, cluster
        self._room = Room(storage)
        self._awake, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._loop, name="scheduler", daemon=True)
        self._tasks = Tasks(on_done=self.wake)
        self.token_cache = TokenCache(store, storage.uri)
        self._preparation = Preparation(
            store, cluster, self.token_cache, self._tasks, self._closing, confine, has_models
        )
        self._has_asked = True  # so the first pass withdraws what a killed server asked for
        self._refused: set[str] = set()
        self._strays = True
        """Whether Ray may hold a supervisor of a job that is not placed."""
        self.resizing_jobs: set[str] = set()
        """The ids of those that have this precedence in the queue, as of the last pass."""
        self._resizing = Resizing(store, cluster, self._tasks, clock)
        self.roster = Roster(store, cluster, clock, self.wake)
        self._suspects = Suspects(cluster, self.roster, clock)
        self._attempts = Attempts(store, cluster, confine, self._suspects)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._awake.set()

    def stop(self, *, pause_jobs: bool) -> None:
        """Placed jobs go on without a server. Pause them if their Ray is about to stop as well."""
        self._closing.set()
        self.wake()
        self._thread.join(_STOP_S)
        if pause_jobs:
            self._pause_all()
        self._attempts.leave()
        self._tasks.join("follow", _RELAY_S)
        self._tasks.join("end", _STOP_S)

    def _pause_all(self) -> None:
        deadline = time.monotonic() + SAVE_S
        while placed := [job for job in self._store.unfinished() if job.supervisor]:
            overdue = time.monotonic() - deadline
            if overdue > _STOP_S:
                return
            for job in placed:
                if overdue > 0 and job.supervisor:
                    self._store.lose(job.id, job.supervisor, f"No save came in {SAVE_S:g} s.")
                self._attend(self._store.head_for(job.id, JobState.PAUSED, STOPPED, save=True))
            self._awake.wait(_TICK_S)
            self._awake.clear()

    def _loop(self) -> None:
        while not self._closing.is_set():
            calm = False
            try:
                calm = self._reconcile()
            except ClusterError as error:
                self._resizing.see([])
                log.warning("Ray does not answer: %s", error)
            except Exception:
                self._strays = True
                log.exception("The scheduler will try again")
            self._awake.wait(_TICK_S * (_CALM_TICKS if calm else 1))
            self._awake.clear()

    def _reconcile(self) -> bool:
        """Returns whether every job is at rest or simply running."""
        if self.roster.due():
            self._tasks.ensure("check nodes for", "queue", self.roster.try_again)
        jobs = [self._attend(job) for job in within_depth(self._store)]
        placed = [job for job in jobs if job.supervisor]
        waiting = [job for job in jobs if job.waiting or is_small(job)]
        self._preparation.advance(waiting, placed)
        if self._strays:
            self._release_strays({job.id for job in jobs if job.supervisor or job.launching})
        planners = {job.id: found for job in waiting if (found := self._preparation.planner(job))}
        prepared = {job.id: job for job in waiting if job.id in planners}
        unplanned = [job for job in waiting if job.dataset and job.id not in planners]
        # No job may lose its place, or its devices, while it is between two states.
        unsettled = (
            any(map(self._preparation.keeps_its_place, unplanned))
            or any(job.launching or (job.supervisor and job.ending) for job in jobs)
            or {id_ for id_, job in prepared.items() if job.waiting}
            & (self._tasks.jobs("follow") | self._tasks.jobs("end"))
        )
        if (prepared or self._has_asked) and not unsettled:
            self._schedule(prepared, planners, placed)
        settled = all(job.state == JobState.PAUSED or job.supervised for job in jobs)
        return settled and not waiting and not self._strays and not self._has_asked

    def _attend(self, job: Job) -> Job:
        """See that what the job's row calls for is under way."""
        if job.launching:
            with suppress(ClusterError):
                job = self._attempts.adopt(job, job.launching)
        job = self.roster.evacuate(job)
        busy = job.supervisor or job.launching or job.id in self._tasks.jobs("prepare")
        if job.supervised:
            self._tasks.ensure("follow", job.id, partial(self._attempts.follow, job.id))
            if job.saving:
                self._tasks.ensure("save", job.id, partial(self._attempts.ask_to_save, job.id))
        elif job.ending and busy:
            self._tasks.ensure("end", job.id, partial(self._end, job.id))
        elif job.ending and job.id not in self._tasks.jobs("end"):
            self._store.settle(job.id)
        return job

    def _schedule(
        self, jobs: dict[str, Job], planners: dict[str, Planner], placed: Sequence[Job]
    ) -> None:
        try:
            info = self._cluster.info()
        except ClusterError:
            for job in jobs.values():
                self._explain(job, SILENT)
            raise
        self._resizing.see(info.nodes, jobs)
        planners = {
            id_: p if jobs[id_].plan else replace(p, spec=scaling.with_device(p.spec, info))
            for id_, p in planners.items()
        }
        lacking = self._room.lacking(planners)  # these preempt nobody, and hold nobody up
        for job_id, reason in lacking.items():
            self._explain(jobs[job_id], reason)
        able = [job for job in jobs.values() if job.id not in lacking]
        waiting = [claim for job in able if (claim := self._resizing.claim(job, planners[job.id]))]
        self.resizing_jobs = {each.id for each in waiting if each.precedence == Precedence.RESIZING}
        waiting = [self._suspects.steer(jobs[claim.id], claim) for claim in waiting]
        waiting, held_back = take_turns(self._store, waiting, jobs, placed, info, self._refused)
        for job_id, reason in held_back.items():
            self._explain(jobs[job_id], reason)
        needs = {c.id: _need(jobs[c.id], planners[c.id]) for c in waiting if c.grows_to}
        for decision in decide(waiting, [_running(job) for job in placed], info.nodes):
            match decision:
                case Start(id=id_, plan=plan):
                    if why := self._resizing.why_not_yet(jobs[id_], plan):
                        needs[id_] = _need(jobs[id_], planners[id_])
                        self._explain(jobs[id_], why + missing(info))
                    else:
                        self._launch(jobs[id_], planners[id_], decision)
                case Grow(id=id_, plan=plan):
                    if self._resizing.grow(jobs[id_], planners[id_].spec, plan):
                        self.wake()
                case Wait(id=id_) if why := self.roster.why_hopeless(jobs[id_], info, decision):
                    self._store.head_for(id_, JobState.FAILED, why)
                    self.wake()
                case Wait(id=id_, reason=why):
                    why += missing(info) + scaling.REFUSED * (id_ in self._refused)
                    self._explain(jobs[id_], why)
                    needs[id_] = _need(jobs[id_], planners[id_], decision)
                # Not one that only claims devices: nothing would change, and the loop would spin.
                case Preempt(id=id_, reason=why) if self._store.get(id_).supervised:
                    self._store.preempt(id_, why)
                    self.wake()
        self._ask_for(scaling.demand(needs, info))

    def _launch(self, job: Job, planner: Planner, start: Start) -> None:
        try:
            self._attempts.launch(job, planner.spec, start.plan)
        except SpecError as error:
            self._store.head_for(job.id, JobState.FAILED, str(error))
            self.wake()
            return
        except ClusterError as error:
            self._explain(job, f"It could not be placed, and will be tried again: {error}")
            return
        if start.overtakes:
            self._store.count_overtaking(start.overtakes)
        self.wake()

    def _explain(self, job: Job, reason: str) -> None:
        reason = self._store.without_hidden_jobs(job.id, reason)
        if job.waiting and job.explained(reason) != job.reason:
            self._store.explain_wait(job.id, reason)

    def _ask_for(self, demand: Demand) -> None:
        # Asked again on every pass, since the request to Ray counts the devices in use as well.
        if demand.wishes or self._has_asked:
            self._refused = self._cluster.demand(demand)
        self._has_asked = bool(demand.wishes)

    def _end(self, job_id: str) -> None:
        if not self._attempts.end(job_id):
            self._strays = True

    def _release_strays(self, placed: set[str]) -> None:
        self._strays = False
        try:
            for job_id in set(self._cluster.supervised()) - placed:
                self._cluster.release(job_id)
        except ClusterError:
            self._strays = True


def _need(job: Job, planner: Planner, wait: Wait | None = None) -> scaling.Need:
    need = scaling.Need(planner, job.plan, holds_last=job.supervisor is not None)
    return replace(need, for_devices=wait.workers > 0, planned=wait.workers) if wait else need


def _running(job: Job) -> Running:
    assert job.plan
    leaving = job.saving and not is_small(job)
    return Running(job.id, job.priority, job.number, job.steps_left, job.plan, leaving)
