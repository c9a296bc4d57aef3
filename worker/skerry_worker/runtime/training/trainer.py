"""One rank's training step and evaluation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from skerry.spec import JobSpec
from skerry_worker.runtime.bootstrap.mesh import Mesh
from skerry_worker.runtime.microbatch import Microbatch
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.mp.sync import TensorSync
from skerry_worker.runtime.pipeline.executor import Pipeline
from skerry_worker.runtime.training.agreement import check_replicas_agree
from skerry_worker.runtime.training.assembly import build_model, build_optimizer
from skerry_worker.runtime.training.batches import Batches, Source


class Signals(NamedTuple):
    """What to do after this step. One rank's wish is granted by all."""

    save: bool = False
    pause: bool = False


@dataclass(frozen=True)
class Totals:
    """Of a global batch. Every rank gets the same bits, and so takes the same decisions."""

    loss: float
    grad_norm: float
    targets: int
    signals: Signals
    metrics: dict[str, float]

    @property
    def counts(self) -> bool:
        """Whether there is a loss to report and to learn from. Otherwise the step is skipped."""
        return self.is_finite and self.targets > 0

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, (self.loss, self.grad_norm, *self.metrics.values())))


class Trainer:
    def __init__(
        self,
        spec: JobSpec,
        blueprint: Blueprint,
        mesh: Mesh,
        open_samples: Callable[[], Source],
        advanced: Callable[[], None],
    ) -> None:
        self.blueprint, self.mesh, self.meter = blueprint, mesh, mesh.backend.meter
        self.steps_done: int | None = None
        """The step after which the optimizer's state stands. None while it stands after none."""
        self.clip = spec.optimizer.clip_grad_norm
        sync = TensorSync(mesh.tensor, spec.mp)
        syncs = sync.settings.sync_param or sync.settings.sync_moment
        self._update_communicates = syncs and mesh.tensor.size > 1
        self.batches = Batches(spec, mesh, sync, open_samples)
        self.model = build_model(spec, blueprint, mesh)
        self.optimizer = build_optimizer(spec, self.model, mesh, sync)
        self.pipeline = Pipeline(
            self.model.stages,
            mesh.pipeline,
            mesh.edges,
            mesh.tensor,
            self.model.hidden_size,
            self.optimizer.settings.dtype,
            self.optimizer.last_backward,
            advanced,
        )
        self.model.module.train()

    def begin(self, restored: tuple[int, int] | None) -> None:
        """From the first weights, or from shards that were restored with (steps, updates)."""
        if restored:
            self.steps_done, self.optimizer.updates = restored
            self.optimizer.restore_parameters()
        else:
            self.model.initial_values(self.optimizer.load)
            self.steps_done = 0
        self.model.forget_initial_values()
        values = [bucket.values for bucket in self.optimizer.buckets]
        check_replicas_agree(self.mesh, values, self.blueprint.config, self.blueprint.field)

    def compute_gradients(self, step: int, signals: Callable[[int], Signals]) -> Totals:
        """Changes no lasting state, so it can be cut short and done again."""
        with self.meter.during("data"):
            microbatches = self.batches.train(step)
        figures = self.pipeline.run(microbatches, training=True)  # buckets leave as they finish
        squared_norm = self.optimizer.finish_gradients()
        return self._totals(self._count(microbatches, figures), squared_norm, signals(step))

    def update(self, step: int, totals: Totals, lr: float) -> None:
        self.steps_done = None
        with self.meter.during("update"):
            if totals.counts:
                clipping = min(1, self.clip / (totals.grad_norm + 1e-6)) if self.clip else 1
                self.optimizer.update(lr, grad_scale=clipping / totals.targets)
            if self._update_communicates:  # an aborted collective on a GPU leaves wrong values
                self.mesh.check()
            self.steps_done = step
            self.optimizer.end_step()

    def evaluate(self, samples: int) -> Totals:
        self.optimizer.finish_parameters()
        self.model.module.eval()
        counts = self._count([], [])
        try:
            for microbatches in self.batches.held_out(samples):
                counts += self._count(microbatches, self.pipeline.run(microbatches, training=False))
        finally:
            self.model.module.train()
        return self._totals(counts, torch.zeros(()), Signals())

    def _count(self, microbatches: list[Microbatch], figures: list[Tensor]) -> Tensor:
        """This rank's term of the number of targets, of the summed loss and of each metric."""
        if not figures or self.mesh.tensor.index > 0:
            return torch.zeros(2 + len(self.model.metrics), dtype=torch.float64)
        targets = sum(microbatch.targets for microbatch in microbatches)
        return torch.cat([torch.tensor([targets]).double(), torch.stack(figures).sum(0).cpu()])

    def _totals(self, counts: Tensor, squared_norm: Tensor, signals: Signals) -> Totals:
        sums = torch.cat([counts, squared_norm.cpu().double()[None], torch.tensor(signals)])
        self.mesh.check()
        with self.meter.during("waiting"):
            self.mesh.world.all_reduce(sums)
        targets, loss, *metrics, squares, save, pause = sums.tolist()
        count, granted = max(1, targets), Signals(save > 0, pause > 0)
        means = {
            name: total / count for name, total in zip(self.model.metrics, metrics, strict=True)
        }
        return Totals(loss / count, math.sqrt(squares) / count, int(targets), granted, means)
