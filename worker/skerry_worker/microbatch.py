"""What a rank computes on at once."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from skerry_worker.data.words import IGNORED_LABEL
from skerry_worker.ranges import share


@dataclass(frozen=True)
class Microbatch:
    ids: Tensor
    """[samples, tokens], like the next two: this rank's tokens only."""
    positions: Tensor
    labels: Tensor
    """The id to predict at each token."""
    documents: list[list[int]]
    """The lengths of each whole sample's documents."""
    targets: int
    seed: int
    """For dropout."""

    @classmethod
    def of(
        cls, samples: Tensor, device: torch.device, seed: int = 0, part: int = 0, parts: int = 1
    ) -> "Microbatch":
        """Take one of `parts` runs of the tokens of CPU `samples` (ids, positions and labels)."""
        if spare := -samples.shape[2] % parts:
            padding = torch.zeros(*samples.shape[:2], spare, dtype=samples.dtype)
            padding[1], padding[2] = torch.arange(spare), IGNORED_LABEL
            samples = torch.cat([samples, padding], dim=2)
        length = samples.shape[2]
        starts = [(row == 0).nonzero().flatten().tolist() for row in samples[1]]
        documents = [[b - a for a, b in pairwise([*row, length])] for row in starts]
        mine = samples[:, :, share(length, part, parts)].long().contiguous()
        targets = int((mine[2] != IGNORED_LABEL).sum())
        ids, positions, labels = mine.to(device, non_blocking=True)
        return cls(ids, positions, labels, documents, targets, seed)
