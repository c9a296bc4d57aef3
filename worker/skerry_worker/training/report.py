"""Events for the supervisor. They are gathered and sent on a thread, so no step waits for them."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

from skerry_worker.bootstrap.mesh import Mesh
from skerry_worker.training.trainer import Totals

Emit = Callable[[dict[str, Any]], None]


class Reporter:
    """Every rank makes the same calls. Rank 0 speaks for all."""

    def __init__(self, mesh: Mesh, attempt: int, ideal_step_s: float | None, emit: Emit) -> None:
        self.mesh, self.attempt, self.ideal_step_s = mesh, attempt, ideal_step_s
        self._emit = emit if mesh.rank == 0 else lambda _: None
        self._thread = ThreadPoolExecutor(1, "report")
        self._started = 0.0

    def restart_clock(self) -> None:
        """What happened until now belongs to no step."""
        self.mesh.backend.meter.take()
        self._started = time.perf_counter()

    def step(self, step: int, totals: Totals, lr: float) -> None:
        started, self._started = self._started, time.perf_counter()
        seconds, usage = self._started - started, self.mesh.backend.meter.take()
        mine = torch.tensor(
            [
                usage.in_block_bytes,
                usage.cross_block_bytes,
                usage.wait_s,
                self.mesh.backend.peak_memory(),
            ],
            dtype=torch.float64,
        )
        everyones = mine.repeat(self.mesh.world.size, 1) if self.mesh.rank == 0 else mine[None]
        gathering = dist.gather(
            mine, list(everyones) if self.mesh.rank == 0 else None, dst=0, async_op=True
        )

        def send() -> None:
            if gathering:
                gathering.wait()
            in_block, cross_block, _, _ = everyones.sum(0).tolist()
            _, _, wait_s, peak_memory = everyones.amax(0).tolist()
            event = {
                "type": "step",
                "step": step,
                "attempt": self.attempt,
                "loss": _finite(totals.loss),
                "grad_norm": _finite(totals.grad_norm),
                "lr": lr,
                "tokens": totals.targets,
                "step_s": seconds,
                "tokens_per_s": totals.targets / seconds,
                "comm_wait_s": wait_s,
                "in_block_bytes": int(in_block),
                "cross_block_bytes": int(cross_block),
                "peak_memory_bytes": int(peak_memory),
            }
            self._emit(event | ({"mfu": self.ideal_step_s / seconds} if self.ideal_step_s else {}))

        self._thread.submit(send)

    def evaluation(self, step: int, totals: Totals) -> None:
        self._thread.submit(
            self._emit, {"type": "eval", "step": step, "loss": _finite(totals.loss)}
        )
        if not totals.is_finite:
            self.warn(f"The held-out loss after step {step} is not finite.")

    def warn(self, message: str) -> None:
        self._thread.submit(self._emit, {"type": "warning", "message": message})

    def flush(self, timeout: float = 60) -> None:
        self._thread.submit(lambda: None).result(timeout)


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
