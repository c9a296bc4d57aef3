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


def working_bytes(pieces: Pieces, batches: Microbatches, slow_link: bool) -> list[int]:
    """Activations, scratch and the runtime itself, by pipeline index."""
    work, part = pieces.workload, pieces.slices[-1]
    shape, stages, turns = work.shape, pieces.pipeline, pieces.turns
    # What autograd saves of a layer: around two norms, around attention, and in a gated MLP.
    saved = 6 * shape.hidden + (3 * part.heads + 2 * part.kv_heads) * shape.head_dim + 4 * part.mlp
    kept = shape.hidden if work.spec.train.activation_checkpointing else saved
    row = batches.tokens * work.value_bytes
    scratch = saved * row  # the layer that the backward pass is in
    if work.precision == "bf16":  # a matrix's gradient, before it is added in fp32
        scratch += 2 * shape.hidden * max(part.vocab, part.mlp)
    lead = 2 if slow_link or turns > 1 else 1
    working = []
    for index, layers in enumerate(pieces.layers):
        ahead = lead * (stages - 1 - index) + (turns - 1) * stages
        in_flight = min(batches.number * turns, 1 + ahead)
        activations = in_flight * layers * kept * row // turns
        working.append(work.hardware.runtime_bytes + scratch + activations)
    # A chunk of logits in fp32, and their gradient.
    working[-1] += 8 * min(batches.tokens * part.vocab, work.hardware.loss_logits)
    return working


def peak_bytes(pieces: Pieces, batches: Microbatches, sharers: int, slow_link: bool) -> int:
    """On the fullest rank."""
    working = working_bytes(pieces, batches, slow_link)
    return max(
        state_bytes(pieces.workload, parameters[-1], sharers) + rest
        for parameters, rest in zip(pieces.parameters, working, strict=True)
    )


def rank_bytes(pieces: Pieces, layout: Layout, batches: Microbatches) -> dict[int, tuple[int, int]]:
    """State and peak, by rank."""
    work, working = pieces.workload, working_bytes(pieces, batches, layout.pipeline_crosses)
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
