"""A rank's microbatches of each global batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
import torch

from skerry.rules.batches import largest_share, microbatch_samples, replica_share
from skerry.rules.ranges import ceil_div, shifted, width
from skerry.spec import JobSpec
from skerry_worker.corpus.tokens.words import IGNORED_LABEL
from skerry_worker.runtime.bootstrap.mesh import Mesh
from skerry_worker.runtime.microbatch import Microbatch
from skerry_worker.runtime.models.weights import derive_seed
from skerry_worker.runtime.mp.sync import TensorSync


class Source(Protocol):
    """As `Samples` has them."""

    def train(self, start: int, stop: int) -> np.ndarray: ...

    def eval(self, start: int, stop: int) -> np.ndarray: ...

    def prefetch(self, start: int, stop: int) -> None: ...


@dataclass
class Batches:
    spec: JobSpec
    mesh: Mesh
    sync: TensorSync
    open_samples: Callable[[], Source]

    def __post_init__(self) -> None:
        self.global_size = self.spec.train.global_batch_size
        plan = self.mesh.plan
        self.size = microbatch_samples(plan.device_microbatch_size, self.global_size, plan.parallel)
        """Samples in a microbatch."""
        # Now, since with remote storage opening them is a download, which no step should wait for.
        self._samples = self.open_samples() if self._reads() else None

    def train(self, step: int) -> list[Microbatch]:
        run = slice((step - 1) * self.global_size, step * self.global_size)
        microbatches = self._take(run, "train")
        if self._samples and width(self._mine(run)):
            following = self._mine(shifted(run, self.global_size))
            self._samples.prefetch(following.start, following.stop)
        return microbatches

    def held_out(self, count: int) -> Iterator[list[Microbatch]]:
        """So many held-out samples, a global batch at a time."""
        for start in range(0, count, self.global_size):
            yield self._take(slice(start, min(start + self.global_size, count)), "eval")

    def _reads(self) -> bool:
        """A rank that receives its batches never touches the data."""
        return self.sync.group.index == 0 or not self.sync.settings.need_broadcast_data

    def _mine(self, run: slice) -> slice:
        mine = replica_share(width(run), self.mesh.plan.parallel, self.mesh.place.data)
        return shifted(mine, run.start)

    def _take(self, run: slice, split: Literal["train", "eval"]) -> list[Microbatch]:
        plan, mine = self.mesh.plan, self._mine(run)
        samples = self._read(mine, split).split(self.size, dim=1) if width(mine) else ()
        if plan.shard_params or plan.parallel.expert > 1:  # replicas meet in every pass
            count = ceil_div(largest_share(width(run), plan.parallel), self.size)
            samples += (_blank(self.spec.data.seq_len),) * (count - len(samples))
        part, parts = self.mesh.sequence.index, self.mesh.sequence.size
        return [
            Microbatch.of(
                some,
                self.mesh.device,
                derive_seed(self.spec.train.seed, mine.start + number * self.size, part),
                part,
                parts,
            )
            for number, some in enumerate(samples)
        ]

    def _read(self, run: slice, split: Literal["train", "eval"]) -> torch.Tensor:
        def read() -> torch.Tensor:
            assert self._samples
            method = self._samples.train if split == "train" else self._samples.eval
            return torch.from_numpy(method(run.start, run.stop)).contiguous()

        return self.sync.batch(read, (3, width(run), self.spec.data.seq_len), self.mesh.device)


def _blank(seq_len: int) -> torch.Tensor:
    """A sample that is all padding."""
    sample = torch.zeros(3, 1, seq_len, dtype=torch.int32)
    sample[1], sample[2] = torch.arange(seq_len), IGNORED_LABEL
    return sample
