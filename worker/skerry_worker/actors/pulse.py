"""Whether a node is still there. Ray takes a minute to give one up, and this takes seconds."""

import asyncio
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from skerry_worker.preflight import wire

PROMPT_S = 1.0
FROZEN_S = 20.0


async def absence(call: Awaitable[Any], address: str, port: int) -> str | None:
    """Why the node counts as lost, if it does. `call` is one just made to its agent.

    A late answer proves little, since the node may be busy. But its kernel takes a connection
    to Ray's `port` however busy it is.
    """
    answer = asyncio.ensure_future(call)
    answer.add_done_callback(lambda done: done.cancelled() or done.exception())
    try:
        await asyncio.wait([answer], timeout=PROMPT_S)
        if answer.done() and not answer.exception():
            return None
        if error := await _knock(address, port):
            if answer.done() and not answer.exception():
                return None
            return "Ray has ended there" if "refused" in error else f"unreachable ({error})"
        await asyncio.wait([answer], timeout=FROZEN_S)
        return None if answer.done() else f"no answer in {FROZEN_S:g} s"
    finally:
        answer.cancel()


async def _knock(address: str, port: int) -> str:
    thread = ThreadPoolExecutor(1)  # its own, since a cut silences many nodes at once
    outcome = thread.submit(wire.measure, None, (address, port, b""), False)
    thread.shutdown(wait=False)
    return str((await asyncio.wrap_future(outcome)).get("error", ""))
