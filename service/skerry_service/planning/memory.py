"""What each rank holds."""

from collections import Counter

from skerry_service.planning.batches import Microbatches
from skerry_service.planning.layout import Layout
from skerry_service.planning.pieces import Pieces
from skerry_service.planning.workload import Workload


def sharers(work: Workload, island_size: int, islands: int) -> int:
    """How many ranks divide a piece's optimizer state."""
    return {"none": 1, "block": island_size, "all": island_size * islands}[work.spec.distopt.shard]


def state_bytes(work: Workload, parameters: int, sharers: int) -> int:
    """Whole weights and fp32 gradients; moments, and masters where needed, of the owned part."""
    masters = 4 if min(work.value_bytes, work.param_sync_bytes) < 4 else 0
    return parameters * (work.value_bytes + 4) + parameters * (8 + masters) // sharers


def working_bytes(pieces: Pieces, batches: Microbatches) -> list[int]:
    """Activations, scratch and the runtime itself, by pipeline index."""
    work, part = pieces.workload, pieces.slices[-1]
    shape, stages = work.shape, pieces.pipeline
    # What autograd saves of a layer: around two norms, around attention, and in a gated MLP.
    saved = 6 * shape.hidden + (3 * part.heads + 2 * part.kv_heads) * shape.head_dim + 4 * part.mlp
    kept = shape.hidden if work.spec.train.activation_checkpointing else saved
    row = batches.tokens * work.value_bytes
    # The backward pass works on one layer, and makes one matrix's gradient, at a time.
    scratch = saved * row + 4 * shape.hidden * max(part.vocab, part.mlp)
    working = [
        work.hardware.runtime_bytes + scratch + int(in_flight * layers * kept * row)
        for layers, in_flight in zip(pieces.layers, _in_flight(pieces, batches), strict=True)
    ]
    # A chunk of logits, its probabilities and their gradient, in fp32.
    working[stages - 1] += 12 * min(batches.tokens * part.vocab, work.hardware.loss_logits)
    return working


def _in_flight(pieces: Pieces, batches: Microbatches) -> list[float]:
    """Microbatches whose activations a rank holds at once, by pipeline index."""
    stages, count = pieces.pipeline, batches.count
    if count < stages:  # Too few for one forward, one backward: all go forward first.
        return [count] * stages
    extra = (stages - 1) / 2 if len(pieces.stages) > stages else 0
    return [min(count, stages - index + extra) for index in range(stages)]


def peak_bytes(pieces: Pieces, batches: Microbatches, sharers: int) -> int:
    """On the fullest rank."""
    return max(
        state_bytes(pieces.workload, parameters[-1], sharers) + working
        for parameters, working in zip(
            pieces.parameters, working_bytes(pieces, batches), strict=True
        )
    )


def rank_bytes(pieces: Pieces, layout: Layout, batches: Microbatches) -> dict[int, tuple[int, int]]:
    """State and peak, by rank."""
    work, working = pieces.workload, working_bytes(pieces, batches)
    held = {}
    for island in layout.islands:
        shared_by = sharers(work, len(island.copies), len(layout.islands))
        for stage, row in enumerate(pieces.parameters):
            for index, parameters in enumerate(row):
                state = state_bytes(work, parameters, shared_by)
                for copy in island.copies:
                    held[layout.rank_in_copy(copy, stage, index)] = state, state + working[stage]
    return held


def fits(pieces: Pieces, layout: Layout, batches: Microbatches, peak: int) -> bool:
    seating = layout.seating
    if seating.least_memory is None:
        return True
    if pieces.workload.device == "cuda":
        return peak <= seating.least_memory
    if peak * seating.most_on_a_node <= seating.least_memory:
        return True
    used: Counter[str] = Counter()
    for rank, (_, total) in rank_bytes(pieces, layout, batches).items():
        used[seating.hosts[rank].node.id] += total
    return all(used[host.node.id] <= host.memory for host, _ in seating.runs if host.memory)
