"""One supervisor per job. It is detached, so the job goes on while the service is away."""

import asyncio
import traceback
from contextlib import suppress
from typing import Any

from skerry_worker.actors.attempt import STOP_S, Attempt
from skerry_worker.actors.journal import Journal
from skerry_worker.actors.order import Failure, Order
from skerry_worker.process.logs import LogWriter

FLUSH_S = 1.0
STORAGE_S = 10.0


class Supervisor:
    def __init__(self, **order: Any) -> None:
        self._order = Order(**order)
        self._journal = Journal()
        self._logs = LogWriter(self._order.logs, self._order.request["attempt"])
        self._attempt = Attempt(self._order, self._journal.add, self._logs)
        self._job = asyncio.ensure_future(self._supervise())

    def __repr__(self) -> str:
        return f"{self._order.title} supervisor"

    async def poll(self, after: int, timeout: float) -> dict[str, Any]:
        events = await self._journal.read(after, timeout)
        workers = [
            {key: place[key] for key in ("rank", "node", "block")}
            | {"pid": self._attempt.pids.get(place["rank"])}
            for place in self._attempt.places
        ]
        return {"events": events, "workers": workers}

    async def stop(self) -> None:
        """Ends the ranks and writes their last lines."""
        self._job.cancel()
        await asyncio.wait([self._job], timeout=STOP_S + 0.5)
        await self._flush()

    async def _supervise(self) -> None:
        flusher = asyncio.create_task(self._keep_flushing())
        try:
            failure = await self._attempt.run()
        except Exception as error:
            traceback.print_exc()
            failure = Failure("exception", f"The job's supervisor failed: {error!r}")
        finally:
            flusher.cancel()
        await self._flush()  # whoever hears of the end finds the logs complete
        state, reason = ("failed", str(failure)) if failure else ("succeeded", None)
        self._journal.add({"type": "state", "state": state, "reason": reason})

    async def _keep_flushing(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_S)
            await self._flush()

    async def _flush(self) -> None:
        if not self._logs.pending:
            return
        try:
            with suppress(TimeoutError):  # the write goes on in its thread
                await asyncio.wait_for(asyncio.to_thread(self._logs.flush), STORAGE_S)
        except Exception as error:  # each file system has errors of its own
            cause = getattr(error, "strerror", None) or type(error).__name__
            message = f"The workers' logs cannot be written to {self._order.logs}: {cause}."
            self._journal.add({"type": "warning", "message": message})
