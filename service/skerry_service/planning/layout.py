"""Degrees laid over devices: which rank has which indices, and where it runs."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby, product
from statistics import fmean
from typing import Literal, NamedTuple

from skerry.plan import Degrees
from skerry_service.planning.blocks import Host

Outer = Literal["data", "pipeline"]


@dataclass(frozen=True)
class Seating:
    """Runs of consecutive ranks, each on one host. A block's runs are adjacent."""

    runs: tuple[tuple[Host, int], ...]

    @cached_property
    def hosts(self) -> list[Host]:
        """By rank."""
        return [host for host, count in self.runs for _ in range(count)]

    @cached_property
    def blocks(self) -> tuple[str, ...]:
        """By rank."""
        return tuple(chain.from_iterable([host.block] * count for host, count in self.runs))

    @cached_property
    def speeds(self) -> list[float]:
        """By rank."""
        return [host.speed for host in self.hosts]

    @cached_property
    def has_one_speed(self) -> bool:
        return len({host.speed for host, _ in self.runs}) == 1

    @cached_property
    def block_sizes(self) -> list[int]:
        in_blocks = groupby(self.runs, key=lambda run: run[0].block)
        return [sum(count for _, count in runs) for _, runs in in_blocks]

    @cached_property
    def _runs_divisor(self) -> int:
        return math.gcd(*(count for _, count in self.runs))

    @cached_property
    def one_node_per_block(self) -> bool:
        return len({(host.block, host.node.id) for host, _ in self.runs}) == len(self.block_sizes)

    @cached_property
    def most_on_a_node(self) -> int:
        return max(Counter(host.node.id for host in self.hosts).values())

    @cached_property
    def least_memory(self) -> int | None:
        return min((host.memory for host, _ in self.runs if host.memory), default=None)

    def in_blocks(self, size: int) -> bool:
        """Whether each aligned run of `size` ranks is inside a block."""
        return math.gcd(*self.block_sizes) % size == 0

    def in_nodes(self, size: int) -> bool:
        return self._runs_divisor % size == 0


def expert_span(degrees: Degrees, outer: Outer) -> int:
    """Each aligned run of so many ranks holds whole expert groups."""
    cell = degrees.tensor * degrees.sequence
    return degrees.expert * cell * (degrees.pipeline if outer == "data" else 1)


class ShardGroup(NamedTuple):
    """Copies of the model that lie on the same blocks, rank for rank.

    The ranks that hold one piece in these copies divide its gradient.
    """

    copies: list[int]
    """Each is data index x sequence degree + sequence index."""
    blocks: tuple[str, ...]
    """By pipeline index, then by lane."""


@dataclass(frozen=True)
class Layout:
    """Ranks count through tensor indices first, then sequence, and through `outer` last.

    A block holds consecutive ranks, so `outer` is the degree that crosses blocks.
    """

    degrees: Degrees
    outer: Outer
    seating: Seating

    @cached_property
    def cell(self) -> int:
        """Ranks that share a data and a pipeline index."""
        return self.degrees.tensor * self.degrees.sequence

    @cached_property
    def expert_span(self) -> int:
        return expert_span(self.degrees, self.outer)

    @cached_property
    def straddles(self) -> int:
        """2 if a tensor group spans blocks, 1 if only a sequence group does, else 0."""
        return sum(not self.seating.in_blocks(size) for size in (self.cell, self.degrees.tensor))

    @cached_property
    def lanes(self) -> int:
        """Tensor indices whose blocks can differ. One stands for all unless a group straddles."""
        return self.degrees.tensor if self.straddles else 1

    @cached_property
    def _strides(self) -> tuple[int, int]:
        if self.outer == "data":
            return self.degrees.pipeline * self.cell, self.cell
        return self.cell, self.degrees.data * self.cell

    def rank(self, data: int, pipeline: int, sequence: int, tensor: int) -> int:
        per_data, per_stage = self._strides
        return data * per_data + pipeline * per_stage + sequence * self.degrees.tensor + tensor

    def rank_in_copy(self, copy: int, pipeline: int, tensor: int) -> int:
        data, sequence = divmod(copy, self.degrees.sequence)
        return self.rank(data, pipeline, sequence, tensor)

    def indices(self) -> Iterator[tuple[int, ...]]:
        """The arguments of `rank` for every rank."""
        d = self.degrees
        return product(range(d.data), range(d.pipeline), range(d.sequence), range(d.tensor))

    @cached_property
    def shard_groups(self) -> list[ShardGroup]:
        d, blocks = self.degrees, self.seating.blocks
        found: dict[tuple[str, ...], list[int]] = {}
        if self.straddles:
            pieces = list(product(range(d.pipeline), range(d.tensor)))
            for copy in range(d.data * d.sequence):
                where = tuple(blocks[self.rank_in_copy(copy, *piece)] for piece in pieces)
                found.setdefault(where, []).append(copy)
        else:  # A cell's first rank speaks for the cell, which keeps a search of thousands quick.
            per_data, per_stage = self._strides
            span, copies = d.pipeline * per_stage, d.sequence
            for data in range(d.data):
                where = blocks[data * per_data : data * per_data + span : per_stage]
                found.setdefault(where, []).extend(range(data * copies, (data + 1) * copies))
        return [ShardGroup(copies, where) for where, copies in found.items()]

    @cached_property
    def cell_speeds(self) -> list[list[float]]:
        """By data index, then by pipeline index. A cell's ranks wait for its slowest."""
        d, speeds = self.degrees, self.seating.speeds
        firsts = ([self.rank(i, p, 0, 0) for p in range(d.pipeline)] for i in range(d.data))
        return [[min(speeds[first : first + self.cell]) for first in own] for own in firsts]

    @cached_property
    def stage_speeds(self) -> tuple[float, ...]:
        """By pipeline index, over all replicas. Empty where they are alike."""
        if self.seating.has_one_speed:
            return ()
        speeds = tuple(round(fmean(stage), 6) for stage in zip(*self.cell_speeds, strict=True))
        return speeds if len(set(speeds)) > 1 else ()

    @cached_property
    def slow_edges(self) -> frozenset[int]:
        """The pipeline indices whose next lies in another block. The first follows the last."""
        return frozenset(
            position // self.lanes
            for _, blocks in self.shard_groups
            for position, block in enumerate(blocks)
            if block != blocks[(position + self.lanes) % len(blocks)]
        )

    @cached_property
    def shard_sizes(self) -> set[int]:
        return {len(shard.copies) for shard in self.shard_groups}
