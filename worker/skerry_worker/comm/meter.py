"""Where a rank's time goes besides the compute, and the bytes that it sends."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch.profiler import record_function

Activity = Literal["data", "waiting", "update"]


@dataclass
class Usage:
    in_block_bytes: int = 0
    cross_block_bytes: int = 0
    seconds: dict[Activity, float] = field(default_factory=lambda: defaultdict(float))


class _Span(NamedTuple):
    activity: Activity
    within: Activity | None
    start: Any
    stop: Any


class Meter:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._usage = Usage()
        self._spans: list[_Span] = []
        self._current: Activity | None = None

    def sent(self, size: int, crosses_blocks: bool) -> None:
        """Any thread may call it."""
        with self._lock:
            if crosses_blocks:
                self._usage.cross_block_bytes += size
            else:
                self._usage.in_block_bytes += size

    @contextmanager
    def during(self, activity: Activity) -> Iterator[None]:
        """For the thread that computes. Where activities nest, the time goes to the inner one."""
        within, self._current, start = self._current, activity, self._now()
        try:
            with record_function(activity):
                yield
        finally:
            self._current = within
        self._spans.append(_Span(activity, within, start, self._now()))

    def take(self) -> Usage:
        """The usage since the last call."""
        with self._lock:
            usage, self._usage = self._usage, Usage()
        spans, self._spans = self._spans, []
        for span in spans:
            if (seconds := self._seconds(span)) is None:
                self._spans.append(span)
                continue
            usage.seconds[span.activity] += seconds
            if span.within:
                usage.seconds[span.within] -= seconds
        return usage

    def _now(self) -> Any:
        return time.perf_counter()

    def _seconds(self, span: _Span) -> float | None:
        return span.stop - span.start


class CudaMeter(Meter):
    """On a GPU it is the stream's time that counts, since the host runs ahead."""

    def _now(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _seconds(self, span: _Span) -> float | None:
        """A span that is not over goes with the next step, so that the host need not wait."""
        return span.start.elapsed_time(span.stop) / 1000 if span.stop.query() else None
