"""Memory that two processes on one host both map. It has no name, so a killed rank leaks none."""

import mmap
import os
from contextlib import ExitStack, suppress

import torch
from torch import Tensor

from skerry_worker.runtime.comm.group import Group

SLOT_BYTES = 64 * 2**20
"""Only the pages that are used take memory."""


def open_window(pair: Group) -> Tensor | None:
    """Bytes as [turn, member, SLOT_BYTES], or None for both if either cannot map them."""
    size, memory = 4 * SLOT_BYTES, None
    with ExitStack() as files:

        def create() -> tuple[str, int] | None:
            with suppress(AttributeError, OSError):  # some builds of Python lack the call
                files.callback(os.close, file := os.memfd_create("skerry-window"))
                os.ftruncate(file, size)
                return f"/proc/{os.getpid()}/fd/{file}", os.fstat(file).st_ino
            return None

        if not (created := pair.gather_objects(create() if pair.index == 0 else None)[0]):
            return None
        path, inode = created
        with suppress(OSError):  # each may have a container of its own
            files.callback(os.close, file := os.open(path, os.O_RDWR))
            if os.fstat(file).st_ino == inode:
                memory = mmap.mmap(file, size)
        if not all(pair.gather_objects(memory is not None)):
            return None
    return torch.frombuffer(memory, dtype=torch.uint8).view(2, 2, SLOT_BYTES)
