"""`checkpoint.keep_best`: the step with the lowest held-out loss is saved, and not pruned."""

from collections.abc import Callable
from functools import partial

from skerry import storage
from skerry.messages.tasks import Train
from skerry.rules.checkpoints import BEST, Best, committed_in, read_best
from skerry_worker.runtime.checkpoint.checkpointer import Checkpointer
from skerry_worker.runtime.checkpoint.folder import Position


class BestStep:
    """Every rank makes the same calls. Rank 0 keeps the record, which pruning reads."""

    def __init__(
        self,
        task: Train,
        checkpointer: Checkpointer,
        from_step: int,
        warn: Callable[[str], None],
    ) -> None:
        self._task, self._checkpointer, self._warn = task, checkpointer, warn
        self._world, self._record = checkpointer.mesh.world, storage.join(task.checkpoints, BEST)
        self._loss = self._world.from_first(partial(self._recall, from_step))
        self._from_step = from_step

    def begins_at(self, step: int) -> bool:
        """Whether the search starts with this step, which so needs an evaluation."""
        is_wanted = self._task.spec.checkpoint.keep_best
        return is_wanted and self._loss is None and step == self._from_step

    def consider(self, step: int, loss: float | None, position: Callable[[], Position]) -> None:
        """After that step's evaluation, and before its event.

        It waits for the save, since a fault after the next update could not bring the step back.
        """
        if not self._task.spec.checkpoint.keep_best or loss is None:
            return
        if self._loss is not None and loss >= self._loss:
            return
        self._checkpointer.finish()
        if not self._world.from_first(partial(self._is_saved, step)):
            self._checkpointer.save(position())
            self._checkpointer.finish()
        if self._world.from_first(partial(self._keep, step, loss)):
            self._loss = loss

    def _recall(self, from_step: int) -> float | None:
        task = self._task
        if not (best := read_best(task.checkpoints)):
            return None
        is_there = (best.attempt, best.step) in (s[:2] for s in committed_in(task.checkpoints))
        # A fall that a longer job does again has left a sound model. Any other was passed over.
        is_sound = best.step <= from_step or not task.course.keeps(best.attempt, best.step)
        compares = best.attempt >= task.course.held_out_since
        if task.spec.checkpoint.keep_best and is_there and is_sound and compares:
            return best.loss
        storage.remove(self._record)
        return None

    def _is_saved(self, step: int) -> bool:
        last = committed_in(self._task.checkpoints)[:1]
        return any(saved[:2] == (self._task.attempt, step) for saved in last)

    def _keep(self, step: int, loss: float) -> bool:
        """If that fails the earlier best stays, and training goes on."""
        try:
            if not self._is_saved(step):
                return False  # the checkpointer has said why
            best = Best(attempt=self._task.attempt, step=step, loss=loss)
            with storage.publish(self._record) as path:
                path.write_text(best.model_dump_json())
        except OSError as error:
            self._warn(f"Step {step} cannot be kept as the best: {error}.")
            return False
        self._checkpointer.prune()
        return True
