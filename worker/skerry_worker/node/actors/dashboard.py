"""What Ray shows of a job while it trains: its actors' logs, and its metrics."""

import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from ray.util import metrics

from skerry.messages.child import LastStep
from skerry_worker.node.ray_private import link_as_job_log

if TYPE_CHECKING:  # ranks' actors start without pydantic
    from skerry.events import StepEvent

LINE_S = 2.0
GAUGES = {
    "step": ("step", "The last step done"),
    "loss": ("loss", "Training loss of the last step"),
    "grad_norm": ("grad_norm", "Gradient norm of the last step, before clipping"),
    "step_s": ("step_seconds", "Length of the last step"),
    "tokens_per_s": ("tokens_per_second", "Throughput of the last step"),
}
"""By field of a step event, the name after `ray_skerry_`, and the description."""


def show(text: str) -> None:
    """Standard error is the log that an actor's page opens with."""
    with suppress(OSError):  # a full disk must not end the job
        print(text, file=sys.stderr, flush=True)


def show_as_log_of(job_id: str) -> None:
    """Makes this actor's log the one on the job's own page."""
    with suppress(OSError, ValueError):
        link_as_job_log(job_id)


class StepLogger:
    """Logs the step and loss. Ray reads `__repr__` only once, so they cannot show there."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._shown = LastStep()
        self._due = 0.0

    def tick(self, progress: LastStep, *, last: bool = False) -> None:
        if progress != self._shown and (last or time.monotonic() >= self._due):
            step, loss = self._shown = progress
            self._due = time.monotonic() + LINE_S
            self.say(f"step {step} loss {'-' if loss is None else f'{loss:.4f}'}")

    def say(self, text: str) -> None:
        show(f"{time.strftime('%F %T')} {self._title} {text}")


class RayMetrics:
    def __init__(self, job_id: str, name: str) -> None:
        self._tags = {"job_id": job_id, "job_name": name}
        keys = tuple(self._tags)
        self._gauges = {
            field: metrics.Gauge(f"skerry_{name}", description, keys)
            for field, (name, description) in GAUGES.items()
        }
        self._tokens = metrics.Counter("skerry_tokens", "Target tokens trained on", keys)
        self._bytes = metrics.Counter("skerry_sent_bytes", "Sent by all ranks", (*keys, "network"))
        self._last: StepEvent | None = None

    def count(self, step: "StepEvent") -> None:
        self._last = step
        if step.tokens:  # Ray refuses an increment of 0
            self._tokens.inc(step.tokens, self._tags)
        by_network = {"in_block": step.in_block_bytes, "cross_block": step.cross_block_bytes}
        for network, sent in by_network.items():
            if sent:
                self._bytes.inc(sent, self._tags | {"network": network})

    def refresh(self) -> None:
        """Ray forgets a gauge that is not set between two exports, however long a step takes."""
        for field, gauge in self._gauges.items():
            if (value := getattr(self._last, field, None)) is not None:
                gauge.set(value, self._tags)
