"""A job's events as one unbroken stream, over however many connections it takes."""

import json
from collections.abc import AsyncGenerator, Iterator

import httpx

from skerry.events import EndEvent, Event, parse_event
from skerry.sdk.connection import Connection, Patience
from skerry.sdk.errors import ApiError, UnreachableError

# The service pings a quiet stream, so a longer silence means that the connection is dead.
SILENCE = httpx.Timeout(60, connect=10)


class EventDecoder:
    """Server-sent events from bytes cut anywhere. An event cut short is never given out."""

    def __init__(self) -> None:
        self._rest = b""
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> Iterator[Event]:
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line.removeprefix(b"data:"))
            elif not line.strip() and self._data:
                data, self._data = b"\n".join(self._data), []
                yield parse_event(json.loads(data))


async def stream_events(
    connection: Connection, path: str, after: int
) -> AsyncGenerator[Event, None]:
    patience = Patience(connection.io, connection.reconnect_s)
    while True:
        decoder = EventDecoder()
        headers = {"Last-Event-ID": str(after)} if after else {}
        try:
            async with connection.open("GET", path, headers=headers, timeout=SILENCE) as reply:
                async for chunk in reply.chunks:
                    patience.reset()
                    for event in decoder.feed(chunk):
                        yield event
                        if isinstance(event, EndEvent):
                            return
                        after = event.seq or after
            raise UnreachableError(f"{connection.settings.url} keeps closing the event stream.")
        except (UnreachableError, ApiError) as error:
            await patience.pause(error)
