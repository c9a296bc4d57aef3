"""One supervisor per job. It is detached, so the job goes on while the service is away."""

import asyncio
import traceback
from contextlib import suppress
from typing import Any

from skerry_worker.node.actors.attempt import STOP_S, Attempt
from skerry_worker.node.actors.dashboard import Meters, Progress, Ticker, show_as_log_of
from skerry_worker.node.actors.event_queue import Event, Journal
from skerry_worker.node.actors.failure import Failure, blame, decide
from skerry_worker.node.actors.order import Order
from skerry_worker.node.actors.worker_group import WorkerGroup
from skerry_worker.node.process.logs import LogWriter

FLUSH_S = 1.0
STORAGE_S = 10.0
PASSING_FAULTS = ("links", "interfaces", "storage")
MENDING_S = 2.0
"""Between looks at such a fault, while a recovering job waits for it to pass."""


class Supervisor:
    def __init__(self, **order: Any) -> None:
        self._order = Order(**order)
        self._number: int = self._order.request["attempt"]
        self._reported: dict[str, int] = dict(self._order.request["reported"])
        self._restarts, self._cause = self._order.restarts, self._order.cause
        self._journal = Journal()
        self._logs = LogWriter(self._order.logs, self._number)
        self._workers = WorkerGroup(self._order)
        self._attempt: Attempt | None = None
        self._pids: dict[int, int] = {}
        self._pausing = False
        self._meters = Meters(self._order.request["job_id"], self._order.name)
        self._ticker = Ticker(self._order.title)
        self._progress: Progress = (0, None)
        show_as_log_of(self._order.request["job_id"])
        self._work = asyncio.ensure_future(self._try_until_done())
        self._job = asyncio.ensure_future(self._supervise())

    def __repr__(self) -> str:
        return f"{self._order.title} supervisor"

    async def poll(self, after: int, timeout: float) -> dict[str, Any]:
        events = await self._journal.read(after, timeout)
        workers = [
            {key: place[key] for key in ("rank", "node", "block")}
            | {"pid": self._pids.get(place["rank"])}
            for place in self._workers.places
        ]
        return {"events": events, "workers": workers}

    async def pause(self) -> None:
        if not self._pausing:
            self._pausing = True
            if self._attempt and self._attempt.from_step is not None:
                self._attempt.pause()
            else:  # storage holds all that there is
                self._work.cancel()

    async def stop(self) -> None:
        """Ends the ranks and writes their last lines."""
        self._job.cancel()
        self._work.cancel()
        await asyncio.wait([self._work], timeout=STOP_S + 0.5)
        await self._flush()

    async def _supervise(self) -> None:
        while not self._work.done():
            await asyncio.wait([self._work], timeout=FLUSH_S)
            self._meters.refresh()
            self._ticker.tick(self._progress)
            await self._flush()
        await self._flush()  # whoever hears of the end finds the logs complete
        if self._work.cancelled():
            self._journal.add(self._state("paused"))
        elif error := self._work.exception():
            traceback.print_exception(error)
            self._journal.add(self._state("failed", f"The job's supervisor failed: {error!r}"))
        else:
            self._journal.add(self._work.result())

    async def _try_until_done(self) -> Event:
        """Returns the job's last event."""
        most = self._order.request["spec"]["recovery"]["max_restarts"]
        examine = True
        while True:
            outcome, trained = await self._try(examine)
            if not isinstance(outcome, Failure):
                return self._state("paused" if outcome.get("paused") else "succeeded")
            action, self._restarts = decide(
                outcome, trained=trained, restarts=self._restarts, max_restarts=most
            )
            if action == "fail":
                return self._state("failed", str(outcome))
            if self._pausing:
                return self._state("paused")
            if action == "give up":
                limit = f"No restart is left: recovery.max_restarts is {most}."
                return self._state("failed", f"{str(outcome).rstrip('.')}. {limit}")
            self._cause = {"cause": str(outcome), "rank": outcome.rank}
            if action == "move":
                # The service counts the restart that it makes.
                counts = {
                    "restarts": max(self._restarts - 1, 0),
                    "lost_nodes": [*self._workers.lost],
                }
                return {"type": "displaced", **self._cause, **counts}
            self._number = self._logs.attempt = self._number + 1
            self._pids = {}
            self._journal.add(self._state("recovering", str(outcome)))
            examine = outcome.kind != "death"  # which says nothing against links or storage

    async def _try(self, examine: bool) -> tuple[Failure | dict[str, Any], bool]:
        """One attempt's outcome, and whether it got as far as training."""
        self._workers.fill(self._number)  # they start meanwhile
        if examine and (failure := await self._preflight()):
            return failure, False
        request = self._order.request | {"attempt": self._number, "reported": dict(self._reported)}
        function = f"{self._order.tasks}:train"
        self._attempt = attempt = Attempt(
            self._workers, function, request, self._hear, self._journal.wake, self._logs
        )
        self._pids = attempt.pids
        try:
            outcome = await attempt.run()
        finally:
            self._attempt = None
        if isinstance(outcome, Failure) and not self._workers.lost:
            await self._workers.roll_call()  # a rank's death is often the first news of its node's
            outcome = blame(filter(None, [outcome, self._workers.loss()]))
        return outcome, attempt.from_step is not None

    async def _preflight(self) -> Failure | None:
        """A fault fails a new job. A recovering one knows that all this worked, and waits."""
        told = None
        while faults := await self._workers.preflight():
            details = " ".join(fault["detail"] for fault in faults)
            if not self._cause or any(fault["name"] not in PASSING_FAULTS for fault in faults):
                return Failure("preflight", f"Preflight failed. {details}")
            await self._workers.roll_call()
            if loss := self._workers.loss():
                return loss
            if details != told:
                told = details
                self._journal.add(self._state("recovering", f"It waits for a repair. {details}"))
            await asyncio.sleep(MENDING_S)
        return None

    def _hear(self, event: Event) -> None:
        kind = event["type"]
        if kind == "ready":
            origin = {"from_step": event["from_step"]}
            if self._cause:
                self._journal.add({"type": "recovery", **self._cause, **origin})
            event = self._state("running") | origin
        elif kind == "waiting":
            event = self._state("running", event["reason"])
        elif kind == "checkpoint":
            self._reported[kind] = event["step"]
        elif kind in ("step", "eval") and event["step"] > self._reported[kind]:
            self._reported[kind] = event["step"]
            if kind == "step":
                self._restarts = 0
        if kind == "step":
            self._meters.count(event)
            self._progress = event["step"], event["loss"]
        self._journal.add(event)

    def _state(self, state: str, reason: str | None = None) -> Event:
        self._ticker.tick(self._progress, last=True)
        self._ticker.say(f"attempt {self._number} {state}{f': {reason}' if reason else ''}")
        return {"type": "state", "state": state, "reason": reason, "attempt": self._number}

    async def _flush(self) -> None:
        if not self._logs.pending:
            return
        try:
            with suppress(TimeoutError):  # the write goes on in its thread
                await asyncio.wait_for(asyncio.to_thread(self._logs.flush), STORAGE_S)
        except Exception as error:  # each file system has errors of its own
            cause = getattr(error, "strerror", None) or error
            message = f"The workers' logs cannot be written to {self._order.logs}: {cause}."
            self._journal.add({"type": "warning", "message": message})
