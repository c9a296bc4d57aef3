"""Events for the supervisor. They are gathered and sent on a thread, so no step waits for them."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from skerry_worker.runtime.bootstrap.mesh import Mesh
from skerry_worker.runtime.comm.meter import Usage
from skerry_worker.runtime.training.slow_link import SlowLink
from skerry_worker.runtime.training.stragglers import Stragglers
from skerry_worker.runtime.training.trainer import Totals

Event = dict[str, Any]
Emit = Callable[[Event], None]
REMEMBERED_STEPS = 200


class Reporter:
    """Every rank makes the same calls. Rank 0 speaks for all."""

    def __init__(self, job: dict[str, Any], mesh: Mesh, emit: Emit) -> None:
        self.mesh, self.attempt = mesh, job["attempt"]
        self.ideal_step_s = job["plan"].get("ideal_step_s")
        self.recent: deque[Event] = deque(maxlen=REMEMBERED_STEPS)
        """Saved with the state, since a failure can take a finished step's event with it."""
        self._stragglers = Stragglers(job["plan"], job["spec"]["train"]["global_batch_size"])
        self._slow_link = SlowLink(job["spec"], job["plan"])
        self._emit = emit if mesh.rank == 0 else lambda _: None
        self._thread = ThreadPoolExecutor(1, "report")
        self._started = 0.0
        self._usage = Usage()

    def restart_clock(self) -> None:
        """What happened until now belongs to no step."""
        self.mesh.backend.meter.take()
        self._started = time.perf_counter()

    def remember(self, step: int, totals: Totals, lr: float) -> None:
        """Before the update. Usage is estimated from this rank's in the step before."""
        event = {"type": "step", "step": step, "attempt": self.attempt, "lr": lr}
        event |= _results(totals) | {"grad_norm": totals.grad_norm if totals.counts else None}
        seconds = time.perf_counter() - self._started
        rows = _table([self._figures(seconds)]).expand(self.mesh.world.size, -1)
        self.recent.append(self._measured(event | {"tokens": totals.targets}, seconds, rows))

    def step(self) -> None:
        """After the update: send the remembered step, with what all ranks measured."""
        event, started, self._started = self.recent[-1], self._started, time.perf_counter()
        seconds = self._started - started
        self._usage = self.mesh.backend.meter.take()
        mine = self._figures(seconds)

        def send() -> None:
            if everyones := self.mesh.world.gather_in_background(mine):
                self._emit(self._measured(event, seconds, rows := _table(everyones)))
                _, waiting_s, _, cross_block_s, busy_s = rows[:, 3:].T.tolist()
                for message in (
                    *self._stragglers.observe(busy_s),
                    *self._slow_link.observe(seconds, waiting_s, cross_block_s),
                ):
                    self._emit({"type": "warning", "message": message})

        self._thread.submit(send)

    def evaluation(self, step: int, totals: Totals) -> None:
        self.send({"type": "eval", "step": step, **_results(totals)})
        if not totals.is_finite:
            self.warn(f"The held-out loss after step {step} is not finite.")

    def warn(self, message: str) -> None:
        self.send({"type": "warning", "message": message})

    def send(self, event: Event) -> None:
        self._thread.submit(self._emit, event)

    def flush(self, timeout: float = 60) -> None:
        self._thread.submit(lambda: None).result(timeout)

    def _figures(self, seconds: float) -> list[float]:
        """This rank's row. The last figure is the time for which it was busy."""
        usage, spent = self._usage, self._usage.seconds
        figures = [self.mesh.backend.peak_memory(), usage.in_block_bytes, usage.cross_block_bytes]
        times = [spent["data"], spent["waiting"], spent["update"], usage.cross_block_s]
        return [*figures, *times, seconds - spent["waiting"]]

    def _measured(self, event: Event, seconds: float, rows: Tensor) -> Event:
        peak_memory, (in_block, cross_block) = rows[:, 0].max(), rows[:, 1:3].sum(0)
        parts = rows[:, 3:6].mean(0).clamp(min=0)
        # Ranks begin a step at slightly different times, so their parts can exceed rank 0's whole.
        data_s, wait_s, update_s = (parts * seconds / max(seconds, parts.sum().item())).tolist()
        return {
            **event,
            "step_s": seconds,
            "tokens_per_s": event["tokens"] / seconds,
            "data_s": data_s,
            "compute_s": max(0.0, seconds - data_s - wait_s - update_s),
            "comm_wait_s": wait_s,
            "update_s": update_s,
            "in_block_bytes": int(in_block),
            "cross_block_bytes": int(cross_block),
            "peak_memory_bytes": int(peak_memory),
            **({"mfu": self.ideal_step_s / seconds} if self.ideal_step_s else {}),
        }


def _table(rows: list[list[float]]) -> Tensor:
    return torch.tensor(rows, dtype=torch.float64)


def _results(totals: Totals) -> Event:
    if totals.counts:
        return {"loss": totals.loss, "metrics": totals.metrics}
    return {"loss": None, "metrics": dict.fromkeys(totals.metrics)}
