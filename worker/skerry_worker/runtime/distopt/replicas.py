"""How a bucket travels between the replicas of one piece of the model.

Gradients are reduce-scattered inside the block, and only the resulting shard meets its twins in
other blocks, so each gradient crosses once. Updated parameters come back the opposite way.
"""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from skerry.rules.ranges import between, share, shifted, width
from skerry_worker.runtime.comm.group import Group, Pending
from skerry_worker.runtime.comm.lanes import Ending, Lane, Ticket

Sharding = Literal["block", "all", "none"]
Collective = Callable[[Tensor], Pending | None]


@dataclass(frozen=True)
class Twins:
    """One rank from each block, all of whose shards cover this fraction of every bucket."""

    group: Group
    start: Fraction
    stop: Fraction


@dataclass(frozen=True, eq=False)
class Replicas:
    shard: Group
    twins: list[Twins]
    """They tile this rank's shard. There are several where blocks are unequal."""
    shard_group: tuple[int, int]
    """The index of its shard group among those of the replicas, and their number."""
    granule: int
    """A multiple of this is divided evenly by every replica's groups."""
    in_block: Lane
    cross_block: Lane
    """A lane of its own, so that the slow link never waits for the next bucket's fast leg."""

    def __post_init__(self) -> None:
        for group in (self.shard, *(twins.group for twins in self.twins)):
            group.in_background = True

    def segments(self, length: int) -> list[tuple[Group, slice]]:
        """The runs of this rank's shard of a bucket, each with the twins that hold it too."""
        return [(t.group, between(length, t.start, t.stop)) for t in self.twins]

    def owned(self, length: int, sharding: Sharding) -> list[slice]:
        """The runs of a bucket that this rank updates."""
        if sharding == "none":
            return [slice(0, length)]
        if sharding == "block" or not self.twins:
            return [share(length, self.shard.index, self.shard.size)]
        runs = self.segments(length)
        return [shifted(share(width(run), g.index, g.size), run.start) for g, run in runs]

    def duplicates(self, sharding: Sharding) -> list[tuple[int, int]]:
        """For each way in which others hold the same state: this rank's index, and the number."""
        in_block = self.shard.index, self.shard.size
        across = self.shard_group
        return {"none": [across, in_block], "block": [across], "all": []}[sharding]

    def start_reduce(self, grad: Tensor, wire: torch.dtype) -> Ticket | None:
        """Sum over the block's replicas, into this rank's shard."""
        return self._start(self.shard.reduce_scatter, grad, wire, after=None)

    def start_gather(self, flat: Tensor, wire: torch.dtype, after: Ticket | None) -> Ticket | None:
        """Make whole a bucket of which this rank holds its shard."""
        return self._start(self.shard.all_gather, flat, wire, after)

    def _start(
        self, collective: Collective, flat: Tensor, wire: torch.dtype, after: Ticket | None
    ) -> Ticket | None:
        if self.shard.size == 1:
            return after
        return self.in_block.submit(partial(on_wire, collective, flat, wire), after)


def on_wire(collective: Collective, flat: Tensor, wire: torch.dtype) -> Ending | None:
    """A lane's task, which runs `collective` on `flat` as it is in the type `wire`."""
    sent = flat.to(wire)
    pending = collective(sent)

    def end() -> None:
        if pending:
            pending.wait()
        if sent is not flat:
            flat.copy_(sent)

    if pending:
        return end
    end()
    return None
