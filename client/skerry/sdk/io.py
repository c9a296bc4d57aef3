"""The two ways to wait for the network, the disk and the clock."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeVar

import httpx

T = TypeVar("T")


@dataclass(frozen=True)
class Reply:
    status: int
    headers: httpx.Headers
    chunks: AsyncGenerator[bytes, None]

    async def read(self) -> bytes:
        return b"".join([chunk async for chunk in self.chunks])


class AsyncIo:
    def __init__(self, **options: Any) -> None:
        self._http = httpx.AsyncClient(**options)

    @asynccontextmanager
    async def request(
        self, method: str, path: str, file: BinaryIO | None = None, **options: Any
    ) -> AsyncGenerator[Reply, None]:
        async def read(file: BinaryIO) -> AsyncGenerator[bytes, None]:
            while chunk := await self.offload(file.read, 2**20):
                yield chunk

        async with self._http.stream(method, path, content=file and read(file), **options) as got:
            yield Reply(got.status_code, got.headers, (chunk async for chunk in got.aiter_bytes()))

    async def offload(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.to_thread(work, *arguments)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        await self._http.aclose()


class BlockingIo:
    """Its coroutines block and never suspend, so `finish` can run whatever is built on them."""

    def __init__(self, **options: Any) -> None:
        self._http = httpx.Client(**options)

    @asynccontextmanager
    async def request(
        self, method: str, path: str, file: BinaryIO | None = None, **options: Any
    ) -> AsyncGenerator[Reply, None]:
        async def read(response: httpx.Response) -> AsyncGenerator[bytes, None]:
            for chunk in response.iter_bytes():
                yield chunk

        with self._http.stream(method, path, content=file, **options) as got:
            yield Reply(got.status_code, got.headers, read(got))

    async def offload(self, work: Callable[..., T], *arguments: Any) -> T:
        return work(*arguments)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self) -> None:
        self._http.close()


Io = AsyncIo | BlockingIo


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that is built on `BlockingIo`."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value
    raise RuntimeError("a blocking call awaited an event loop")


def iterate(items: AsyncGenerator[T, None]) -> Iterator[T]:
    """Run an asynchronous generator that is built on `BlockingIo`."""
    try:
        while True:
            yield finish(items.__anext__())
    except StopAsyncIteration:
        return
    finally:
        finish(items.aclose())
