"""Events for the supervisor. They are gathered and sent on a thread, so no step waits for them."""

import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from skerry.events import EvalEvent, StepEvent, WarningEvent
from skerry.messages.reports import Emit, RankReport
from skerry.messages.tasks import Train
from skerry_worker.runtime.bootstrap.mesh import Mesh
from skerry_worker.runtime.comm.meter import Usage
from skerry_worker.runtime.training.slowness import SlowLink, Stragglers
from skerry_worker.runtime.training.trainer import Totals

REMEMBERED_STEPS = 200


class Reporter:
    """Every rank makes the same calls. Rank 0 speaks for all."""

    def __init__(self, task: Train, mesh: Mesh, emit: Emit) -> None:
        self.mesh, self.attempt = mesh, task.attempt
        self.ideal_step_s = task.plan.ideal_step_s
        self.recent: deque[StepEvent] = deque(maxlen=REMEMBERED_STEPS)
        """Saved with the state, since a failure can take a finished step's event with it."""
        self._stragglers = Stragglers(task.plan, task.spec.train.global_batch_size)
        self._slow_link = SlowLink(task.spec, task.plan)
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
        seconds = time.perf_counter() - self._started
        rows = _table([self._figures(seconds)]).expand(self.mesh.world.size, -1)
        self.recent.append(self._event(step, totals, lr, seconds, rows))

    def step(self, step: int, totals: Totals, lr: float) -> None:
        """After the update: send the step, with what all ranks measured."""
        started, self._started = self._started, time.perf_counter()
        seconds = self._started - started
        self._usage = self.mesh.backend.meter.take()
        mine = self._figures(seconds)

        def send() -> None:
            if everyones := self.mesh.world.gather_in_background(mine):
                self._emit(self._event(step, totals, lr, seconds, rows := _table(everyones)))
                _, waiting_s, _, cross_block_s, busy_s = rows[:, 3:].T.tolist()
                for message in (
                    *self._stragglers.observe(busy_s),
                    *self._slow_link.observe(seconds, waiting_s, cross_block_s),
                ):
                    self._emit(WarningEvent(message=message))

        self._thread.submit(send)

    def evaluation(self, step: int, totals: Totals) -> None:
        loss, metrics = _results(totals)
        self.send(EvalEvent(step=step, loss=loss, metrics=metrics))
        if not totals.is_finite:
            self.warn(f"The held-out loss after step {step} is not finite.")

    def warn(self, message: str) -> None:
        self.send(WarningEvent(message=message))

    def send(self, event: RankReport) -> None:
        self._thread.submit(self._emit, event)

    def flush(self, timeout: float = 60) -> None:
        self._thread.submit(lambda: None).result(timeout)

    def _figures(self, seconds: float) -> list[float]:
        """This rank's row. The last figure is the time for which it was busy."""
        usage, spent = self._usage, self._usage.seconds
        figures = [self.mesh.backend.peak_memory(), usage.in_block_bytes, usage.cross_block_bytes]
        times = [spent["data"], spent["waiting"], spent["update"], usage.cross_block_s]
        return [*figures, *times, seconds - spent["waiting"]]

    def _event(
        self, step: int, totals: Totals, lr: float, seconds: float, rows: Tensor
    ) -> StepEvent:
        peak_memory, (in_block, cross_block) = rows[:, 0].max(), rows[:, 1:3].sum(0)
        parts = rows[:, 3:6].mean(0).clamp(min=0)
        # Ranks begin a step at slightly different times, so their parts can exceed rank 0's whole.
        data_s, wait_s, update_s = (parts * seconds / max(seconds, parts.sum().item())).tolist()
        loss, metrics = _results(totals)
        event = StepEvent(
            type="step",  # or a checkpoint would leave it out
            step=step,
            attempt=self.attempt,
            lr=lr,
            loss=loss,
            metrics=metrics,
            grad_norm=totals.grad_norm if totals.is_usable else None,
            tokens=totals.targets,
            step_s=seconds,
            tokens_per_s=totals.targets / seconds,
            data_s=data_s,
            compute_s=max(0.0, seconds - data_s - wait_s - update_s),
            comm_wait_s=wait_s,
            update_s=update_s,
            in_block_bytes=int(in_block),
            cross_block_bytes=int(cross_block),
            peak_memory_bytes=int(peak_memory),
        )
        if self.ideal_step_s:
            event.mfu = self.ideal_step_s / seconds
        return event


def _table(rows: list[list[float]]) -> Tensor:
    return torch.tensor(rows, dtype=torch.float64)


def _results(totals: Totals) -> tuple[float | None, dict[str, float | None]]:
    if totals.is_usable:
        return totals.loss, dict(totals.metrics)
    return None, dict.fromkeys(totals.metrics)
