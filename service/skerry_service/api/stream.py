"""A job's events as server-sent events."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from datetime import UTC, datetime

from fastapi.concurrency import run_in_threadpool

from skerry.events import EndEvent
from skerry.job import JobState
from skerry_service.errors import NotFound
from skerry_service.feed import Feed
from skerry_service.rights import Right, json_for_watchers
from skerry_service.store import Store, StoredEvent

_BATCH = 1000
_RECHECK_S = 60


async def event_frames(
    store: Store, feed: Feed, job_id: str, after: int
) -> AsyncGenerator[bytes, None]:
    """Ends with `end` only if the job is at rest, so that a shutdown reads as a dropped stream."""
    with feed.watch(job_id) as watch:
        while not feed.closed:
            try:
                state, events = await run_in_threadpool(store.events, job_id, after, _BATCH)
            except NotFound:  # deleted meanwhile
                return
            if events:
                yield frames_of(events)
                after = events[-1].seq
            if len(events) == _BATCH:
                continue
            if state.at_rest:
                yield end_frame(state, datetime.now(UTC))
                return
            while not feed.closed and _go_straight_on(
                events := await watch.next(_RECHECK_S), after
            ):
                yield frames_of(events)
                after = events[-1].seq


async def as_allowed(
    frames: AsyncGenerator[bytes, None], present_right: Callable[[], Right]
) -> AsyncIterator[bytes]:
    async with aclosing(frames):
        async for frame in frames:
            if not (right := present_right()):
                return
            yield frame if right >= Right.READ else json_for_watchers(frame)


def _go_straight_on(events: list[StoredEvent], after: int) -> bool:
    """After a gap, an overlap or a change of state, the store has the last word."""
    return bool(events) and events[0].seq == after + 1 and all(e.type != "state" for e in events)


def frames_of(events: list[StoredEvent]) -> bytes:
    return "".join(f"id: {e.seq}\nevent: {e.type}\ndata: {e.json}\n\n" for e in events).encode()


def end_frame(state: JobState, time: datetime) -> bytes:
    data = EndEvent(state=state, time=time).model_dump_json(exclude={"seq"})
    return f"event: end\ndata: {data}\n\n".encode()
