"""Where a rank's time goes besides the compute, what it waits in, and the bytes that it sends."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.profiler import record_function

Activity = Literal["data", "waiting", "update"]


@dataclass
class Usage:
    in_block_bytes: int = 0
    cross_block_bytes: int = 0
    seconds: dict[Activity, float] = field(default_factory=lambda: defaultdict(float))
    cross_block_s: float = 0.0
    """The part of the waiting that was for another block."""


@dataclass
class _Span:
    activity: Activity | None
    within: Activity | None = None
    collective: str | None = None
    crosses_blocks: bool = False
    start: Any = None
    stop: Any = None


class Meter:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._usage = Usage()
        self._spans: list[_Span] = []
        self._taken = 0
        """Collectives that were over, and have left `_spans`."""
        self._current: Activity | None = None
        self.is_traced = False
        """Whether a profiler records. Labels take time even when none does."""

    def sent(self, size: int, crosses_blocks: bool) -> None:
        """Any thread may call it."""
        with self._lock:
            if crosses_blocks:
                self._usage.cross_block_bytes += size
            else:
                self._usage.in_block_bytes += size

    @contextmanager
    def during(
        self, activity: Activity, collective: str | None = None, crosses_blocks: bool = False
    ) -> Iterator[None]:
        """For the thread that computes. Where activities nest, the time goes to the inner one."""
        within, self._current = self._current, activity
        span = _Span(activity, within, collective, crosses_blocks)
        try:
            with self._timing(span), self.label(activity):
                yield
        finally:
            self._current = within

    @contextmanager
    def beside(self, collective: str) -> Iterator[None]:
        """For a lane, whose waiting costs the compute no time."""
        with self._timing(_Span(None, collective=collective)):
            yield

    def label(self, name: str) -> AbstractContextManager[object]:
        """Names a span in a trace."""
        return record_function(name) if self.is_traced else nullcontext()

    def waiting_in(self) -> str | None:
        """The collective that the compute or a lane has come to and not got past.

        A message that was only started holds nothing up, and so does not count. Any thread may
        call it.
        """
        with self._lock:
            spans = [span for span in self._spans if span.collective]
        held = (s for s in spans if self._is_past(s.start) and not self._is_past(s.stop))
        return next((span.collective for span in held), None)

    def collectives_done(self) -> int:
        """On a slow link, these are all the progress there is. Any thread may call it."""
        with self._lock:
            taken, spans = self._taken, [span for span in self._spans if span.collective]
        return taken + sum(self._is_past(span.stop) for span in spans)

    def take(self) -> Usage:
        """The usage since the last call. A span that is not over goes with the next."""
        with self._lock:
            usage, self._usage = self._usage, Usage()
            spans, self._spans = self._spans, []
            for span in spans:
                if not self._is_past(span.stop):
                    self._spans.append(span)
                    continue
                self._taken += bool(span.collective)
                if span.activity:
                    usage.seconds[span.activity] += (seconds := self._seconds(span))
                    usage.cross_block_s += seconds * span.crosses_blocks
                    if span.within:
                        usage.seconds[span.within] -= seconds
        return usage

    @contextmanager
    def _timing(self, span: _Span) -> Iterator[None]:
        span.start = self._now()
        with self._lock:
            self._spans.append(span)
        try:
            yield
        finally:
            span.stop = self._now()

    def _now(self) -> Any:
        return time.perf_counter()

    def _is_past(self, moment: Any) -> bool:
        return moment is not None

    def _seconds(self, span: _Span) -> float:
        return span.stop - span.start


class CudaMeter(Meter):
    """On a GPU it is the streams' time that counts, since the host runs ahead."""

    def _now(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _is_past(self, moment: Any) -> bool:
        return moment is not None and moment.query()

    def _seconds(self, span: _Span) -> float:
        return span.start.elapsed_time(span.stop) / 1000
