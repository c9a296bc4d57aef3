"""A rank's microbatches of each global batch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from skerry_worker.bootstrap.mesh import Mesh
from skerry_worker.data.samples import Samples
from skerry_worker.microbatch import Microbatch
from skerry_worker.models.weights import derive_seed
from skerry_worker.mp.sync import TensorSync
from skerry_worker.ranges import share, shifted, width


@dataclass
class Batches:
    job: dict[str, Any]
    mesh: Mesh
    sync: TensorSync

    def __post_init__(self) -> None:
        self.global_size = self.job["spec"]["train"]["global_batch_size"]
        size = round(self.job["plan"]["device_microbatch_size"] * self.mesh.sequence.size)
        most = -(-self.global_size // self.job["plan"]["parallel"]["data"])
        self.size: int = min(size, most)
        """Samples in a microbatch."""

    @cached_property
    def samples(self) -> Samples:
        """Opened on first use: a rank that receives its batches never touches the data."""
        return Samples(self.job["dataset"], self.job["storage"])

    def train(self, step: int) -> list[Microbatch]:
        run = slice((step - 1) * self.global_size, step * self.global_size)
        return self._take(run, lambda start, stop: self.samples.train(start, stop))

    def held_out(self) -> list[slice]:
        """The held-out samples, in batches for `evaluation`."""
        count, size = self.job["dataset"]["eval_samples"], self.global_size
        return [slice(start, min(start + size, count)) for start in range(0, count, size)]

    def evaluation(self, run: slice) -> list[Microbatch]:
        return self._take(run, lambda start, stop: self.samples.eval(start, stop))

    def _take(self, run: slice, read: Callable[[int, int], np.ndarray]) -> list[Microbatch]:
        mesh, spec = self.mesh, self.job["spec"]
        copies = self.job["plan"]["parallel"]["data"]
        mine = shifted(share(width(run), mesh.place["data"], copies), run.start)
        if not width(mine):
            return []
        samples = self.sync.batch(
            lambda: torch.from_numpy(read(mine.start, mine.stop)).contiguous(),
            (3, width(mine), spec["data"]["seq_len"]),
            mesh.device,
        )
        part, parts = mesh.sequence.index, mesh.sequence.size
        return [
            Microbatch.of(
                samples[:, at : at + self.size],
                mesh.device,
                derive_seed(spec["train"]["seed"], mine.start + at, part),
                part,
                parts,
            )
            for at in range(0, width(mine), self.size)
        ]
