"""A training step of each kind of rank, on made-up samples."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor

from skerry.messages.tasks import Rehearse
from skerry.plan import Plan
from skerry.rules.batches import replica_shares
from skerry.rules.ranges import ceil_div, width
from skerry_worker.corpus.tokens.words import IGNORED_LABEL
from skerry_worker.errors import InputError
from skerry_worker.runtime.bootstrap.backend import Backend
from skerry_worker.runtime.microbatch import pair_key
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.pipeline.executor import SENDS_UNDER_WAY
from skerry_worker.runtime.rehearsal.device import LoneMesh, MetaBackend, MetaGpu, gpu_kernels
from skerry_worker.runtime.training.merges import Merges
from skerry_worker.runtime.training.trainer import Signals, Trainer


@dataclass(frozen=True)
class BlankSamples:
    seq_len: int
    pairs: bool

    @property
    def document_tokens(self) -> int:
        """A long document and a token take the most memory."""
        return self.seq_len - 1

    def train(self, start: int, stop: int) -> np.ndarray:
        if self.pairs:  # all of one kind: a prompt of one token, and the longest answers
            sides = np.zeros((3, stop - start, 2, self.seq_len), np.int32)
            sides[1], sides[2, ..., -1] = np.arange(self.seq_len), IGNORED_LABEL
            return sides
        samples = np.zeros((3, stop - start, self.seq_len), np.int32)
        samples[1] = np.arange(self.seq_len) % self.document_tokens
        return samples

    eval = train

    def prefetch(self, start: int, stop: int) -> None:
        """They take no time to read."""


def lone_trainer(task: Rehearse, blueprint: Blueprint, rank: int, backend: Backend) -> Trainer:
    spec = task.plan.settle(task.spec)
    samples = partial(BlankSamples, spec.data.seq_len, spec.objective.reads_pairs)
    mesh = LoneMesh(task.plan, spec.network, rank, backend)
    trainer = Trainer(spec, blueprint, mesh, samples, lambda: None, spec.train.steps)
    if trainer.reference is not None:
        trainer.reference[pair_key(samples().train(0, 1)[:, 0])] = 0, 0
    return trainer


def take_step(trainer: Trainer, step: int) -> None:
    totals = trainer.compute_gradients(step, lambda _: Signals())
    trainer.update(step, replace(totals, loss=0, grad_norm=0, count=1, metrics={}), lr=0)


def peaks(task: Rehearse) -> dict[int, int]:
    """For a rank of each kind, the most bytes that its tensors take at once."""
    blueprint, spec = Blueprint.read(task.spec.model, task.storage), task.spec.model_copy(deep=True)
    spec.train.compile = False  # the compiler needs a GPU
    spec.mp.need_broadcast_data = False  # there is nobody to send a batch
    # As in the estimate, every replica gets the largest share.
    shares = replica_shares(spec.train.global_batch_size, task.plan)
    spec.train.global_batch_size = len(shares) * max(map(width, shares))
    ranks = [place.model_copy(update={"samples": None}) for place in task.plan.ranks]
    task = replace(task, spec=spec, plan=task.plan.model_copy(update={"ranks": ranks}))
    try:
        return {rank: _peak(task, blueprint, rank) for rank in _kinds(task.plan)}
    except (RuntimeError, ValueError) as error:
        if blueprint.family:
            raise
        cause = str(error).partition("\n")[0]
        message = f"this {blueprint.config.model_type} job does not run on the meta device: {cause}"
        raise InputError("rehearse", message) from error


def _kinds(plan: Plan) -> list[int]:
    """Of ranks with the same layers and state, the one with the most microbatches in flight."""
    kinds, ranks = {}, plan.parallel.pipeline
    for place in sorted(plan.ranks, key=lambda place: (-place.pipeline, place.data)):
        index = place.pipeline
        ends = index == 0, index == ranks - 1
        kinds[*ends, *plan.stages[index::ranks], place.state_bytes] = place.rank
    return list(kinds.values())


def _peak(task: Rehearse, blueprint: Blueprint, rank: int) -> int:
    trainer = lone_trainer(task, blueprint, rank, MetaBackend())
    _shorten(trainer, task.plan.parallel.data)
    with gpu_kernels(), MetaGpu(_resident(trainer)) as gpu:
        if not trainer.apart_in(1):
            take_step(trainer, 1)
        if trainer.merges:
            take_step(trainer, _set_apart(trainer.merges))
    return gpu.peak_bytes


def _set_apart(merges: Merges) -> int:
    """Returns a step before which as many merges as ever are in flight, or kept once applied."""
    warmup = merges.settings.warmup
    merges.part(warmup)
    earlier = merges.departures[: 2 * merges.settings.delay + 1]
    for step in earlier:
        merges.send(step)
        merges.apply(step)
    return warmup + len(earlier) + 1


def _resident(trainer: Trainer) -> Iterator[Tensor]:
    """Without the parts of the skeleton that other ranks hold, which lie on this device too."""
    yield from trainer.resident()
    yield from trainer.model.module.buffers()


def _shorten(trainer: Trainer, copies: int) -> None:
    """Once a pipeline is full, further microbatches take no more memory."""
    batches, shape, index = trainer.batches, trainer.pipeline.shape, trainer.mesh.pipeline.index
    count = ceil_div(batches.global_size, copies * batches.size)
    ahead = shape.leads(count)[index]
    least = ahead + 1 + (SENDS_UNDER_WAY + 2) * (shape.ranks > 1)  # and two on their way in
    if fewer := next((n for n in range(least, count) if shape.leads(n)[index] == ahead), None):
        batches.global_size = fewer * copies * batches.size
