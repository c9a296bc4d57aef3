"""The payload that crosses blocks in a step, collective by collective, as the runtime sends it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise, product

from skerry.messages.shape import LayerShape
from skerry.rules.heads import traded_heads
from skerry.rules.replicas import wire_bytes
from skerry_service.planning.batches import row_tokens
from skerry_service.planning.layout import Layout
from skerry_service.planning.pieces import Pieces
from skerry_service.planning.state import Replicas
from skerry_service.planning.workload import Workload


class Uplinks:
    """Bytes that leave each block. Collectives take their members' blocks, in group order."""

    def __init__(self) -> None:
        self.sent: defaultdict[str, float] = defaultdict(float)
        self.kinds: set[str] = set()

    @cached_property
    def busiest(self) -> float:
        return max(self.sent.values(), default=0.0)

    def send(self, kind: str, source: str, target: str, size: float) -> None:
        if size and source != target:
            self.sent[source] += size
            self.kinds.add(kind)

    def ring(self, kind: str, blocks: Sequence[str], size: float) -> None:
        """One lap, in which each member passes on all parts but one. An all-reduce is two."""
        lap = size * (len(blocks) - 1) / len(blocks)
        for source, target in pairwise((*blocks, blocks[0])):
            self.send(kind, source, target, lap)

    def exchange(self, kind: str, blocks: Sequence[str], size: float) -> None:
        """Each member sends one part of `size` straight to each other member."""
        for block, members in Counter(blocks).items():
            if others := len(blocks) - members:
                self.sent[block] += members * others * size / len(blocks)
                self.kinds.add(kind)


class Traffic:
    """Kept apart by when it flows, which decides what can hide it.

    Shard and expert groups have no part here: each lies in one block.
    """

    def __init__(self, pieces: Pieces, layout: Layout, samples: list[int]) -> None:
        self.in_layers, self.between_stages = Uplinks(), Uplinks()
        self.reduce, self.reconcile, self.gather = Uplinks(), Uplinks(), Uplinks()
        self._twins(pieces, layout)
        self._copied_parameters(pieces, layout)
        if pieces.pipeline > 1:
            self._pipelines(pieces, layout, samples)
        if layout.straddles:
            self._cells(pieces, layout, samples)
        phases = self.in_layers, self.between_stages, self.reduce, self.reconcile, self.gather
        total = sum(sum(phase.sent.values()) for phase in phases)
        self.merged = 1.0
        """What a step sends while blocks are apart, as a share of `reduce`."""
        if merging := pieces.work.merging:
            self.merged = wire_bytes(merging.wire) / pieces.work.twin_sync_bytes / merging.every
            total -= sum(self.reduce.sent.values()) * (1 - self.merged)
        self.total = round(total)
        self.kinds = {kind for phase in phases for kind in phase.kinds}
        if "twin" in self.kinds and pieces.expert > 1:
            self.kinds.add("expert_twin")

    def _twins(self, pieces: Pieces, layout: Layout) -> None:
        """However shards cut a piece, its twin groups' segments add up to the piece."""
        work, lanes = pieces.work, layout.lanes
        collective = Uplinks.exchange if work.device == "cpu" else Uplinks.ring
        if len(layout.shard_groups) == 1:
            return
        blocks = (shard.blocks for shard in layout.shard_groups)
        on_blocks: Counter[tuple[str, ...]] = Counter()  # many pieces have twins on the same
        for position, twins in enumerate(zip(*blocks, strict=True)):
            stage, lane = divmod(position, lanes)
            on_blocks[twins] += sum(pieces.trained[stage][lane::lanes])
        for twins, parameters in on_blocks.items():
            if work.shard == "all":
                collective(self.reduce, "twin", twins, parameters * work.twin_sync_bytes)
                back = wire_bytes(work.dtypes.cross_block_params)
                collective(self.gather, "twin", twins, parameters * back)
            else:
                self.reduce.ring("twin", twins, 2 * parameters * work.twin_sync_bytes)

    def _copied_parameters(self, pieces: Pieces, layout: Layout) -> None:
        """Each holder of a tied embedding, or of whole keys and values, sums what it owns."""
        work, shape, lanes = pieces.work, pieces.work.shape, layout.lanes
        if not (shape.tied or layout.straddles):
            return
        for copies, blocks in layout.shard_groups:
            sharers = Replicas(len(copies), len(layout.shard_groups)).sharers(work)
            size = 2 * 4 * len(copies) / sharers
            if shape.tied and pieces.pipeline > 1:
                for lane in range(lanes):
                    rows = pieces.rows(shape.embedding, lane) if lanes > 1 else shape.embedding
                    ends = blocks[lane], blocks[lane - lanes]
                    self.reconcile.ring("embedding", ends, size * rows.trained)
            for stage, layers in enumerate(pieces.layers if layout.straddles else ()):
                parts = ((pieces.widest[kind], count) for kind, count in layers)
                whole = sum(n * p.layer.kv_weights.trained for p, n in parts if not p.splits_kv)
                group = blocks[stage * lanes : (stage + 1) * lanes]
                self.reconcile.ring("tensor", group, size * whole)

    def _pipelines(self, pieces: Pieces, layout: Layout, samples: list[int]) -> None:
        work, degrees, lanes = pieces.work, layout.degrees, layout.lanes
        row = row_tokens(work, degrees) * message_bytes(work)
        for copies, blocks in layout.shard_groups:
            rows = sum(samples[copy // degrees.sequence] for copy in copies)
            size = row * rows / lanes  # a tensor group's ranks each send a share
            for lane in range(lanes):
                for stage, (here, there) in enumerate(pairwise(blocks[lane::lanes] * pieces.turns)):
                    if here == there:
                        continue
                    self.between_stages.send("pipeline", here, there, size)
                    if stage >= pieces.first_with_backward:
                        self.between_stages.send("pipeline", there, here, size)

    def _cells(self, pieces: Pieces, layout: Layout, samples: list[int]) -> None:
        work, degrees = pieces.work, layout.degrees
        for data, stage in product(range(degrees.data), range(degrees.pipeline)):
            tokens = samples[data] * row_tokens(work, degrees)
            first = layout.rank(data, stage, 0, 0)
            cell = layout.seating.blocks[first : first + layout.cell]
            size = tokens * tensor_reductions(pieces, stage) * work.shape.hidden * work.value_bytes
            received = 2 * pieces.turns - (stage == 0) - (stage == degrees.pipeline - 1)
            gathered = tokens * received * message_bytes(work)
            for start in range(0, layout.cell, degrees.tensor):
                group = cell[start : start + degrees.tensor]
                self.in_layers.ring("tensor", group, 2 * size + gathered)
            for index in range(degrees.tensor):
                size = tokens * traded_bytes(pieces, stage, index, degrees.sequence)
                self.in_layers.exchange("sequence", cell[index :: degrees.tensor], size)


def message_bytes(work: Workload) -> int:
    """For a token, from one stage to the next."""
    return (work.shape.hidden + work.shape.side_width) * work.value_bytes


def passes(work: Workload, layer: LayerShape) -> int:
    return work.forward_passes + 1 if layer.has_backward else 1


def tensor_reductions(pieces: Pieces, stage: int) -> int:
    """All-reduces of a microbatch's activations at one pipeline index."""
    work, ends = pieces.work, (stage == 0) + (stage == pieces.pipeline - 1)
    layers = pieces.layers[stage]
    return ends + 2 * sum(count * passes(work, work.shape.kinds[kind]) for kind, count in layers)


def traded_bytes(pieces: Pieces, stage: int, index: int, ranks: int) -> int:
    """A token's queries, keys, values and outputs in a sequence group's all-to-alls, over all
    passes through the layers at a pipeline index and a tensor index."""
    work, values = pieces.work, 0
    for kind, count in pieces.layers[stage]:
        part = pieces.slices[kind][index]
        repeats, blank = traded_heads(part.heads, part.kv_heads, ranks)
        heads = 2 * (part.heads + part.kv_heads * repeats + 2 * blank)
        values += count * heads * part.layer.head_dim * passes(work, part.layer)
    return values * work.value_bytes


def expert_trades(pieces: Pieces, stage: int) -> int:
    """All-to-alls of a microbatch's tokens. A layer that is computed again sends none back."""
    work, kinds = pieces.work, pieces.work.shape.kinds
    layers = ((kinds[kind], count) for kind, count in pieces.layers[stage])
    each = 1 + work.forward_passes
    return sum(n * (2 + each * kind.has_backward) for kind, n in layers if kind.expert_width)
