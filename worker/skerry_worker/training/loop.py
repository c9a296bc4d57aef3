"""A job on one rank: resume, train, and then export, pause, or rescue what it holds."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from skerry_worker.bootstrap.mesh import Mesh
from skerry_worker.checkpoint.keeper import Keeper
from skerry_worker.checkpoint.state import Shards
from skerry_worker.data.samples import Samples
from skerry_worker.errors import InputError, PeerError, StorageError
from skerry_worker.models.blueprint import Blueprint
from skerry_worker.training.export import export
from skerry_worker.training.fitting import Fitter
from skerry_worker.training.profiles import Profiles
from skerry_worker.training.rates import learning_rate
from skerry_worker.training.report import Emit, Reporter
from skerry_worker.training.trainer import Totals, Trainer, Wishes
from skerry_worker.training.vitals import Vitals

MOST_SKIPS_IN_A_ROW = 5
STORAGE_RETRY_S = 2.0


class Loop:
    def __init__(self, job: dict[str, Any], mesh: Mesh, vitals: Vitals, emit: Emit) -> None:
        self.job, self.mesh, self.vitals, self.spec = job, mesh, vitals, job["spec"]
        self.steps = job["dataset"]["steps"]
        if self.spec["train"]["deterministic"]:
            torch.use_deterministic_algorithms(True)
        self.blueprint = Blueprint.read(self.spec["model"], job["storage"])
        samples = partial(Samples, job["dataset"], job["storage"])
        self.trainer = trainer = Trainer(job, self.blueprint, mesh, samples, vitals.advance)
        self.reporter = Reporter(job, mesh, emit)
        shards = Shards(trainer.model.pieces, trainer.optimizer)
        self.keeper = Keeper(job, mesh, shards, self.reporter.send, vitals.aborted)
        self.profiles = Profiles(job, mesh, self.reporter.warn)
        self._skips = 0
        for message in self.blueprint.warnings:
            self.reporter.warn(message)
        self._resume()
        may_halve = self.spec["train"]["device_microbatch_size"] == "auto"
        self.fitter = Fitter(trainer, self.reporter, vitals, may_halve)

    def run(self) -> dict[str, Any]:
        try:
            paused = self._train()
            self._conclude(paused)
        except Exception as error:
            is_a_symptom = self.vitals.aborted.is_set() and not isinstance(error, PeerError)
            self._rescue()
            if is_a_symptom:
                raise PeerError("its groups were aborted") from error
            raise
        finally:
            with suppress(TimeoutError):
                self.reporter.flush(timeout=2)
        return {"step": self.vitals.step, "paused": paused}

    def step(self, step: int) -> Totals:
        self.vitals.phase = "training"
        lr = learning_rate(self.spec["optimizer"], step, self.steps)
        totals = self.fitter.run(partial(self.trainer.compute_gradients, step, self._wishes))
        self.reporter.remember(step, totals, lr)
        self.trainer.update(step, totals, lr)
        self.vitals.step = step
        self.reporter.step()
        self._note_skip(step, totals)
        return totals

    def _profile(self, step: int) -> Totals:
        self.vitals.phase = "saving"  # a profiler can take long to start, which is no hang
        with self.profiles.recording():
            self.reporter.restart_clock()
            totals = self.step(step)
            self.vitals.phase = "saving"
        self.profiles.publish(step)
        self.reporter.restart_clock()
        return totals

    def _resume(self) -> None:
        saved = self.keeper.restore()
        self.trainer.begin((saved["step"], saved["updates"]) if saved else None)
        self.vitals.step = self.trainer.steps_done or 0
        print(self._greeting(), file=sys.stderr, flush=True)
        self.mesh.world.barrier()
        self.reporter.send({"type": "ready", "from_step": self.vitals.step})
        self.reporter.recent.extend(saved["recent"] if saved else [])
        for event in self.reporter.recent:
            if event["step"] > self.job["reported"]["step"]:
                self.reporter.send(event)

    def _greeting(self) -> str:
        mesh, held = self.mesh, sum(piece.parameter.numel() for piece in self.trainer.model.pieces)
        return (
            f"Rank {mesh.rank} of {mesh.world.size} holds {held:,} parameters on {mesh.device} of "
            f"{mesh.place['node']}, block {mesh.place['block']}. Next: step {self.vitals.step + 1}."
        )

    def _train(self) -> bool:
        """Returns whether it stopped for a pause."""
        if self.vitals.step > self.job["reported"]["eval"]:
            self._evaluate_if_due(self.vitals.step)
        self.reporter.restart_clock()
        for step in range(self.vitals.step + 1, self.steps + 1):
            run = self._profile if step in self.profiles.steps else self.step
            wishes = run(step).wishes
            if wishes.pause and step < self.steps:
                return True
            if wishes.save:
                self.vitals.phase = "saving"
                self.keeper.save(self._progress())
            self._evaluate_if_due(step)
        return False

    def _conclude(self, paused: bool) -> None:
        self.vitals.phase = "saving"
        self.trainer.optimizer.finish_parameters()
        self.keeper.finish()
        if paused:
            self._until_stored(f"save step {self.vitals.step}", self._save)
        self.reporter.flush()
        if not paused:
            self.vitals.phase = "exporting"
            self._until_stored("write its model", self._export)
        self.mesh.world.barrier()
        self.fitter.close()
        self.mesh.world.barrier()  # rank 0 takes the store with it

    def _save(self) -> str | None:
        self.keeper.save(self._progress())
        return self.keeper.finish()

    def _export(self) -> str | None:
        try:
            export(self.trainer, self.blueprint, self.job["output"])
        except StorageError as error:
            return str(error)
        return None

    def _until_stored(self, what: str, write: Callable[[], str | None]) -> None:
        """All ranks write again until none returns a fault. Giving up would lose their state."""
        waited = False
        while True:
            began = time.monotonic()
            if not (fault := next(filter(None, self.mesh.world.gather_objects(write())), None)):
                break
            if not waited:
                waited = True
                self.reporter.send({"type": "waiting", "reason": _waits(what, fault)})
            if self.vitals.aborted.wait(max(STORAGE_RETRY_S, time.monotonic() - began)):
                raise PeerError("another rank failed while this one waited for the storage")
        if waited:
            self.reporter.send({"type": "waiting", "reason": None})

    def _rescue(self) -> None:
        self.vitals.abort()  # so that ranks which wait for this one learn of it
        if self.trainer.steps_done:
            try:
                self.mesh.backend.synchronize()
                self.vitals.phase = "rescuing"  # only now: a rank that hangs above gets no patience
                self.keeper.rescue(self._progress())
            except Exception as error:  # the first error is still the one to report
                print(f"This rank's state could not be rescued: {error!r}", flush=True)

    def _evaluate_if_due(self, step: int) -> None:
        every = self.spec["train"]["eval_every"] or self.steps
        if self.job["dataset"]["eval_samples"] and (step % every == 0 or step >= self.steps):
            self.vitals.phase = "evaluating"
            self.reporter.evaluation(step, self.fitter.run(self.trainer.evaluate))
            self.reporter.restart_clock()

    def _wishes(self, step: int) -> Wishes:
        return Wishes(self.mesh.rank == 0 and self.keeper.is_due(step), self.vitals.pause_asked)

    def _progress(self) -> dict[str, Any]:
        step = self.trainer.steps_done
        recent = [event for event in self.reporter.recent if event["step"] <= step]
        return {"step": step, "updates": self.trainer.optimizer.updates, "recent": recent}

    def _note_skip(self, step: int, totals: Totals) -> None:
        self._skips = 0 if totals.is_finite else self._skips + 1
        if not totals.targets:
            self.reporter.warn(f"Step {step} has no target token. Its update is skipped.")
        if self._skips:
            self.reporter.warn(f"Step {step}'s gradient is not finite. Its update is skipped.")
        if self._skips == min(MOST_SKIPS_IN_A_ROW, self.steps):
            self.trainer.steps_done = None  # a resume should not begin from here
            raise InputError(
                "optimizer.lr",
                f"the gradient was not finite in steps {step - self._skips + 1} to {step}. "
                "Lower the learning rate, or check the model's weights.",
            )


def _waits(what: str, fault: str) -> str:
    return (
        f"It waits to {what}, since the storage takes no more ({fault}). It keeps its state and "
        "its devices, and goes on by itself once there is room."
    )
