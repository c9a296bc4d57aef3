"""Hands new events from the store's threads to open streams, which then need no query."""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from skerry_service.store import StoredEvent

_BACKLOG = 1000


class Watch:
    """One reader's view of one job. A slow reader falls back on the store, and loses nothing."""

    def __init__(self) -> None:
        self._events: deque[StoredEvent] = deque(maxlen=_BACKLOG)
        self._arrived = asyncio.Event()

    def push(self, events: list[StoredEvent]) -> None:
        self._events.extend(events)
        self._arrived.set()

    async def next(self, timeout: float) -> list[StoredEvent]:
        """The latest events since the last call; none after the timeout, or at shutdown."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._arrived.wait()
        events = list(self._events)
        self._events.clear()
        self._arrived.clear()
        return events


class Feed:
    def __init__(self) -> None:
        self.closed = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._watches: dict[str, set[Watch]] = {}  # changed on the loop alone

    @contextmanager
    def watch(self, job_id: str) -> Iterator[Watch]:
        self._loop = asyncio.get_running_loop()
        watch, watches = Watch(), self._watches.setdefault(job_id, set())
        watches.add(watch)
        try:
            yield watch
        finally:
            watches.remove(watch)
            if not watches:
                del self._watches[job_id]

    def publish(self, job_id: str, events: list[StoredEvent]) -> None:
        if self._loop and job_id in self._watches:
            with suppress(RuntimeError):  # the loop has ended
                self._loop.call_soon_threadsafe(self._deliver, job_id, events)

    def close(self) -> None:
        self.closed = True
        for job_id in list(self._watches):
            self.publish(job_id, [])

    def _deliver(self, job_id: str, events: list[StoredEvent]) -> None:
        for watch in self._watches.get(job_id, ()):
            watch.push(events)
