"""The weights, gradients and optimizer state that a rank holds."""

from typing import NamedTuple

from skerry.messages.shape import NONE, Weights
from skerry.rules.replicas import is_narrow, narrow_state_bytes
from skerry_service.planning.pieces import Pieces
from skerry_service.planning.workload import Workload


class Replicas(NamedTuple):
    """The ranks that hold the same weights."""

    in_block: int
    blocks: int

    def of_experts(self, expert: int) -> "Replicas":
        return Replicas(self.in_block // expert, self.blocks)

    def sharers(self, work: Workload) -> int:
        """How many of them divide the optimizer's state."""
        counts = {"none": 1, "block": self.in_block, "all": self.in_block * self.blocks}
        return counts[work.shard]


def state_bytes(
    pieces: Pieces, stage: int, dense: Weights, experts: Weights, replicas: Replicas
) -> int:
    """Of a rank at this pipeline index, between steps."""
    work, of_experts = pieces.work, replicas.of_experts(pieces.expert)
    carried = _carried(work, dense, replicas) + _carried(work, experts, of_experts)
    if not work.shards_params:
        return _whole(work, dense, replicas) + _whole(work, experts, of_experts) + carried
    undivided = _undivided(pieces) if stage == 0 else NONE
    divided = _divided(work, dense - undivided, replicas) + _divided(work, experts, of_experts)
    return _whole(work, undivided, replicas) + divided + carried


def least_bytes(work: Workload, copies: int = 1) -> int:
    """Of the ranks that hold one of so many copies of the model, in any layout."""
    replicas = Replicas(copies, 1)
    return (_divided if work.shards_params else _whole)(work, work.shape.weights, replicas)


def gathered_bytes(pieces: Pieces, stage: int) -> tuple[int, int, int]:
    """Whole weights and gradients that exist only while they are used: in the layers' backward
    passes, at the loss, and at the embedding's backward pass."""
    work, shape = pieces.work, pieces.work.shape
    if not work.shards_params:
        return 0, 0, 0
    parts = (pieces.widest[kind] for kind, _ in pieces.layers[stage])
    sizes = (part.weights + part.layer.expert_weights.times(pieces.most_experts) for part in parts)
    layer = max(sizes, key=lambda weights: weights.held, default=NONE)
    is_divided = _undivided(pieces) == NONE
    head = pieces.rows(shape.head).times(is_divided and stage == pieces.pipeline - 1)
    tables = pieces.rows(shape.embedding.times(is_divided) + shape.side_table).times(stage == 0)
    value = work.value_bytes
    return (
        2 * value * layer.held + 4 * (layer.trained + max(layer.trained, head.trained)),
        value * (head + layer).held + 4 * head.trained,
        value * (tables + layer).held + 4 * (tables + layer).trained,
    )


def _undivided(pieces: Pieces) -> Weights:
    """What `distopt.shard_params` leaves whole, but for vectors, which are too small to count."""
    shape = pieces.work.shape
    if not shape.splittable:
        return shape.embedding + shape.first_weights + (NONE if shape.tied else shape.head)
    return pieces.rows(shape.embedding) if shape.tied and pieces.pipeline == 1 else NONE


def _whole(work: Workload, weights: Weights, replicas: Replicas) -> int:
    """Whole weights and fp32 gradients; moments, and masters where needed, of the owned part."""
    owned = weights.trained * _optimizer_bytes(work, replicas) // replicas.sharers(work)
    return weights.held * work.value_bytes + weights.trained * 4 + owned


def _divided(work: Workload, weights: Weights, replicas: Replicas) -> int:
    if replicas.sharers(work) > replicas.in_block:
        return _whole(work, weights.times(1, replicas.in_block), Replicas(1, replicas.blocks))
    frozen = weights.held - weights.trained
    # The masters are the only copy: they are rounded as they are gathered.
    return (frozen * work.value_bytes + weights.trained * 16) // replicas.in_block


def _optimizer_bytes(work: Workload, replicas: Replicas) -> int:
    lags = work.shard == "all" and replicas.blocks > 1 and is_narrow(work.dtypes.cross_block)
    return 12 if work.dtypes.needs_masters or lags else 8


def _carried(work: Workload, weights: Weights, replicas: Replicas) -> int:
    """Rounding errors, the outer optimizer and merges under way, for a rank's shard."""
    if replicas.blocks == 1 or not weights.trained:
        return 0
    errors = narrow_state_bytes(work.dtypes.cross_block, replicas.blocks, work.shard == "all")
    each = errors
    if merging := work.merging:
        # Beside the outer weights and momentum: the warm-up's errors, and then fragments in flight.
        in_flight = 12 * (merging.delay + 1) / merging.every
        each += 8 + max(errors * (merging.warmup > 0), in_flight)
    return round(each * weights.trained / replicas.in_block)
