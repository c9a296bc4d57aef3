"""What a rank's communication costs: bytes sent, and time that its compute stood waiting."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch


@dataclass
class Usage:
    in_block_bytes: int = 0
    cross_block_bytes: int = 0
    wait_s: float = 0.0


class Meter:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._usage = Usage()

    def sent(self, size: int, crosses_blocks: bool) -> None:
        with self._lock:
            if crosses_blocks:
                self._usage.cross_block_bytes += size
            else:
                self._usage.in_block_bytes += size

    @contextmanager
    def waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        with self._lock:
            self._usage.wait_s += time.perf_counter() - start

    def take(self) -> Usage:
        """The usage since the last call."""
        with self._lock:
            usage, self._usage = self._usage, Usage()
        return usage


class CudaMeter(Meter):
    """On a GPU it is the stream that waits, while the host runs ahead."""

    def __init__(self) -> None:
        super().__init__()
        self._spans: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def waiting(self) -> Iterator[None]:
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        yield
        stop.record()
        self._spans.append((start, stop))

    def take(self) -> Usage:
        usage = super().take()
        spans, self._spans = self._spans, []
        for start, stop in spans:
            if stop.query():
                usage.wait_s += start.elapsed_time(stop) / 1000
            else:  # counted with the next step, rather than making the host wait for it
                self._spans.append((start, stop))
        return usage
