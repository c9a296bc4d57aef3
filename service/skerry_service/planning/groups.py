"""The process groups of a layout."""

from collections.abc import Iterator
from itertools import product

from skerry.plan import Group
from skerry.rules.replicas import twin_segments
from skerry.spec.sections import NetworkSpec
from skerry_service.planning.layout import Layout


def groups(layout: Layout, tied: bool, network: NetworkSpec) -> list[Group]:
    blocks = layout.seating.blocks
    found = []
    for kind, ranks in _members(layout, tied):
        if len(ranks) > 1:
            crosses = len({blocks[rank] for rank in ranks}) > 1
            name = network.cross_block if crosses else network.in_block
            found.append(Group(kind=kind, ranks=ranks, crosses_blocks=crosses, network=name))
    return found


def _members(layout: Layout, tied: bool) -> Iterator[tuple[str, list[int]]]:
    degrees, rank = layout.degrees, layout.rank
    data, stages = range(degrees.data), range(degrees.pipeline)
    sequence, tensor = range(degrees.sequence), range(degrees.tensor)
    for d, p, s in product(data, stages, sequence):
        yield "tensor", [rank(d, p, s, t) for t in tensor]
    for d, p, t in product(data, stages, tensor):
        yield "sequence", [rank(d, p, s, t) for s in sequence]
    for d, s, t in product(data, sequence, tensor):
        yield "pipeline", [rank(d, p, s, t) for p in stages]
        if tied and len(stages) > 1:
            yield "embedding", [rank(d, 0, s, t), rank(d, stages[-1], s, t)]
    shards = [shard.copies for shard in layout.shard_groups]
    yield from _replicas(layout, "", shards)
    if (size := degrees.expert) > 1:
        for d, p, s, t in product(data[::size], stages, sequence, tensor):
            yield "expert", [rank(d + e, p, s, t) for e in range(size)]
        for e in range(size):
            alike = [[c for c in copies if c // len(sequence) % size == e] for copies in shards]
            yield from _replicas(layout, "expert_", alike)


def _replicas(
    layout: Layout, prefix: str, shards: list[list[int]]
) -> Iterator[tuple[str, list[int]]]:
    """The shard and twin groups of copies that hold the same parameters, given block by block."""
    stages, tensor = range(layout.degrees.pipeline), range(layout.degrees.tensor)
    twins = [
        [copies[owner] for copies, owner in zip(shards, segment.owners, strict=True)]
        for segment in twin_segments([len(copies) for copies in shards])
    ]
    for kind, sets in (("shard", shards), ("twin", twins)):
        for p, t, copies in product(stages, tensor, sets):
            yield prefix + kind, [layout.rank_in_copy(copy, p, t) for copy in copies]
