"""Events for the supervisor. They are gathered and sent on a thread, so no step waits for them."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

from skerry.events import EvalEvent, SampleEvent, StepEvent, WarningEvent
from skerry.messages.reports import Emit, RankReport
from skerry.messages.tasks import Reported, Train
from skerry_worker.runtime.bootstrap.mesh import Mesh
from skerry_worker.runtime.checkpoint.folder import Position, Tallies
from skerry_worker.runtime.comm.control import ControlGroup
from skerry_worker.runtime.comm.meter import Usage
from skerry_worker.runtime.training.bulletins import Bulletins, combined, tally
from skerry_worker.runtime.training.slowness import SlowLink, Stragglers
from skerry_worker.runtime.training.trainer import Signals, Totals

REMEMBERED_STEPS = 200
REMEMBERED_CHARACTERS = 2**17
"""Of samples. Each rank stores them, and a copy in memory has little room for events."""


class _Figures(NamedTuple):
    """What a rank measured in a step, or all ranks."""

    peak_memory: float
    in_block_bytes: float
    cross_block_bytes: float
    data_s: float
    waiting_s: float
    update_s: float
    cross_block_s: float
    busy_s: float

    @classmethod
    def of_all(cls, ranks: list["_Figures"]) -> "_Figures":
        peaks, in_block, cross_block, *times = zip(*ranks, strict=True)
        return cls(max(peaks), sum(in_block), sum(cross_block), *map(fmean, times))

    def on_each_of(self, ranks: int) -> "_Figures":
        peak, in_block, cross_block, *times = self
        return _Figures(peak, ranks * in_block, ranks * cross_block, *times)


class Reporter:
    """Every rank makes the same calls. Rank 0 speaks for all."""

    def __init__(self, task: Train, mesh: Mesh, emit: Emit, lag: int) -> None:
        """`lag` is that of `Bulletins`."""
        self.mesh, self.attempt = mesh, task.attempt
        self.ideal_step_s = task.plan.ideal_step_s
        self.recent: deque[StepEvent] = deque(maxlen=REMEMBERED_STEPS)
        """Saved with the state, since a failure can take a finished step's event with it."""
        self.evaluations: list[EvalEvent] = []
        """Saved too, like the samples: a later state cannot make them again."""
        self.samples: list[SampleEvent] = []
        self.tallies: deque[tuple[int, list[float]]] = deque(maxlen=REMEMBERED_STEPS)
        """This cohort's totals of recent steps. While blocks are apart `recent` has only them."""
        self._stragglers = Stragglers(task.plan, task.spec.train.global_batch_size)
        self._slow_link = SlowLink(task.spec, task.plan, task.dataset.steps)
        self._emit_here = emit
        self._emit = emit if mesh.rank == 0 else lambda _: None
        self._thread = ThreadPoolExecutor(1, "report")
        self.bulletins = Bulletins(mesh, lag, self._thread)
        self._started = 0.0
        self._usage = Usage()

    def restart_clock(self) -> None:
        """What happened until now belongs to no step."""
        self.mesh.backend.meter.take()
        self._started = time.perf_counter()

    def remember(self, step: int, totals: Totals, lr: float, is_apart: bool) -> None:
        """Before the update. Usage is estimated from this rank's in the step before."""
        seconds = time.perf_counter() - self._started
        estimate = self._figures(seconds).on_each_of(self.mesh.world.size)
        self.recent.append(self._event(step, totals, lr, seconds, estimate))
        if is_apart:
            self.tallies.append((step, tally(totals)))

    def recall(self, saved: Position, caught_up: Tallies) -> None:
        """Take up a checkpoint's recent steps, each as one of the global batch.

        `caught_up` are the steps that this cohort has taken since, to get as far as the others.
        """
        cohorts = saved.apart.cohorts if saved.apart else []
        by_cohort = {progress.cohort: dict(progress.tallies) for progress in cohorts}
        if any(progress.step < saved.step for progress in cohorts):
            mine = self.mesh.cohort_index, caught_up
            for cohort, tallies in self.mesh.world.gather_objects(mine):
                by_cohort.setdefault(cohort, {}).update(tallies)
        for event in saved.recent:
            if found := [t[event.step] for _, t in sorted(by_cohort.items()) if event.step in t]:
                _put_results(event, combined(found, list(event.metrics)))
            self.recent.append(event)
        self.evaluations, self.samples = saved.evaluations, saved.samples

    def send_again(self, reported: Reported, from_step: int) -> None:
        """What was recalled and has never arrived. The evaluation of `from_step` is made anew."""
        steps = [event for event in self.recent if event.step > reported.step]
        findings: list[EvalEvent | SampleEvent] = [*self.evaluations, *self.samples]
        lost = [event for event in findings if reported.eval < event.step < from_step]
        self.send(*sorted([*steps, *lost], key=attrgetter("step")))

    def evaluation(self, step: int, events: Sequence[RankReport]) -> None:
        """Send what was found after that step, and remember it."""
        earlier = range(step - REMEMBERED_STEPS, step)
        self.evaluations = [event for event in self.evaluations if event.step in earlier]
        self.evaluations += [event for event in events if isinstance(event, EvalEvent)]
        samples = [event for event in self.samples if event.step in earlier]
        self.samples = _latest(samples + [e for e in events if isinstance(e, SampleEvent)])
        self.send(*events)

    def step(self, step: int, totals: Totals, lr: float) -> None:
        """After the update: send the step, with what all ranks measured."""
        mine = self._figures(seconds := self._end_step())

        def send() -> None:
            if everyones := self.mesh.world.gather_in_background(mine):
                self._announce(step, lr, seconds, totals, everyones)

        self._thread.submit(send)

    def step_apart(self, step: int, totals: Totals, lr: float, wishes: Signals) -> None:
        """The same for a cohort's step. It is sent once all cohorts' accounts have come."""
        mine = self._figures(seconds := self._end_step())

        def announce(whole: Totals, rows: list[list[float]]) -> None:
            ranks = [_Figures(*row) for row in rows]
            self._thread.submit(self._announce, step, lr, seconds, whole, ranks)

        self.bulletins.post(step, totals, mine, wishes, announce)

    def warn(self, message: str, concerned: ControlGroup | None = None) -> None:
        """What concerns only one cohort is told by its first rank."""
        if concerned is None or concerned is self.mesh.world:
            self.send(WarningEvent(message=message))
        elif concerned.index == 0:
            blocks = dict.fromkeys(self.mesh.plan.ranks[rank].block for rank in concerned.ranks)
            warning = WarningEvent(message=f"In block {', '.join(blocks)}: {message}")
            self._thread.submit(self._emit_here, warning)

    def send(self, *events: RankReport) -> None:
        for event in events:
            self._thread.submit(self._emit, event)

    def flush(self, timeout: float = 60) -> None:
        self._thread.submit(lambda: None).result(timeout)

    def _end_step(self) -> float:
        started, self._started = self._started, time.perf_counter()
        self._usage = self.mesh.backend.meter.take()
        return self._started - started

    def _announce(
        self, step: int, lr: float, seconds: float, totals: Totals, ranks: list[_Figures]
    ) -> None:
        self._emit(self._event(step, totals, lr, seconds, _Figures.of_all(ranks)))
        waits = [rank.waiting_s for rank in ranks], [rank.cross_block_s for rank in ranks]
        for message in (
            *self._stragglers.observe([rank.busy_s for rank in ranks]),
            *self._slow_link.observe(step, seconds, *waits),
        ):
            self._emit(WarningEvent(message=message))

    def _figures(self, seconds: float) -> _Figures:
        usage, spent = self._usage, self._usage.seconds
        sizes = self.mesh.backend.peak_memory(), usage.in_block_bytes, usage.cross_block_bytes
        times = spent["data"], spent["waiting"], spent["update"], usage.cross_block_s
        return _Figures(*sizes, *times, busy_s=seconds - spent["waiting"])

    def _event(
        self, step: int, totals: Totals, lr: float, seconds: float, figures: _Figures
    ) -> StepEvent:
        parts = [max(0.0, part) for part in (figures.data_s, figures.waiting_s, figures.update_s)]
        # Ranks begin a step at slightly different times, so their parts can exceed rank 0's whole.
        data_s, wait_s, update_s = (part * seconds / max(seconds, sum(parts)) for part in parts)
        loss, metrics = results_of(totals)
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
            in_block_bytes=int(figures.in_block_bytes),
            cross_block_bytes=int(figures.cross_block_bytes),
            peak_memory_bytes=int(figures.peak_memory),
        )
        if self.ideal_step_s:
            event.mfu = self.ideal_step_s / seconds
        return event


def _latest(samples: list[SampleEvent]) -> list[SampleEvent]:
    """As many as may be remembered. 100 characters stand for the rest of an event."""
    totals = accumulate(100 + len(event.prompt) + len(event.text) for event in reversed(samples))
    return samples[sum(total > REMEMBERED_CHARACTERS for total in totals) :]


def _put_results(event: StepEvent, totals: Totals) -> None:
    event.loss, event.metrics = results_of(totals)
    event.grad_norm = totals.grad_norm if totals.is_usable else None
    event.tokens, event.tokens_per_s = totals.targets, totals.targets / event.step_s


def results_of(totals: Totals) -> tuple[float | None, dict[str, float | None]]:
    if totals.is_usable:
        return totals.loss, dict(totals.metrics)
    return None, dict.fromkeys(totals.metrics)
