"""What a rank computes on at once."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from skerry.rules.ranges import share
from skerry_worker.corpus.tokens.words import IGNORED_LABEL
from skerry_worker.runtime.devices import upload


@dataclass(frozen=True)
class Documents:
    """Those of a microbatch's whole samples, laid end to end."""

    lengths: list[int]
    bounds: Tensor
    """On the device, in int32: where each starts, and where the last one ends."""

    @classmethod
    def of(cls, positions: Tensor, device: torch.device) -> "Documents":
        starts = (positions.flatten() == 0).nonzero().flatten()
        bounds = torch.nn.functional.pad(starts, (0, 1), value=positions.numel()).int()
        return cls(bounds.diff().tolist(), upload(bounds, device))

    @cached_property
    def longest(self) -> int:
        return max(self.lengths)

    def earliest(self, samples: int, window: int | None) -> Tensor:
        """[samples, tokens]: the first token of its sample that each token attends to."""
        tokens = torch.arange(sum(self.lengths), dtype=torch.int32, device=self.bounds.device)
        first = self.bounds[torch.searchsorted(self.bounds, tokens, right=True) - 1]
        first = first.maximum(tokens - (window - 1)) if window else first
        return first.view(samples, -1) - tokens.view(samples, -1)[:, :1]


@dataclass(frozen=True)
class Microbatch:
    ids: Tensor
    """[samples, tokens], like the next two: this rank's tokens only."""
    positions: Tensor
    labels: Tensor
    """The id to predict at each token."""
    documents: Documents
    sample_tokens: list[int]
    """Of each whole sample, without its padding."""
    sample_targets: list[int]
    """Of each sample, among this rank's tokens."""
    seed: int
    """For dropout."""
    whole_targets: list[int]
    """Of each whole sample."""

    @property
    def targets(self) -> int:
        return sum(self.sample_targets)

    @classmethod
    def of(
        cls, samples: Tensor, device: torch.device, seed: int = 0, part: int = 0, parts: int = 1
    ) -> "Microbatch":
        """Take one of `parts` runs of the tokens of CPU `samples` (ids, positions and labels)."""
        tokens = _tokens_before_padding(samples)
        if spare := -samples.shape[2] % parts:
            padding = torch.zeros(*samples.shape[:2], spare, dtype=samples.dtype)
            padding[1], padding[2] = torch.arange(spare) % samples.shape[2], IGNORED_LABEL
            samples = torch.cat([samples, padding], dim=2)
        mine = samples[:, :, share(samples.shape[2], part, parts)].long().contiguous()
        targets = (mine[2] != IGNORED_LABEL).sum(1).tolist()
        ids, positions, labels = upload(mine, device)
        documents, whole = Documents.of(samples[1], device), (samples[2] != IGNORED_LABEL).sum(1)
        return cls(ids, positions, labels, documents, tokens, targets, seed, whole.tolist())


def _tokens_before_padding(samples: Tensor) -> list[int]:
    """Padding is a last document of id 0 that has no target."""
    ids, positions, labels = samples
    length, last = ids.shape[1], positions[:, -1:] + 1
    in_last = torch.arange(length) >= length - last
    is_real = (in_last & ((ids != 0) | (labels != IGNORED_LABEL))).any(1)
    return torch.where(is_real, length, length - last[:, 0]).tolist()
