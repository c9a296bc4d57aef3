"""A model cut into pieces: stages of layers, and each rank's slice of them."""

import heapq
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from statistics import fmean
from typing import TypeVar

from skerry.messages.shape import NONE, LayerShape, Weights
from skerry.rules import heads
from skerry.rules.ranges import ceil_div, share, width
from skerry_service.planning.workload import Workload

T = TypeVar("T")


@dataclass(frozen=True)
class Slice:
    """What one tensor rank holds of a kind of layer, but for its experts."""

    layer: LayerShape
    heads: int
    kv_heads: int
    """That enter attention, which are not all that the rank holds where they are whole."""
    mlp: int
    weights: Weights
    splits_kv: bool


@dataclass(frozen=True)
class Pieces:
    work: Workload
    tensor: int
    pipeline: int
    expert: int
    stage_speeds: tuple[float, ...] = ()
    """By pipeline index, if layers are to go by them."""

    @cached_property
    def slices(self) -> list[list[Slice]]:
        """By kind, then by tensor index. The last is the widest."""
        return [_slices(kind, self.tensor) for kind in self.work.shape.kinds]

    @cached_property
    def widest(self) -> list[Slice]:
        """By kind."""
        return [by_index[-1] for by_index in self.slices]

    @cached_property
    def most_experts(self) -> int:
        """That a rank holds of one layer."""
        return ceil_div(self.work.shape.experts, self.tensor * self.expert)

    @cached_property
    def slots(self) -> float:
        """Experts' inputs on that rank for each of its own tokens, if routers choose evenly."""
        shape = self.work.shape
        return shape.top_k * self.expert * self.most_experts / max(1, shape.experts)

    @cached_property
    def arrivals(self) -> float:
        """Tokens that an expert group sends to that rank, for each of its own."""
        return min(self.expert, self.slots) if self.expert > 1 else 0

    @cached_property
    def turns(self) -> int:
        """Stages on each rank."""
        interleaved = self.work.spec.train.pipeline_schedule == "interleaved"
        return 2 if interleaved and self.pipeline > 1 else 1

    @cached_property
    def stages(self) -> list[int]:
        """Layers in each stage, so that the slowest rank has as little to do as it can."""
        shape = self.work.shape
        by_kind = [self._layer_flops(_slices(kind, 1)[0], shape.top_k) for kind in shape.kinds]
        flops, head = [by_kind[kind] for kind in shape.order], self._head_flops(1)
        if self.stage_speeds or max(by_kind) > 1.5 * min(by_kind):  # as where some are frozen
            return _cut(flops, (self.stage_speeds or (1,) * self.pipeline) * self.turns, head)
        head /= max(1, fmean(flops))
        layers = _balance(shape.layers, self.pipeline, head)
        if self.turns == 1:
            return layers
        halves = [_balance(count, 2, 0) for count in layers[:-1]] + [_balance(layers[-1], 2, head)]
        return [half[turn] for turn in (0, 1) for half in halves]

    @cached_property
    def layers(self) -> list[list[tuple[int, int]]]:
        """By pipeline index: each kind of layer there, and how many."""
        order = self.work.shape.order
        kinds: list[list[int]] = [[] for _ in range(self.pipeline)]
        for stage, (start, stop) in enumerate(pairwise(accumulate(self.stages, initial=0))):
            kinds[stage % self.pipeline] += order[start:stop]
        return [list(Counter(own).items()) for own in kinds]

    @cached_property
    def first_alike(self) -> list[int]:
        """By pipeline index: the first that holds weights of the same sizes. Few differ."""
        firsts: dict[Hashable, int] = {}
        return [
            firsts.setdefault((stage == 0, stage == self.pipeline - 1, *own), stage)
            for stage, own in enumerate(self.layers)
        ]

    @cached_property
    def first_with_backward(self) -> int:
        """The first stage on which something trains."""
        shape = self.work.shape
        if (shape.embedding + shape.side_table + shape.first_weights).trained:
            return 0
        without = sum(count for kind, count in shape.counted_kinds if not kind.has_backward)
        return min(bisect_left(list(accumulate(self.stages)), without + 1), len(self.stages) - 1)

    def rows(self, table: Weights, index: int = -1) -> Weights:
        """A tensor index's share of what is split by the vocabulary."""
        vocab = self.work.shape.vocab
        return table.times(width(share(vocab, index % self.tensor, self.tensor)), vocab)

    def dense(self, stage: int, index: int) -> Weights:
        """All but the experts, at a pipeline index and a tensor index."""
        shape, total = self.work.shape, NONE
        for kind, count in self.layers[stage]:
            total += self.slices[kind][index].weights.times(count)
        if stage == 0:
            total += self.rows(shape.embedding + shape.side_table, index) + shape.first_weights
        if stage == self.pipeline - 1:
            total += shape.last_weights
            if self.pipeline > 1 or not shape.tied:
                total += self.rows(shape.head, index)
        return total

    @cached_property
    def one_expert(self) -> list[Weights]:
        """By pipeline index: one expert of each layer there."""
        kinds = self.work.shape.kinds
        return [
            sum((kinds[kind].expert_weights.times(count) for kind, count in own), NONE)
            for own in self.layers
        ]

    @cached_property
    def fullest(self) -> list[tuple[Weights, Weights]]:
        """By pipeline index: the dense weights and the experts of the rank with the most."""
        return self._by_stage(
            lambda stage: (self.dense(stage, -1), self.one_expert[stage].times(self.most_experts))
        )

    @cached_property
    def largest(self) -> tuple[Weights, Weights]:
        """Those of the piece with the most that trains."""
        return max(self.fullest, key=lambda pair: (pair[0] + pair[1]).trained)

    @cached_property
    def trained(self) -> list[list[int]]:
        """By pipeline index, then by tensor index, with the experts of a whole expert group."""
        experts = self.work.shape.experts
        held = [width(share(experts, index, self.tensor)) for index in range(self.tensor)]

        def at(stage: int) -> list[int]:
            each = self.one_expert[stage].trained
            return [self.dense(stage, index).trained + n * each for index, n in enumerate(held)]

        return self._by_stage(at)

    @cached_property
    def flops(self) -> list[float]:
        """For a token's forward and backward pass on the widest slice, by pipeline index."""
        by_kind = [self._layer_flops(part, self.slots) for part in self.widest]
        flops = [sum(count * by_kind[kind] for kind, count in own) + 0.0 for own in self.layers]
        flops[-1] += self._head_flops(self.tensor)
        return flops

    @cached_property
    def loads(self) -> list[float]:
        """In proportion to each pipeline index's time."""
        speeds = self.stage_speeds or (1,) * self.pipeline
        return [flops / speed for flops, speed in zip(self.flops, speeds, strict=True)]

    def _by_stage(self, weigh: Callable[[int], T]) -> list[T]:
        weighed = {stage: weigh(stage) for stage in set(self.first_alike)}
        return [weighed[stage] for stage in self.first_alike]

    def _layer_flops(self, part: Slice, slots: float) -> float:
        layer, work = part.layer, self.work
        backward, experts = layer.has_backward, layer.expert_weights
        attention = layer.attention_flops(part.heads, work.spec.data.seq_len)
        forward = 2 * (part.weights.held + slots * experts.held) + attention
        once = part.weights.flops(backward) + slots * experts.flops(backward) + attention
        return once + backward * (2 * attention + (work.forward_passes - 1) * forward)

    def _head_flops(self, tensor: int) -> float:
        shape = self.work.shape
        rows = shape.head.times(ceil_div(shape.vocab, tensor), shape.vocab)
        again = 2 * rows.held * bool(shape.pairs and rows.trained)  # once the pair's loss is known
        return (rows + shape.last_weights).flops() + again


@lru_cache(maxsize=1024)
def _slices(layer: LayerShape, tensor: int) -> list[Slice]:
    splits_kv = heads.splits_kv(layer.heads, layer.kv_heads, tensor)

    def at(index: int) -> Slice:
        own, mlp = (width(share(size, index, tensor)) for size in (layer.heads, layer.mlp))
        kv = layer.kv_weights
        if splits_kv:
            kv_heads, kv = layer.kv_heads * own // max(1, layer.heads), kv.times(own, layer.heads)
        else:
            kv_heads = len(heads.kv_heads_in_use(layer.heads, layer.kv_heads, index, tensor))
        split = layer.query_weights.times(own, layer.heads) + kv
        split += layer.mlp_weights.times(mlp, layer.mlp)
        return Slice(layer, own, kv_heads, mlp, split + layer.whole_weights, splits_kv)

    return list(map(at, range(tensor)))


def _cut(flops: list[float], speeds: tuple[float, ...], head: float) -> list[int]:
    """Each layer goes to the stage in whose share of the work its middle lies."""
    each, counts = (sum(flops) + head) / sum(speeds), [0] * len(speeds)
    starts = list(accumulate(speeds[:-1]))
    for own, end in zip(flops, accumulate(flops), strict=True):
        counts[bisect_right(starts, (end - own / 2) / each)] += 1
    return counts


def _balance(layers: int, stages: int, head: float) -> list[int]:
    """Give each layer to the lightest stage. The last starts with `head` layers' worth of work."""
    if stages == 1:
        return [layers]
    starts = [0.0] * (stages - 1) + [head]
    level = min((layers + head) / stages, layers / (stages - 1))
    counts = [max(0, int(level - start)) for start in starts]
    # Ties go to later stages, which hold fewer microbatches' activations.
    loads = [(starts[index] + counts[index], -index) for index in range(stages)]
    heapq.heapify(loads)
    for _ in range(layers - sum(counts)):
        load, order = loads[0]
        counts[-order] += 1
        heapq.heapreplace(loads, (load + 1, order))
    return counts
