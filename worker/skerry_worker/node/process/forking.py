"""What Skerry's processes ask of Linux and of the collector, so that they fork and end well."""

import ctypes
import gc
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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


@contextmanager
def preloading() -> Iterator[None]:
    """Around the imports of a process from which others will fork."""
    gc.disable()  # imports leave little garbage, and looking for it slows them
    try:
        yield
    finally:
        gc.freeze()  # or each child's collector would copy every page
        gc.enable()
