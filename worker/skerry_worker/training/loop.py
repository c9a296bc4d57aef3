"""A job on one rank, from the first evaluation to the export."""

from functools import partial
from typing import Any

import torch

from skerry_worker.bootstrap.mesh import Mesh
from skerry_worker.errors import InputError
from skerry_worker.models.blueprint import Blueprint
from skerry_worker.training.export import export
from skerry_worker.training.fitting import Fitter
from skerry_worker.training.rates import learning_rate
from skerry_worker.training.report import Emit, Reporter
from skerry_worker.training.trainer import Totals, Trainer
from skerry_worker.training.utilization import ideal_step_s

MOST_SKIPS_IN_A_ROW = 5


class Loop:
    def __init__(self, job: dict[str, Any], mesh: Mesh, emit: Emit) -> None:
        self.job, self.mesh, self.spec = job, mesh, job["spec"]
        self.steps = job["dataset"]["steps"]
        if self.spec["train"]["deterministic"]:
            torch.use_deterministic_algorithms(True)
        self.blueprint = Blueprint.read(self.spec["model"], job["storage"])
        self.trainer = Trainer(job, self.blueprint, mesh)
        ideal = ideal_step_s(job, self.blueprint, mesh.device)
        self.reporter = Reporter(mesh, job["attempt"], ideal, emit)
        may_halve = self.spec["train"]["device_microbatch_size"] == "auto"
        self.fitter = Fitter(self.trainer, self.reporter, may_halve)
        self._skips = 0
        self.mesh.barrier()
        if mesh.rank == 0:
            emit({"type": "ready"})

    def run(self) -> None:
        every = self.spec["train"]["eval_every"] or self.steps
        try:
            self.evaluate(0)
            for step in range(1, self.steps + 1):
                self.step(step)
                if step % every == 0 or step == self.steps:
                    self.evaluate(step)
        finally:
            self.reporter.flush()
        export(self.trainer, self.blueprint, self.job["output"])
        self.mesh.barrier()
        self.fitter.close()
        self.mesh.barrier()  # rank 0 takes the store with it

    def step(self, step: int) -> None:
        lr = learning_rate(self.spec["optimizer"], step, self.steps)
        totals = self.fitter.run(partial(self.trainer.compute_gradients, step))
        self.trainer.update(totals, lr)
        self.reporter.step(step, totals, lr)
        self._note_skip(step, totals)

    def evaluate(self, step: int) -> None:
        if self.job["dataset"]["eval_samples"]:
            self.reporter.evaluation(step, self.fitter.run(self.trainer.evaluate))
        self.reporter.restart_clock()

    def _note_skip(self, step: int, totals: Totals) -> None:
        self._skips = 0 if totals.is_finite else self._skips + 1
        if not totals.targets:
            self.reporter.warn(f"Step {step} has no target token. Its update is skipped.")
        if self._skips:
            self.reporter.warn(f"Step {step}'s gradient is not finite. Its update is skipped.")
        if self._skips == min(MOST_SKIPS_IN_A_ROW, self.steps):
            raise InputError(
                "optimizer.lr",
                f"the gradient was not finite in steps {step - self._skips + 1} to {step}. "
                "Lower the learning rate, or check the model's weights.",
            )
