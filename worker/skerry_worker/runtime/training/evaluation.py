"""What an evaluation finds out: the held-out losses, and the samples."""

from functools import partial
from typing import NamedTuple

from skerry.events import EvalEvent, SampleEvent, WarningEvent
from skerry.messages.tasks import Train
from skerry.rules.ranges import width
from skerry_worker.runtime.training.auto_microbatch import AutoMicrobatch
from skerry_worker.runtime.training.bulletins import combined, tally
from skerry_worker.runtime.training.report import results_of
from skerry_worker.runtime.training.sampling import Sampler
from skerry_worker.runtime.training.trainer import Totals, Trainer


class Findings(NamedTuple):
    loss: float | None
    events: list[EvalEvent | SampleEvent | WarningEvent]
    """To send together, since after a fault any one of them stands for all."""


class Evaluation:
    """Every rank makes the same calls. None changes anything that training depends on."""

    def __init__(self, task: Train, trainer: Trainer, auto_microbatch: AutoMicrobatch) -> None:
        self._trainer, self._auto_microbatch = trainer, auto_microbatch
        self._sampler = Sampler(task, trainer) if task.spec.train.sample_prompts else None
        named, count = task.dataset.eval_runs, task.dataset.eval_samples
        rest = slice(0, min((run.start for run in named.values()), default=count))
        self._runs = ({"": rest} if width(rest) else {}) | named
        """By the source's name. Each held-out sample is in one."""

    @property
    def is_wanted(self) -> bool:
        return bool(self._runs or self._sampler)

    def run(self, step: int) -> Findings:
        found = self._held_out(step) if self._runs else Findings(None, [])
        if self._sampler:
            sample = partial(self._sampler.sample, step)
            samples = self._auto_microbatch.run(sample, self._trainer.together(step))
            # Any rank's rescue may have to stand for rank 0's.
            found.events.extend(self._trainer.mesh.world.from_first(lambda: samples))
        return found

    def _held_out(self, step: int) -> Findings:
        parts = {name: self._totals(step, run) for name, run in self._runs.items()}
        whole, *others = parts.values()
        if others:
            whole = combined(list(map(tally, parts.values())), [*whole.metrics])
        loss, metrics = results_of(whole)
        sources = {name: results_of(totals)[0] for name, totals in parts.items() if name}
        found = Findings(loss, [EvalEvent(step=step, loss=loss, metrics=metrics, sources=sources)])
        if not whole.is_finite:
            message = f"The held-out loss after step {step} is not finite."
            found.events.append(WarningEvent(message=message))
        return found

    def _totals(self, step: int, run: slice) -> Totals:
        trainer, mesh = self._trainer, self._trainer.mesh
        evaluate = partial(trainer.evaluate, step, run)
        totals = self._auto_microbatch.run(evaluate, trainer.together(step))
        if not trainer.apart_in(step):
            return totals
        tallies = mesh.world.gather_objects(tally(totals))
        return combined([tallies[cohort.ranks[0]] for cohort in mesh.cohorts], [*totals.metrics])
