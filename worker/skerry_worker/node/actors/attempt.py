"""One try at a job: start the ranks, follow them, and after a failure let the survivors rescue."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError

from skerry_worker.node.actors.dashboard import Progress, show
from skerry_worker.node.actors.event_queue import Event
from skerry_worker.node.actors.failure import WOULD_REPEAT, Failure, blame
from skerry_worker.node.actors.hangs import Watchdog
from skerry_worker.node.actors.worker_group import WorkerGroup
from skerry_worker.node.process.logs import LogWriter

CALM_S = 4.0
"""Between reports from a rank with no news. Each costs CPU time that training could have."""
POLL_S = 1.0
"""The same, while a hang may be about to show."""
ANSWER_S = 25.0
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
        function: str,
        request: dict[str, Any],
        emit: Callable[[Event], None],
        on_pid: Callable[[], None],
        logs: LogWriter,
    ) -> None:
        self.pids: dict[int, int] = {}
        self.from_step: int | None = None
        """Known once the ranks are ready to train."""
        self._workers, self._function, self._request = workers, function, request
        self._emit, self._on_pid, self._logs = emit, on_pid, logs
        spec, on_gpus = request["spec"], request["plan"]["device"] == "cuda"
        spins = on_gpus and not spec["train"]["compile"]
        self._watchdog = Watchdog(spec["recovery"]["hang_timeout_s"], spins)
        self._progress: Progress = (0, None)
        self._tasks: list[asyncio.Task[None]] = []
        self._alive: set[int] = set()
        """The ranks that may have a process."""
        self._failures: list[Failure] = []
        self._results: dict[int, Any] = {}
        self._rendezvous: asyncio.Future[str] = asyncio.Future()
        self._changed = asyncio.Event()
        self._aborted = self._stopping = False

    async def run(self) -> Failure | dict[str, Any]:
        """Returns the cause of failure, or rank 0's result. However it ends, no rank is left."""
        self._begin(self._start())
        self._begin(self._workers.keep_watch(self._changed.set))
        try:
            await self._until(self._is_over)
            if self.from_step is None:  # they hold nothing yet
                await self._until(self._has_cause, CAUSE_S)
            else:
                self._aborted = True
                self._tell(self._alive, "abort", self._watchdog.usual_s)
                await self._until(self._is_empty, QUICK_RESCUE_S)
                if not self._is_empty() and 0 not in self._results:
                    self._announce_rescue()
                await self._until(self._is_empty)
        finally:
            await self._clear()
        if 0 in self._results:  # rank 0 ends last, so no later failure takes anything away
            return self._results[0] or {}
        return self._cause()

    def pause(self) -> None:
        self._tell(self._alive, "pause")

    def _cause(self) -> Failure:
        return blame(filter(None, [self._workers.loss(), *self._failures]))

    def _announce_rescue(self) -> None:
        message = f"{str(self._cause()).rstrip('.')}. The other ranks are saving their state."
        if self._cause().kind in WOULD_REPEAT:
            self._emit({"type": "warning", "message": message})
        else:
            self._emit({"type": "state", "state": "recovering", "reason": message})

    def _begin(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(task := asyncio.create_task(work))
        task.add_done_callback(lambda _: self._changed.set())

    async def _start(self) -> None:
        self._failures += await self._workers.muster()
        if not self._failures and not self._stopping:
            for rank in self._workers.actors:
                self._begin(self._follow(rank))

    async def _follow(self, rank: int) -> None:
        workers, actor = self._workers, self._workers.actors[rank]
        try:
            server = await workers.sites[workers.places[rank]["node_id"]].ask(
                ANSWER_S, "fork_server"
            )
            rendezvous = await asyncio.shield(self._rendezvous) if rank else None
            if self._stopping:
                return
            request = self._request | {"rank": rank, "rendezvous": rendezvous}
            environment = {"CUDA_VISIBLE_DEVICES": workers.visible_gpus(rank)}
            self._alive.add(rank)
            starting = actor.start.remote(server, self._function, request, environment)
            await asyncio.wait_for(starting, ANSWER_S)
            if self._aborted:  # the order may have overtaken the start
                actor.abort.remote(self._watchdog.usual_s)
            before = self._progress
            while rank in self._alive:
                if self._stopping:  # the order may have overtaken the start
                    actor.kill.remote()
                gather_s = BATCH_S if rank == 0 and self._progress != before else 0
                before = self._progress
                polling = actor.poll.remote(before, CALM_S if self._is_calm() else POLL_S, gather_s)
                for kind, body in await asyncio.wait_for(polling, ANSWER_S):
                    self._receive(rank, kind, body)
        except (RayError, TimeoutError, ConnectionError) as error:
            if rank in self._alive:
                self._end(rank, workers.lose_actor(rank, error))
            else:
                message = "its node's agent does not answer"
                self._end(rank, workers.failure(rank, kind="placement", message=message))

    def _receive(self, rank: int, kind: str, body: Any) -> None:
        if kind == "activity":
            self._watchdog.see(time.monotonic(), rank, body)
        elif kind == "beat":
            age, heartbeat = body
            self._watchdog.hear(time.monotonic() - age, rank, heartbeat)
        elif kind == "pid":
            self.pids[rank] = body
            self._on_pid()
        elif kind == "line":
            self._logs.add(rank, *body)
            show(f"[rank {rank}] {body[1]}")
        elif kind == "event":
            self._hear(rank, body)
        elif "failure" in body:
            self._end(rank, self._workers.failure(rank, **body["failure"]))
        else:
            self._results[rank] = body["result"]
            self._end(rank, None)

    def _hear(self, rank: int, event: Event) -> None:
        # A step up to `from_step` is an earlier attempt's, and says nothing of this one's pace.
        if event["type"] != "step" or event["step"] > (self.from_step or 0):
            self._watchdog.hear(time.monotonic(), rank, event)
        if event["type"] == "ready":
            self.from_step = event["from_step"]
        elif event["type"] == "step":
            self._progress = (event["step"], event["loss"])
        if event["type"] == "rendezvous":
            self._rendezvous.set_result(event["address"])
        else:
            self._emit(event)

    def _end(self, rank: int, failure: Failure | None) -> None:
        self._alive.discard(rank)
        self._watchdog.forget(rank)
        if failure:
            self._failures.append(failure)
        self._changed.set()

    def _is_over(self) -> bool:
        if not self._failures and (hang := self._watchdog.verdict()):
            self._tell(set(hang.culprits), "kill")
            self._failures += [
                self._workers.failure(rank, kind="hang", message=hang.message)
                for rank in hang.culprits
            ] or [Failure("hang", hang.message)]
        finished = len(self._results) == len(self._workers.places)
        return finished or bool(self._failures or self._workers.lost)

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
                    for task in filter(asyncio.Task.done, self._tasks):
                        task.result()  # a bug in a follower must not look like a quiet rank
                    self._changed.clear()
                    tick_s = CALM_S if self._is_calm() else TICK_S
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._changed.wait(), tick_s)

    def _tell(self, ranks: set[int], order: str, *arguments: Any) -> None:
        for rank in ranks & self._workers.actors.keys():
            getattr(self._workers.actors[rank], order).remote(*arguments)

    async def _clear(self) -> None:
        self._stopping = True
        try:
            self._tell(self._alive, "kill")
            await self._until(self._is_empty, STOP_S)  # for their last lines
        finally:
            for task in self._tasks:
                task.cancel()
            for rank in self._alive:
                self._workers.discard(rank)
