"""A job's events as one unbroken stream, over however many connections it takes."""

from collections.abc import AsyncGenerator, AsyncIterator

import httpx
from httpx_sse import EventSource

from skerry.events import EndEvent, Event, parse_event
from skerry.sdk.connection import Connection, Patience
from skerry.sdk.errors import ApiError, UnreachableError
from skerry.sdk.io import Reply

# The service pings a quiet stream, so a longer silence means that the connection is dead.
SILENCE = httpx.Timeout(60, connect=10)


async def decode_events(chunks: AsyncIterator[bytes]) -> AsyncGenerator[Event, None]:
    """From bytes cut anywhere. An event cut short is never given out."""
    # A response of its own, since a blocking client's cannot be read asynchronously.
    response = httpx.Response(200, headers={"Content-Type": "text/event-stream"}, content=chunks)
    async for message in EventSource(response).aiter_sse():
        if message.data:
            yield parse_event(message.json())


async def stream_events(
    connection: Connection, path: str, after: int
) -> AsyncGenerator[Event, None]:
    patience = Patience(connection.io, connection.reconnect_s)

    async def heard(reply: Reply) -> AsyncIterator[bytes]:
        async for chunk in reply.chunks:
            patience.reset()  # a ping counts too
            yield chunk

    while True:
        headers = {"Last-Event-ID": str(after)} if after else {}
        try:
            async with connection.open("GET", path, headers=headers, timeout=SILENCE) as reply:
                async for event in decode_events(heard(reply)):
                    yield event
                    if isinstance(event, EndEvent):
                        return
                    after = event.seq or after
            raise UnreachableError(f"{connection.settings.url} keeps closing the event stream.")
        except (UnreachableError, ApiError) as error:
            await patience.pause(error)
