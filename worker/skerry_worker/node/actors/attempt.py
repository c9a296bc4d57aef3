"""One try at a job: start the ranks, follow them, and after a failure let the survivors rescue."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from ray.exceptions import ActorUnavailableError, RayError

from skerry.events import EvalEvent, StepEvent, WarningEvent
from skerry.job import JobState
from skerry.messages.child import (
    Assignment,
    Failure,
    Finished,
    LastStep,
    Line,
    Observation,
    Sealed,
    Seat,
    Started,
)
from skerry.messages.reports import (
    RankReport,
    Ready,
    Rendezvous,
    StateChange,
    SupervisorReport,
    Waiting,
)
from skerry.messages.tasks import Train, Trained
from skerry.rules.restarts import cut_patience_s
from skerry_worker.node.actors.agent import Agent
from skerry_worker.node.actors.dashboard import show
from skerry_worker.node.actors.failure import blame, remedy
from skerry_worker.node.actors.handles import Handle, shared
from skerry_worker.node.actors.hangs import Hang, Watchdog
from skerry_worker.node.actors.outage import Outage
from skerry_worker.node.actors.rank import Rank
from skerry_worker.node.actors.worker_group import WorkerGroup
from skerry_worker.node.process.logs import LogWriter

CALM_S = 4.0
"""Between reports from a rank with no news. Each costs CPU time that training could have."""
POLL_S = 1.0
"""The same, while a hang may be about to show."""
ANSWER_S = 25.0
LATE_S = 3.0
"""A poll that is so late is made again, since the connection may have broken at the far end."""
BATCH_S = 0.05
"""The pause after a step's event, so that fast steps travel together."""
TICK_S = 0.25
CAUSE_S = 2.0
"""At the start, how long a rank that lost its peers waits for another to say why."""
STOP_S = 2.0
QUICK_RESCUE_S = 5.0
"""A rescue that takes longer is announced, with its cause."""


class Attempt:
    def __init__(
        self,
        workers: WorkerGroup,
        module: str,
        task: Train,
        emit: Callable[[SupervisorReport | Ready | Waiting], None],
        on_pid: Callable[[], None],
        logs: LogWriter,
    ) -> None:
        self.pids: dict[int, int] = {}
        self.from_step: int | None = None
        """Known once the ranks are ready to train."""
        self._workers, sealed = workers, Sealed(task)
        self._assignment = shared(Assignment(module, sealed, {}), sealed.size)
        self._emit, self._on_pid, self._logs = emit, on_pid, logs
        spins = task.plan.device == "cuda" and not task.spec.train.compile
        merges = task.spec.distopt.cross_block_every > 1
        self._watchdog = Watchdog(task.spec.recovery.hang_timeout_s, spins, merges)
        self._patience_s = cut_patience_s(task.spec)
        self._outage = Outage(workers, self._watchdog, self._patience_s)
        self._waiting = Waiting(reason=None)
        """What rank 0 last said of its own waits."""
        self._told: str | None = None
        """What was last said of an outage."""
        self._progress = LastStep()
        self._tasks: list[asyncio.Task[None]] = []
        self._broken: asyncio.Task[None] | None = None
        self._judged = 0.0
        """When the watchdog was last asked, which takes a look at every rank."""
        self._alive: set[int] = set()
        """The ranks that may have a process."""
        self._failures: list[Failure] = []
        self._results: dict[int, Trained] = {}
        self._rendezvous: asyncio.Future[str] = asyncio.Future()
        self._changed = asyncio.Event()
        self._pausing = self._aborted = self._stopping = False

    async def run(self) -> Failure | Trained:
        """Returns the cause of failure, or rank 0's result. However it ends, no rank is left."""
        self._begin(self._start())
        self._begin(self._workers.keep_watch(self._patience_s, self._changed.set))
        self._begin(self._outage.watch_links(self._changed.set))
        try:
            await self._until(self._is_over)
            if self.from_step is None:  # they hold nothing yet
                await self._until(self._has_cause, CAUSE_S)
            else:
                self._aborted = True
                for actor in self._actors(self._alive):
                    actor.call(Rank.abort, self._watchdog.usual_s)
                await self._until(self._is_empty, QUICK_RESCUE_S)
                if not self._is_empty() and 0 not in self._results:
                    self._announce_rescue()
                await self._until(self._is_empty)
        finally:
            await self._clear()
        if 0 in self._results:  # rank 0 ends last, so no later failure takes anything away
            return self._results[0]
        return self._cause()

    def pause(self) -> None:
        self._pausing = True
        for actor in self._actors(self._alive):
            actor.call(Rank.pause)

    def _cause(self) -> Failure:
        return blame(filter(None, [self._workers.loss(), *self._failures]))

    def _announce_rescue(self) -> None:
        message = f"{str(self._cause()).rstrip('.')}. The other ranks are saving their state."
        if remedy(self._cause()):
            self._emit(StateChange(state=JobState.RECOVERING, reason=message))
        else:
            self._emit(WarningEvent(message=message))

    def _begin(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(task := asyncio.create_task(work))
        task.add_done_callback(self._note_done)

    def _note_done(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception():
            self._broken = self._broken or task
        self._changed.set()

    async def _start(self) -> None:
        self._failures += await self._workers.muster()
        if not self._failures and not self._stopping:
            for rank in self._workers.actors:
                self._begin(self._follow(rank))

    async def _follow(self, rank: int) -> None:
        workers, actor = self._workers, self._workers.actors[rank]
        try:
            site = workers.sites[workers.places[rank].node_id]
            server = await site.ask(ANSWER_S, Agent.fork_server)
            rendezvous = await asyncio.shield(self._rendezvous) if rank else None
            if self._stopping:
                return
            seat = Seat(rank, rendezvous, workers.visible_gpus(rank))
            self._alive.add(rank)
            starting = actor.call(
                Rank.start, server, self._assignment, self._patience_s, workers.marker, seat
            )
            await asyncio.wait_for(starting, ANSWER_S)
            self._remind(actor)
            before, heard = self._progress, 0
            while rank in self._alive:
                if self._stopping:  # the command may have overtaken the start
                    actor.call(Rank.kill)
                gather_s = BATCH_S if rank == 0 and self._progress != before else 0
                before = self._progress
                seen = await self._poll(rank, heard, gather_s)
                heard += len(seen.news)
                self._observe(rank, seen)
        except (RayError, TimeoutError, ConnectionError) as error:
            if rank in self._alive:
                self._end(rank, workers.lose_actor(rank, error))
            else:
                silence = Failure("placement", "its node's agent does not answer")
                self._end(rank, workers.of_rank(rank, silence))

    async def _poll(self, rank: int, heard: int, gather_s: float) -> Observation:
        """Asks until it has an answer. Time in which the rank's node is silent does not count."""
        actor, node_id = self._workers.actors[rank], self._workers.places[rank].node_id
        deadline, wait_s = time.monotonic() + ANSWER_S, CALM_S if self._is_calm() else POLL_S
        late_s = LATE_S
        while time.monotonic() < deadline:
            polling = actor.call(Rank.poll, heard, self._progress, wait_s, gather_s)
            with suppress(TimeoutError, ActorUnavailableError):
                return await asyncio.wait_for(polling, wait_s + late_s)
            await asyncio.sleep(TICK_S)
            wait_s, late_s = POLL_S, 2 * late_s  # the node may merely be busy
            if node_id in self._workers.silent:
                while node_id in self._workers.silent:
                    await asyncio.sleep(TICK_S)
                deadline, late_s = time.monotonic() + ANSWER_S, LATE_S
                self._remind(actor)
        raise TimeoutError

    def _remind(self, actor: Handle[Rank]) -> None:
        """A command can overtake a rank's start, or be lost in a cut."""
        if self._aborted:
            actor.call(Rank.abort, self._watchdog.usual_s)
        elif self._pausing:
            actor.call(Rank.pause)

    def _observe(self, rank: int, seen: Observation) -> None:
        for age, heartbeat in seen.heartbeats:
            self._watchdog.hear(time.monotonic() - age, rank, heartbeat)
        self._watchdog.see(time.monotonic(), rank, seen.activity)
        for news in seen.news:
            match news:
                case Sealed():
                    self._hear(news.open())
                case Started():
                    self.pids[rank] = news.pid
                    if len(self.pids) == len(self._workers.places):
                        self._on_pid()
                case Line():
                    self._logs.add(rank, news)
                    show(f"[rank {rank}] {news.text}")
                case Failure():
                    self._end(rank, self._workers.of_rank(rank, news))
                case Finished():
                    self._results[rank] = news.result.open()
                    self._end(rank, None)

    def _hear(self, report: RankReport) -> None:
        match report:
            case Rendezvous():
                self._rendezvous.set_result(report.address)
                return
            case Ready():
                self.from_step = report.from_step
            case Waiting():
                self._waiting = report
            case StepEvent():
                self._progress = LastStep(report.step, report.loss)
                # An earlier attempt's step says nothing of this one's pace.
                if report.step > (self.from_step or 0):
                    self._watchdog.note(time.monotonic(), report)
            case EvalEvent() if report.step >= (self.from_step or 0):  # nor does its evaluation
                self._watchdog.note(time.monotonic(), report)
        self._emit(report)

    def _end(self, rank: int, failure: Failure | None) -> None:
        self._alive.discard(rank)
        self._watchdog.forget(rank)
        if failure:
            self._failures.append(failure)
        self._changed.set()

    def _follow_outage(self) -> None:
        outage = self._outage.update(time.monotonic())
        if outage != self._told and self.from_step is not None and not self._workers.lost:
            self._told = outage
            waits = StateChange(state=JobState.RECOVERING, reason=outage)
            self._emit(waits if outage else self._waiting)

    def _is_over(self) -> bool:
        self._follow_outage()
        if not self._failures and (hang := self._hang()):
            self._kill(set(hang.culprits))
            self._failures += [
                self._workers.of_rank(rank, Failure("hang", hang.message)) for rank in hang.culprits
            ] or [Failure("hang", hang.message)]
        finished = len(self._results) == len(self._workers.places)
        return finished or bool(self._failures or self._workers.lost)

    def _hang(self) -> Hang | None:
        if (now := time.monotonic()) - self._judged < TICK_S / 2:
            return None
        self._judged = now
        return self._watchdog.verdict()

    def _is_calm(self) -> bool:
        return self._watchdog.is_calm(time.monotonic(), 2 * CALM_S)

    def _has_cause(self) -> bool:
        symptoms = all(failure.kind in ("peer", "environment") for failure in self._failures)
        return self._is_empty() or bool(self._workers.lost) or not symptoms

    def _is_empty(self) -> bool:
        return all(map(self._workers.is_lost, self._alive))

    async def _until(self, condition: Callable[[], bool], timeout: float | None = None) -> None:
        """Without a timeout, the watchdog or the ranks' actors set the limit."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    if self._broken:  # a bug in a follower must not look like a quiet rank
                        self._broken.result()
                    self._changed.clear()
                    tick_s = CALM_S if self._is_calm() else TICK_S
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._changed.wait(), tick_s)

    def _actors(self, ranks: set[int]) -> list[Handle[Rank]]:
        return [actor for rank, actor in self._workers.actors.items() if rank in ranks]

    def _kill(self, ranks: set[int]) -> None:
        for actor in self._actors(ranks):
            actor.call(Rank.kill)

    async def _clear(self) -> None:
        self._stopping = True
        try:
            self._kill(self._alive)
            await self._until(self._is_empty, STOP_S)  # for their last lines
        finally:
            for task in self._tasks:
                task.cancel()
            for rank in self._alive:
                self._workers.discard(rank)
