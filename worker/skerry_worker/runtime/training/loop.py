"""A job on one rank: resume, train, and then export, pause, or rescue what it holds."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import SimpleQueue

import torch

from skerry.events import WarningEvent
from skerry.messages.child import Command
from skerry.messages.course import model_suffix
from skerry.messages.reports import Emit, Ready, Rendezvous, Waiting
from skerry.messages.tasks import Train, Trained
from skerry.rules.cohorts import cohorts
from skerry.storage import StorageError
from skerry_worker.corpus.files.model_folder import check_unchanged
from skerry_worker.errors import InputError, PeerError
from skerry_worker.runtime.bootstrap.environment import configure
from skerry_worker.runtime.bootstrap.mesh import ConnectError, Mesh, host_store, join_store
from skerry_worker.runtime.checkpoint.best import BestStep
from skerry_worker.runtime.checkpoint.checkpointer import Checkpointer
from skerry_worker.runtime.checkpoint.folder import Position, Tallies
from skerry_worker.runtime.checkpoint.state import Shards
from skerry_worker.runtime.distopt.optimizer import learning_rate
from skerry_worker.runtime.export.folder import export
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.training.auto_microbatch import AutoMicrobatch
from skerry_worker.runtime.training.bulletins import tally
from skerry_worker.runtime.training.course_samples import CourseSamples
from skerry_worker.runtime.training.evaluation import Evaluation, Findings
from skerry_worker.runtime.training.heartbeat import Heartbeats
from skerry_worker.runtime.training.profiles import Profiles
from skerry_worker.runtime.training.reference_pass import ReferencePass
from skerry_worker.runtime.training.report import Reporter
from skerry_worker.runtime.training.trainer import Signals, Totals, Trainer

MOST_SKIPS_IN_A_ROW = 5
STORAGE_RETRY_S = 2.0


def start(task: Train, emit: Emit, commands: SimpleQueue[Command] | None = None) -> "Loop":
    """Meet the other ranks, connect, and load the model or the last checkpoint."""
    task = replace(task, spec=task.plan.settle(task.spec))
    heartbeats = Heartbeats(emit, commands)
    for message in configure(task.spec, task.plan, task.rank, os.environ):
        emit(WarningEvent(message=message))
    if task.rendezvous:
        store = join_store(task.rendezvous)
    else:
        store = host_store(task.plan.ranks[task.rank].node, lambda at: emit(Rendezvous(address=at)))
    mesh = Mesh(task.plan, task.spec.network, task.rank, store, cohorts(task.spec, task.plan))
    heartbeats.mesh = mesh
    try:
        warnings = mesh.connect()
    except ConnectError as error:
        if task.attempt > 1:  # it has worked before, so it may again
            raise
        raise InputError("network", str(error)) from None
    for message in warnings:
        emit(WarningEvent(message=message))
    if heartbeats.aborted.is_set():
        raise PeerError("another rank failed while this one started")
    return Loop(task, mesh, heartbeats, emit)


class Loop:
    def __init__(self, task: Train, mesh: Mesh, heartbeats: Heartbeats, emit: Emit) -> None:
        self.task, self.mesh, self.heartbeats, self.spec = task, mesh, heartbeats, task.spec
        self.steps = task.dataset.steps
        if self.spec.train.deterministic:
            torch.use_deterministic_algorithms(True)
        check_unchanged(self.spec, task.storage, task.dataset.model_digest)
        self.blueprint = Blueprint.read(self.spec.model, task.storage)
        samples = partial(CourseSamples, task)
        self.trainer = trainer = Trainer(
            task.spec, self.blueprint, mesh, samples, heartbeats.advance, self.steps
        )
        merges = trainer.merges
        # A step later than merges, so that it is those that a slow link holds up.
        self.reporter = Reporter(task, mesh, emit, lag=merges.settings.delay + 1 if merges else 0)
        shards = Shards(trainer.parameters.trained, trainer.optimizer, merges, self.spec, mesh)
        self.checkpointer = Checkpointer(task, mesh, shards, self.reporter.send, heartbeats.aborted)
        self.profiles = Profiles(task, mesh, self.reporter.warn)
        self._skips = 0
        for message in self.blueprint.warnings:
            self.reporter.warn(message)
        may_halve = self.spec.train.device_microbatch_size == "auto"
        self.auto_microbatch = AutoMicrobatch(trainer, self.reporter, heartbeats, may_halve)
        self.evaluation = Evaluation(task, trainer, self.auto_microbatch)
        saved = self.checkpointer.restore()
        if trainer.reference is not None:
            parts = self.auto_microbatch, self.reporter, heartbeats, trainer.reference
            if ReferencePass(task, trainer, *parts).complete(saved) and saved:
                saved = self.checkpointer.restore()
        trainer.begin(shards.reached(saved) if saved else None)
        self._resume(saved)
        self.best = BestStep(task, self.checkpointer, self._from_step, self.reporter.warn)

    def run(self) -> Trained:
        try:
            paused = self._train()
            self._conclude(paused)
        except Exception as error:
            is_a_symptom = self.heartbeats.aborted.is_set() and not isinstance(error, PeerError)
            self._rescue()
            if is_a_symptom:
                raise PeerError("its groups were aborted") from error
            raise
        finally:
            with suppress(TimeoutError):
                self.reporter.flush(timeout=2)
        return Trained(self.heartbeats.step, paused)

    def step(self, step: int) -> Totals:
        self.heartbeats.phase = "training"
        lr = learning_rate(self.spec.optimizer, step, self.steps)
        is_apart = bool(self.trainer.apart_in(step))
        signals = self.reporter.bulletins.signals if is_apart else lambda _: self._wishes()
        totals = self._compute_gradients(step, signals)
        self.reporter.remember(step, totals, lr, is_apart)
        self.trainer.update(step, totals, lr)
        self.heartbeats.step = step
        if is_apart:
            self.reporter.step_apart(step, totals, lr, self._wishes())
        else:
            self.reporter.step(step, totals, lr)
        self._note_skip(step, totals)
        return totals

    def _compute_gradients(self, step: int, signals: Callable[[int], Signals]) -> Totals:
        work = partial(self.trainer.compute_gradients, step, signals)
        return self.auto_microbatch.run(work, self.trainer.together(step))

    def _profile(self, step: int) -> Totals:
        self.heartbeats.phase = "saving"  # a profiler can take long to start, which is no hang
        with self.profiles.recording():
            self.reporter.restart_clock()
            totals = self.step(step)
            self.heartbeats.phase = "saving"
        self.profiles.publish(step)
        self.reporter.restart_clock()
        return totals

    def _resume(self, saved: Position | None) -> None:
        if saved:
            self.reporter.recall(saved, self._catch_up(saved.step))
        self.heartbeats.step = self._from_step = self.trainer.steps_done or 0
        print(self._greeting(), file=sys.stderr, flush=True)
        self.mesh.world.barrier()
        self.reporter.send(Ready(from_step=self.heartbeats.step))
        self.reporter.send_again(self.task.reported, self._from_step)

    def _catch_up(self, furthest: int) -> Tallies:
        """A dead link may have stopped this cohort some steps before another."""
        tallies = []
        for step in range((self.trainer.steps_done or 0) + 1, furthest + 1):
            totals = self._compute_gradients(step, lambda _: Signals())
            self.trainer.update(step, totals, learning_rate(self.spec.optimizer, step, self.steps))
            tallies.append((step, tally(totals)))
        return tallies

    def _greeting(self) -> str:
        mesh, trained = self.mesh, self.trainer.parameters.trained
        held = sum(piece.parameter.numel() for piece in trained)
        return (
            f"Rank {mesh.rank} of {mesh.world.size} holds {held:,} parameters on {mesh.device} of "
            f"{mesh.place.node}, block {mesh.place.block}. "
            f"Next: step {self.heartbeats.step + 1}."
        )

    def _train(self) -> bool:
        """Returns whether it stopped for a pause."""
        self._evaluate_if_due(self.heartbeats.step)
        self.reporter.restart_clock()
        for step in range(self.heartbeats.step + 1, self.steps + 1):
            run = self._profile if step in self.profiles.steps else self.step
            signals = run(step).signals
            self.checkpointer.memory.after_step(step, self._position)
            if signals.pause and step < self.steps:
                return True
            if signals.save or self.checkpointer.is_scheduled(step):
                self.heartbeats.phase = "saving"
                self.checkpointer.save(self._position())
            self._evaluate_if_due(step)
        return False

    def _conclude(self, paused: bool) -> None:
        step, self.heartbeats.phase = self.heartbeats.step, "saving"
        self.trainer.parameters.settle()
        self.reporter.bulletins.finish()
        if merges := self.trainer.merges:
            merges.wait(step + merges.settings.delay)  # so that none leaves while another receives
        if paused:
            self.checkpointer.finish()
            self._until_stored(f"save step {step}", self._save)
            self.reporter.flush()
        else:
            if self.spec.checkpoint.keep_best:  # a merged model cannot be saved
                self._evaluate_and_keep(step)
            with self.trainer.merged(step):
                if self._owes_evaluation(step) and not self.spec.checkpoint.keep_best:
                    self.reporter.evaluation(step, self._evaluate(step).events)
                self.heartbeats.phase = "saving"
                self.checkpointer.finish()
                self.reporter.flush()
                self.heartbeats.phase = "exporting"
                self._until_stored("write its model", self._export)
        self.mesh.world.barrier()
        self.auto_microbatch.close()
        self.mesh.world.barrier()  # rank 0 takes the store with it

    def _save(self) -> str | None:
        self.checkpointer.save(self._position())
        return self.checkpointer.finish()

    def _export(self) -> str | None:
        check_unchanged(self.spec, self.task.storage, self.task.dataset.model_digest)
        try:
            output = self.task.output + model_suffix(len(self.task.course.finishes))
            export(self.trainer, self.blueprint, output)
        except StorageError as error:
            return str(error)
        return None

    def _until_stored(self, what: str, write: Callable[[], str | None]) -> None:
        """All ranks write again until none returns a fault. Giving up would lose their state."""
        waited = False
        while True:
            began = time.monotonic()
            if not (fault := self.mesh.world.first_fault(write())):
                break
            if not waited:
                waited = True
                self.reporter.send(Waiting(reason=_waits(what, fault)))
            if self.heartbeats.aborted.wait(max(STORAGE_RETRY_S, time.monotonic() - began)):
                raise PeerError("another rank failed while this one waited for the storage")
        if waited:
            self.reporter.send(Waiting(reason=None))

    def _rescue(self) -> None:
        self.heartbeats.abort()  # so that ranks which wait for this one learn of it
        if self.trainer.steps_done:
            try:
                self.mesh.backend.synchronize()
                self.heartbeats.phase = "rescuing"  # only now: a hang above gets no patience
                self.checkpointer.rescue(self._position())
            except Exception as error:  # the first error is still the one to report
                print(f"This rank's state could not be rescued: {error!r}", flush=True)

    def _evaluate_if_due(self, step: int) -> None:
        """The last one shares its merged model with the export."""
        every = self.spec.train.eval_every or self.steps
        if (step % every == 0 or self.best.begins_at(step)) and step < self.steps:
            self._evaluate_and_keep(step)

    def _evaluate_and_keep(self, step: int) -> None:
        """It is reported last, so that it is owed again if a fault cuts the keeping short."""
        if (is_owed := self._owes_evaluation(step)) or self.best.begins_at(step):
            self.heartbeats.phase = "saving"  # a whole model may cross the link, which is no hang
            self.reporter.bulletins.finish()
            with self.trainer.merged(step):
                found = self._evaluate(step)
            self.heartbeats.phase = "saving"
            self.best.consider(step, found.loss, self._position)
            if is_owed:
                self.reporter.evaluation(step, found.events)
            self.reporter.restart_clock()

    def _owes_evaluation(self, step: int) -> bool:
        is_reported = step == self._from_step and step <= self.task.reported.eval
        return self.evaluation.is_wanted and not is_reported

    def _evaluate(self, step: int) -> Findings:
        self.heartbeats.phase = "evaluating"
        return self.evaluation.run(step)

    def _wishes(self) -> Signals:
        return Signals(self.checkpointer.is_due(), self.heartbeats.pause_asked)

    def _position(self) -> Position:
        recent, tallies = list(self.reporter.recent), list(self.reporter.tallies)
        position = self.checkpointer.shards.position(self.trainer.steps_done or 0, recent, tallies)
        position.evaluations, position.samples = self.reporter.evaluations, self.reporter.samples
        return position

    def _note_skip(self, step: int, totals: Totals) -> None:
        self._skips = 0 if totals.is_finite else self._skips + 1
        merges = self.trainer.apart_in(step)
        warn = partial(self.reporter.warn, concerned=self.trainer.together(step))
        if not totals.count and not (merges and not merges.share):
            warn(f"Step {step} has no target token. Its update is skipped.")
        if self._skips:
            warn(f"Step {step}'s gradient is not finite. Its update is skipped.")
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
