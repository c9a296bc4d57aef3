"""A model cut into pieces: stages of layers, and each tensor rank's slice of them."""

import heapq
from dataclasses import dataclass
from functools import cached_property

from skerry.messages.shape import ModelShape
from skerry.rules import heads
from skerry.rules.ranges import share, width
from skerry_service.planning.workload import Workload


@dataclass(frozen=True)
class Slice:
    """What one tensor rank holds of every layer, and of the vocabulary."""

    heads: int
    kv_heads: int
    """That enter attention, which are not all that the rank holds where they are whole."""
    mlp: int
    vocab: int
    layer_parameters: int


@dataclass(frozen=True)
class Pieces:
    workload: Workload
    tensor: int
    pipeline: int

    @cached_property
    def splits_kv(self) -> bool:
        shape = self.workload.shape
        return heads.splits_kv(shape.heads, shape.kv_heads, self.tensor)

    @cached_property
    def slices(self) -> list[Slice]:
        """By tensor index. The last is the widest."""
        shape = self.workload.shape
        return [_slice(shape, self.tensor, i, self.splits_kv) for i in range(self.tensor)]

    @cached_property
    def turns(self) -> int:
        """Stages on each rank."""
        interleaved = self.workload.spec.train.pipeline_schedule == "interleaved"
        return 2 if interleaved and self.pipeline > 1 else 1

    @cached_property
    def stages(self) -> list[int]:
        """Layers in each stage, so that the slowest rank has as little to do as it can."""
        whole = _slice(self.workload.shape, 1, 0, True)
        head = self._head_flops(whole) / max(1, self._layer_flops(whole))
        layers = _balance(self.workload.shape.layers, self.pipeline, head)
        if self.turns == 1:
            return layers
        halves = [_balance(count, 2, 0) for count in layers[:-1]] + [_balance(layers[-1], 2, head)]
        return [half[turn] for turn in (0, 1) for half in halves]

    @cached_property
    def layers(self) -> list[int]:
        """By pipeline index."""
        return [sum(self.stages[index :: self.pipeline]) for index in range(self.pipeline)]

    @cached_property
    def parameters(self) -> list[list[int]]:
        """By pipeline index, then by tensor index."""
        shape = self.workload.shape
        table = [[n * part.layer_parameters for part in self.slices] for n in self.layers]
        for index, part in enumerate(self.slices):
            table[0][index] += part.vocab * shape.hidden + shape.position_parameters
            table[-1][index] += self._final_parameters
            if self.pipeline > 1 or not shape.tied:
                table[-1][index] += part.vocab * shape.hidden
        return table

    @cached_property
    def largest(self) -> int:
        """The parameters of the largest piece."""
        return max(map(max, self.parameters))

    @cached_property
    def flops(self) -> list[float]:
        """For a token's forward and backward pass on the widest slice, by pipeline index."""
        flops = [count * self._layer_flops(self.slices[-1]) for count in self.layers]
        flops[-1] += self._head_flops(self.slices[-1])
        return flops

    @cached_property
    def _final_parameters(self) -> int:
        """What the shape does not itemise, such as the last norm."""
        shape = self.workload.shape
        layers = shape.layers * _slice(shape, 1, 0, True).layer_parameters
        embeddings = shape.vocab * shape.hidden * (1 if shape.tied else 2)
        return shape.parameters - layers - embeddings - shape.position_parameters

    def _layer_flops(self, part: Slice) -> float:
        work = self.workload
        # A token attends to half of its sample on average, in two products.
        attention = work.spec.data.seq_len * part.heads * work.shape.head_dim
        return 2.0 * (part.layer_parameters + attention) * (work.forward_passes + 2)

    def _head_flops(self, part: Slice) -> float:
        return 6.0 * (part.vocab * self.workload.shape.hidden + max(0, self._final_parameters))


def _slice(shape: ModelShape, tensor: int, index: int, splits_kv: bool) -> Slice:
    def part(size: int) -> int:
        return width(share(size, index, tensor))

    def scaled(amount: int, size: int) -> int:
        return amount * part(size) // size if size else amount

    kv_parameters = shape.layer_kv_parameters
    if splits_kv:
        kv_heads = scaled(shape.kv_heads, shape.heads)
        kv_parameters = scaled(kv_parameters, shape.heads)
    else:
        kv_heads = len(heads.kv_heads_in_use(shape.heads, shape.kv_heads, index, tensor))
    parameters = (
        scaled(shape.layer_query_parameters, shape.heads)
        + kv_parameters
        + scaled(shape.layer_mlp_parameters, shape.mlp)
        + shape.layer_replicated_parameters
    )
    return Slice(part(shape.heads), kv_heads, part(shape.mlp), part(shape.vocab), parameters)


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
