"""One rank's training step and evaluation."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from skerry_worker.bootstrap.mesh import Mesh
from skerry_worker.microbatch import Microbatch
from skerry_worker.models.blueprint import Blueprint
from skerry_worker.mp.sync import Settings, TensorSync
from skerry_worker.pipeline.executor import Pipeline
from skerry_worker.training.assembly import build_model, build_optimizer
from skerry_worker.training.batches import Batches


@dataclass(frozen=True)
class Totals:
    """Of a global batch. Every rank gets the same bits, and so takes the same decisions."""

    loss: float
    grad_norm: float
    targets: int

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Trainer:
    def __init__(self, job: dict[str, Any], blueprint: Blueprint, mesh: Mesh) -> None:
        self.mesh = mesh
        self.clip = job["spec"]["optimizer"]["clip_grad_norm"]
        sync = TensorSync(mesh.tensor, Settings(**job["spec"]["mp"]))
        self.batches = Batches(job, mesh, sync)
        self.model = build_model(job, blueprint, mesh)
        self.optimizer = build_optimizer(job, self.model, mesh, sync)
        self.pipeline = Pipeline(
            self.model.stages,
            mesh.pipeline,
            self.model.hidden_size,
            self.optimizer.settings.dtype,
            self.optimizer.last_backward,
        )
        self.model.module.train()

    def compute_gradients(self, step: int) -> Totals:
        """Changes no lasting state, so it can be cut short and done again."""
        microbatches = self.batches.train(step)
        losses = self.pipeline.run(microbatches, training=True)  # buckets leave as they finish
        squared_norm = self.optimizer.finish_gradients()
        return self._totals(self._count(microbatches, losses), squared_norm)

    def update(self, totals: Totals, lr: float) -> None:
        if not (totals.is_finite and totals.targets):
            self.optimizer.discard_gradients()
            return
        clipping = min(1, self.clip / (totals.grad_norm + 1e-6)) if self.clip else 1
        self.optimizer.update(lr, grad_scale=clipping / totals.targets)

    def evaluate(self) -> Totals:
        self.optimizer.finish_parameters()
        self.model.module.eval()
        counts = torch.zeros(2, dtype=torch.float64)
        try:
            for run in self.batches.held_out():
                microbatches = self.batches.evaluation(run)
                counts += self._count(microbatches, self.pipeline.run(microbatches, training=False))
        finally:
            self.model.module.train()
        return self._totals(counts, torch.zeros(()))

    def _count(self, microbatches: list[Microbatch], losses: list[Tensor]) -> Tensor:
        """This rank's term of the summed loss and of the number of targets."""
        if not losses or self.mesh.tensor.index > 0:
            return torch.zeros(2, dtype=torch.float64)
        targets = sum(microbatch.targets for microbatch in microbatches)
        return torch.tensor([torch.stack(losses).sum().item(), targets], dtype=torch.float64)

    def _totals(self, counts: Tensor, squared_norm: Tensor) -> Totals:
        sums = torch.cat([counts, squared_norm.cpu().double()[None]])
        with self.mesh.backend.meter.waiting():
            self.mesh.world.all_reduce(sums)
        loss, targets, squares = sums.tolist()
        return Totals(loss / max(1, targets), math.sqrt(squares) / max(1, targets), int(targets))
