"""What Skerry's processes ask of Linux and of the collector, so that they fork and end well."""

import ctypes
import gc
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """They then stay among this process's descendants."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)


def die_first_without_memory() -> None:
    """As Ray sets it for the workers that it starts itself."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def import_for_forks(imports: Callable[[], object]) -> None:
    """Calls `imports` in a process from which others will fork."""
    gc.disable()  # imports leave little garbage, and looking for it slows them
    try:
        _with_room_for_frames(imports)
    finally:
        gc.freeze()  # or each child's collector would copy every page
        gc.enable()


def _with_room_for_frames(call: Callable[[], object]) -> None:
    """CPython maps its frames in chunks of 16 KiB, and unmaps a chunk as its first frame returns.
    Importing torch crosses such an edge 20,000 times. A huge frame gets a chunk with room left."""
    call()


_with_room_for_frames.__code__ = _with_room_for_frames.__code__.replace(co_stacksize=2**16)
