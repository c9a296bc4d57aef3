"""Events for the supervisor. They are gathered and sent on a thread, so no step waits for them."""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

from skerry_worker.bootstrap.mesh import Mesh
from skerry_worker.comm.meter import Usage
from skerry_worker.training.stragglers import Stragglers
from skerry_worker.training.trainer import Totals

Event = dict[str, Any]
Emit = Callable[[Event], None]
REMEMBERED_STEPS = 200


class Reporter:
    """Every rank makes the same calls. Rank 0 speaks for all."""

    def __init__(
        self, job: dict[str, Any], mesh: Mesh, ideal_step_s: float | None, emit: Emit
    ) -> None:
        self.mesh, self.attempt, self.ideal_step_s = mesh, job["attempt"], ideal_step_s
        self.recent: deque[Event] = deque(maxlen=REMEMBERED_STEPS)
        """Saved with the state, since a failure can take a finished step's event with it."""
        self._stragglers = Stragglers(job["plan"], job["spec"]["train"]["global_batch_size"])
        self._emit = emit if mesh.rank == 0 else lambda _: None
        self._thread = ThreadPoolExecutor(1, "report")
        self._started = 0.0
        self._usage = Usage()

    def restart_clock(self) -> None:
        """What happened until now belongs to no step."""
        self.mesh.backend.meter.take()
        self._started = time.perf_counter()

    def remember(self, step: int, totals: Totals, lr: float) -> None:
        """Before the update. Traffic is estimated from this rank's in the step before."""
        ranks, usage = self.mesh.world.size, self._usage
        event = {"type": "step", "step": step, "attempt": self.attempt, "lr": lr}
        event |= {"loss": _finite(totals.loss), "grad_norm": _finite(totals.grad_norm)}
        figures = [ranks * usage.in_block_bytes, ranks * usage.cross_block_bytes, usage.wait_s]
        figures.append(self.mesh.backend.peak_memory())
        seconds = time.perf_counter() - self._started
        self.recent.append(self._measured(event | {"tokens": totals.targets}, seconds, figures))

    def step(self) -> None:
        """After the update: send the remembered step, with what all ranks measured."""
        event, started, self._started = self.recent[-1], self._started, time.perf_counter()
        seconds = self._started - started
        self._usage = usage = self.mesh.backend.meter.take()
        figures = [usage.in_block_bytes, usage.cross_block_bytes, usage.wait_s]
        figures += [self.mesh.backend.peak_memory(), seconds - usage.wait_s]
        mine = torch.tensor(figures, dtype=torch.float64)
        rows = mine.repeat(self.mesh.world.size, 1) if self.mesh.rank == 0 else None
        gathering: Any = dist.gather(mine, None if rows is None else list(rows), 0, async_op=True)

        def send() -> None:
            gathering.wait()
            if rows is not None:
                combined = rows[:, :2].sum(0).tolist() + rows[:, 2:4].amax(0).tolist()
                self._emit(self._measured(event, seconds, combined))
                for message in self._stragglers.observe(rows[:, 4].tolist()):
                    self._emit({"type": "warning", "message": message})

        self._thread.submit(send)

    def evaluation(self, step: int, totals: Totals) -> None:
        self.send({"type": "eval", "step": step, "loss": _finite(totals.loss)})
        if not totals.is_finite:
            self.warn(f"The held-out loss after step {step} is not finite.")

    def warn(self, message: str) -> None:
        self.send({"type": "warning", "message": message})

    def send(self, event: Event) -> None:
        self._thread.submit(self._emit, event)

    def flush(self, timeout: float = 60) -> None:
        self._thread.submit(lambda: None).result(timeout)

    def _measured(self, event: Event, seconds: float, figures: list[float]) -> Event:
        in_block, cross_block, wait_s, peak_memory = figures
        return {
            **event,
            "step_s": seconds,
            "tokens_per_s": event["tokens"] / seconds,
            "comm_wait_s": wait_s,
            "in_block_bytes": int(in_block),
            "cross_block_bytes": int(cross_block),
            "peak_memory_bytes": int(peak_memory),
            **({"mfu": self.ideal_step_s / seconds} if self.ideal_step_s else {}),
        }


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
