"""The pass in which the model as the job began scores its pairs, so that no second one is needed.

The scores are kept beside the checkpoints, by the pairs' tokens. They follow from the job's first
weights, so any that are missing can be made again, at any step and in any layout.
"""

import hashlib
import time
import zipfile
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from skerry import storage
from skerry.messages.reports import Waiting
from skerry.messages.tasks import Train
from skerry.rules.ranges import ceil_div
from skerry_worker.corpus.samples.reader import covering
from skerry_worker.runtime.checkpoint.folder import Position
from skerry_worker.runtime.checkpoint.memory import COST_RATIO
from skerry_worker.runtime.microbatch import Microbatch
from skerry_worker.runtime.objectives.defined import Scores, Scoring
from skerry_worker.runtime.training.auto_microbatch import AutoMicrobatch
from skerry_worker.runtime.training.heartbeat import Heartbeats
from skerry_worker.runtime.training.report import Reporter
from skerry_worker.runtime.training.trainer import Trainer

FILE = "reference-1.npz"
"""With the format's version."""
SAVE_S = 5.0
"""The least time between saves, and between reports of progress."""
REPORTS = 20


class _Stored(NamedTuple):
    keys: np.ndarray
    logps: np.ndarray
    dataset: np.ndarray
    """A digest of the data and its order, or empty during a pass. The file has all of its
    held-out pairs, and those from `first_step` on."""
    first_step: np.ndarray


@dataclass
class ReferencePass:
    """Every rank makes the same calls, and gets all scores. Rank 0 reads and writes the file."""

    task: Train
    trainer: Trainer
    auto_microbatch: AutoMicrobatch
    reporter: Reporter
    heartbeats: Heartbeats
    scores: Scores
    """The trainer's, to fill."""

    def __post_init__(self) -> None:
        self._world, self._uri = self.trainer.mesh.world, storage.join(self.task.checkpoints, FILE)
        read = f"{self.task.dataset.model_dump_json()} after {self.task.course.data_since}"
        self._digest = hashlib.sha256(read.encode()).hexdigest()
        self._due, self._told = time.monotonic() + SAVE_S, 0

    def complete(self, saved: Position | None) -> bool:
        """Get the scores for what follows `saved`. Returns whether the first weights were needed,
        which have then replaced any that were restored."""
        cohorts = saved.apart.cohorts if saved and saved.apart else []
        first = min([saved.step if saved else 0, *(cohort.step for cohort in cohorts)]) + 1
        if stored := self._world.from_first(self._read):
            pairs = map(tuple, stored.logps.tolist())
            self.scores.update(zip(stored.keys.tolist(), pairs, strict=True))
            if stored.dataset == self._digest and stored.first_step <= first:
                return False
        self.trainer.parameters.begin(self.trainer.blueprint, restored=False)
        self._score_from(first)
        return True

    def _score_from(self, first: int) -> None:
        """In the microbatches of the steps and evaluations, so that their first margins are 0."""
        batches, dataset = self.trainer.batches, self.task.dataset
        size, since = batches.global_size, max(first, self.task.course.data_since + 1)
        steps = range(first, min(dataset.steps + 1, since + ceil_div(covering(dataset), size)))
        sources = sorted({0, dataset.eval_samples, *(r.start for r in dataset.eval_runs.values())})
        held_out = [
            slice(at, min(at + size, stop))
            for start, stop in pairwise(sources)
            for at in range(start, stop, size)
        ]
        reads = chain(
            (partial(batches.train, step) for step in steps),
            (partial(batches.take, run, "eval") for run in held_out),
        )
        with self.trainer.evaluating():
            for done, read in enumerate(reads, 1):
                self.heartbeats.phase = "evaluating"
                self.heartbeats.advance()
                self.scores |= self.auto_microbatch.run(partial(self._score, read), self._world)
                if self._world.index == 0 and time.monotonic() >= self._due:
                    self._write("", first)
                    self._tell(done, len(steps) + len(held_out))
        if self._world.index == 0:
            self._write(self._digest, first)
        if self._told:
            self.reporter.send(Waiting(reason=None))
        self.heartbeats.phase = "starting"

    def _score(self, read: partial[list[Microbatch]]) -> Scores:
        """Those of a global batch's pairs that are new."""
        microbatches, mesh = read(), self.trainer.mesh
        keys = [batch.pairs.keys if batch.pairs else [] for batch in microbatches]
        is_new = any(key not in self.scores for some in keys for key in some)
        if not self._world.decide(is_new, any):  # as in a second epoch
            return {}
        pipeline = replace(self.trainer.pipeline, objective=Scoring(mesh.sequence))
        losses, mine = pipeline.run(microbatches, training=False), Scores()
        if losses and mesh.tensor.index == mesh.sequence.index == 0:
            for some, loss in zip(keys, losses, strict=True):
                logps = loss.figures.tolist()
                mine |= {key: (logps[2 * at], logps[2 * at + 1]) for at, key in enumerate(some)}
        mesh.check()
        found = (item for theirs in self._world.gather_objects(mine) for item in theirs.items())
        return {key: logps for key, logps in found if key not in self.scores}

    def _tell(self, done: int, count: int) -> None:
        if (reached := 1 + done * REPORTS // count) > self._told:
            self._told = reached
            reason = f"The model as it began scores the pairs first: {done / count:.0%} done."
            self.reporter.send(Waiting(reason=reason))

    def _read(self) -> _Stored | None:
        try:
            with storage.borrow(self._uri) as path, np.load(path) as file:
                return _Stored(*(file[name] for name in _Stored._fields))
        except FileNotFoundError:
            return None
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError):  # zip has a checksum
            self.reporter.warn(f"{self._uri} is damaged, so the pairs are scored again.")
            return None

    def _write(self, digest: str, first: int) -> None:
        self.heartbeats.phase, began = "saving", time.monotonic()
        keys, logps = np.fromiter(self.scores, np.uint64), np.array([*self.scores.values()])
        stored = _Stored(keys, logps, np.array(digest), np.array(first))
        try:
            with storage.publish(self._uri) as path, path.open("wb") as file:
                np.savez(file, **stored._asdict())
        except storage.StorageError as error:
            self.reporter.warn(
                f"The reference's scores were not saved to {self._uri}: {error}. The job goes on, "
                "and would compute them again after a restart."
            )
        self._due = time.monotonic() + max(SAVE_S, COST_RATIO * (time.monotonic() - began))
