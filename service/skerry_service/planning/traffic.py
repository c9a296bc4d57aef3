"""The payload that crosses blocks, collective by collective, as the runtime sends it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise, product

from skerry_service.planning.layout import Layout
from skerry_service.planning.pieces import Pieces, Slice


class Uplinks:
    """Bytes that leave each block. Collectives take their members' blocks, in group order."""

    def __init__(self) -> None:
        self.sent: defaultdict[str, float] = defaultdict(float)
        self.kinds: set[str] = set()

    @cached_property
    def total(self) -> float:
        return sum(self.sent.values())

    @cached_property
    def busiest(self) -> float:
        return max(self.sent.values(), default=0.0)

    def ring(self, kind: str, blocks: Sequence[str], size: float) -> None:
        """One lap, in which each member passes on all parts but one. An all-reduce is two."""
        lap = size * (len(blocks) - 1) / len(blocks)
        for source, target in pairwise((*blocks, blocks[0])):
            if source != target:
                self.sent[source] += lap
                self.kinds.add(kind)

    def exchange(self, kind: str, blocks: Sequence[str], size: float) -> None:
        """Each member sends one part of `size` straight to each other member."""
        for block, members in Counter(blocks).items():
            if others := len(blocks) - members:
                self.sent[block] += members * others * size / len(blocks)
                self.kinds.add(kind)


def gradient_traffic(pieces: Pieces, layout: Layout) -> Uplinks:
    """Once a step. Shard groups never cross: an island has each piece in one block."""
    work, lanes, links = pieces.workload, layout.lanes, Uplinks()
    # However shards cut a piece, its twin groups' segments add up to the piece.
    for position, twins in enumerate(zip(*(i.blocks for i in layout.islands), strict=True)):
        stage, lane = divmod(position, lanes)
        parameters = sum(pieces.parameters[stage][lane::lanes])
        if work.spec.distopt.shard == "all":
            collective = links.exchange if work.device == "cpu" else links.ring
            collective("twin", twins, parameters * (work.twin_sync_bytes + work.param_sync_bytes))
        else:
            links.ring("twin", twins, 2 * parameters * work.twin_sync_bytes)
    if work.shape.tied and pieces.pipeline > 1:
        for lane in range(lanes):
            size = 4 * work.shape.hidden * sum(part.vocab for part in pieces.slices[lane::lanes])
            for island in layout.islands:
                ends = island.blocks[lane], island.blocks[lane - lanes]
                links.ring("embedding", ends, 2 * size)
    if layout.straddles and not pieces.splits_kv:
        for island, (stage, layers) in product(layout.islands, enumerate(pieces.layers)):
            size = 4 * layers * work.shape.layer_kv_parameters
            links.ring("tensor", island.blocks[stage * lanes : (stage + 1) * lanes], 2 * size)
    return links


def token_traffic(pieces: Pieces, layout: Layout) -> Uplinks:
    """For each token of a rank's step: activations forward, and their gradients back."""
    work, degrees, lanes, links = pieces.workload, layout.degrees, layout.lanes, Uplinks()
    row = work.shape.hidden * work.value_bytes
    turns = len(pieces.stages) // pieces.pipeline
    for island, lane in product(layout.islands, range(lanes)):
        size = row * len(island.copies) * degrees.tensor // lanes
        for edge in pairwise(island.blocks[lane::lanes] * turns):
            if edge[0] != edge[1]:
                links.exchange("pipeline", edge, 2 * size)
    if not layout.straddles:
        return links
    for data, stage in product(range(degrees.data), range(degrees.pipeline)):
        first = layout.rank(data, stage, 0, 0)
        cell = layout.seating.blocks[first : first + layout.cell]
        for start in range(0, layout.cell, lanes):
            size = row * tensor_reductions(pieces, stage)
            links.ring("tensor", cell[start : start + lanes], 2 * size)
        for lane, part in enumerate(pieces.slices):
            size = pieces.layers[stage] * attention_bytes(pieces, part)
            links.exchange("sequence", cell[lane::lanes], size)
    return links


def tensor_reductions(pieces: Pieces, stage: int) -> int:
    """All-reduces of a microbatch's activations at one pipeline index."""
    ends = (stage == 0) + (stage == pieces.pipeline - 1)
    return 2 * (pieces.workload.forward_passes + 1) * pieces.layers[stage] + ends


def attention_bytes(pieces: Pieces, part: Slice) -> int:
    """A token's queries, keys, values and output in one layer, over all passes."""
    work = pieces.workload
    values = 2 * (part.heads + part.kv_heads) * work.shape.head_dim
    return values * work.value_bytes * (work.forward_passes + 1)
