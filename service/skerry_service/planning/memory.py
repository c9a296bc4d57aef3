"""The most memory that each rank takes."""

from collections import Counter
from collections.abc import Iterable
from itertools import product

from skerry.rules.experts import held_experts
from skerry.rules.pipeline import PipelineShape
from skerry.rules.ranges import width
from skerry_service.planning.activations import kept_bytes, loss_bytes, scratch_bytes
from skerry_service.planning.batches import Microbatches
from skerry_service.planning.layout import Layout
from skerry_service.planning.pieces import Pieces
from skerry_service.planning.state import Replicas, gathered_bytes, state_bytes

MESSAGES = 5
"""Hidden states that a stage holds on their way in or out, beside those that it works on."""


def working_bytes(
    pieces: Pieces, batches: Microbatches, slow_edges: frozenset[int], stages: Iterable[int]
) -> dict[int, int]:
    """Activations, scratch, gathered weights and the runtime itself, at these pipeline indices."""
    work, shape = pieces.work, pieces.work.shape
    hidden = (shape.hidden + shape.side_width) * batches.tokens * work.value_bytes
    kept = [kept_bytes(pieces, batches, part) for part in pieces.widest]
    scratch = max(scratch_bytes(pieces, batches, part) for part in pieces.widest)
    messages = hidden * min(batches.number - 1, MESSAGES) * (pieces.pipeline > 1)
    leads = PipelineShape(pieces.pipeline, len(pieces.stages), slow_edges).leads(batches.number)
    working = {}
    for index in stages:
        in_flight = min(batches.number * pieces.turns, 1 + leads[index])
        layers = sum(count * kept[kind] for kind, count in pieces.layers[index]) / pieces.turns
        in_layers, at_loss, at_embedding = gathered_bytes(pieces, index)
        peak = max(scratch + in_layers, at_embedding - layers)
        if index == pieces.pipeline - 1:
            peak = max(peak, loss_bytes(pieces, batches) + at_loss)
        activations = in_flight * (layers + hidden)
        working[index] = round(work.hardware.runtime_bytes + activations + messages + peak)
    return working


def peak_bytes(
    pieces: Pieces, batches: Microbatches, replicas: Replicas, slow_edges: frozenset[int]
) -> int:
    """On the fullest rank. Of stages that are alike, the first runs furthest ahead."""
    working = working_bytes(pieces, batches, slow_edges, set(pieces.first_alike))
    return max(
        state_bytes(pieces, at, *pieces.fullest[at], replicas) + working[at] for at in working
    )


def rank_bytes(pieces: Pieces, layout: Layout, batches: Microbatches) -> dict[int, tuple[int, int]]:
    """State and peak, by rank."""
    working = working_bytes(pieces, batches, layout.slow_edges, range(pieces.pipeline))
    degrees, held = layout.degrees, {}
    for stage, index in product(range(pieces.pipeline), range(pieces.tensor)):
        dense = pieces.dense(stage, index)
        runs = (
            held_experts(pieces.work.shape.experts, degrees, index, member)
            for member in range(pieces.expert)
        )
        experts = [pieces.one_expert[stage].times(width(run)) for run in runs]
        for shard in layout.shard_groups:
            replicas = Replicas(len(shard.copies), len(layout.shard_groups))
            states = [state_bytes(pieces, stage, dense, own, replicas) for own in experts]
            for copy in shard.copies:
                state = states[copy // degrees.sequence % pieces.expert]
                held[layout.rank_in_copy(copy, stage, index)] = state, state + working[stage]
    return held


def fits(pieces: Pieces, layout: Layout, batches: Microbatches, peak: int) -> bool:
    seating = layout.seating
    if seating.least_memory is None:
        return True
    if pieces.work.device == "cuda":
        return peak <= seating.least_memory
    if peak * seating.most_on_a_node <= seating.least_memory:
        return True
    used: Counter[str] = Counter()
    for rank, (_, total) in rank_bytes(pieces, layout, batches).items():
        used[seating.hosts[rank].node.id] += total
    return all(used[host.node.id] <= host.memory for host, _ in seating.runs if host.memory)
