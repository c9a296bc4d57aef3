"""What each rank holds."""

from collections import Counter

from skerry.rules.batches import loss_chunks
from skerry.rules.pipeline import PipelineShape
from skerry_service.planning.batches import Microbatches
from skerry_service.planning.layout import Layout
from skerry_service.planning.pieces import Pieces
from skerry_service.planning.workload import Workload

MESSAGES = 5
"""Hidden states that a stage holds on their way in or out, beside those that it works on."""


def sharers(work: Workload, shard_size: int, shard_groups: int) -> int:
    """How many ranks divide a piece's optimizer state."""
    counts = {"none": 1, "block": shard_size, "all": shard_size * shard_groups}
    return counts[work.spec.distopt.shard]


def state_bytes(work: Workload, parameters: int, sharers: int) -> int:
    """Whole weights and fp32 gradients; moments, and masters where needed, of the owned part."""
    masters = 4 if work.dtypes.needs_masters else 0
    return parameters * (work.value_bytes + 4) + parameters * (8 + masters) // sharers


def working_bytes(pieces: Pieces, batches: Microbatches, slow_edges: frozenset[int]) -> list[int]:
    """Activations, scratch and the runtime itself, by pipeline index."""
    work, part = pieces.workload, pieces.slices[-1]
    row = batches.tokens * work.value_bytes
    hidden, saved = work.shape.hidden * row, _saved_bytes(pieces, batches)
    # In the backward pass: gradients through the MLP, or through the scores.
    scratch: float = 3 * hidden + max(3 * part.mlp * row, _scores(pieces, batches) * 8)
    if recomputes := work.spec.train.activation_checkpointing:
        scratch += saved
    if work.precision == "bf16" and work.device == "cpu":  # a gradient, before it is added in fp32
        scratch += 2 * work.shape.hidden * max(part.vocab, part.mlp)
    working, shape = [], PipelineShape(pieces.pipeline, len(pieces.stages), slow_edges)
    for index, ahead in enumerate(shape.leads(batches.number)):
        in_flight = min(batches.number * pieces.turns, 1 + ahead)
        layers = pieces.layers[index] * (hidden if recomputes else saved) / pieces.turns
        messages = hidden * min(batches.number - 1, MESSAGES) * (pieces.pipeline > 1)
        is_last = index == pieces.pipeline - 1
        peak = max(scratch, 3 * hidden + _loss_bytes(pieces, batches)) if is_last else scratch
        activations = in_flight * (layers + hidden)
        working.append(round(work.hardware.runtime_bytes + activations + messages + peak))
    return working


def _saved_bytes(pieces: Pieces, batches: Microbatches) -> float:
    """What autograd keeps of one layer on one microbatch."""
    work, shape, part = pieces.workload, pieces.workload.shape, pieces.slices[-1]
    queries = shape.kept_query + batches.splits_samples  # the output, before it is traded back
    heads = queries * part.heads + shape.kept_kv * part.kv_heads
    values = shape.kept_hidden * shape.hidden + heads * shape.head_dim + shape.kept_mlp * part.mlp
    # The softmax in fp32, and in the model's type the capped scores and what is dropped or rounded.
    copies = shape.caps_scores + (2 if shape.attention_dropout else work.precision == "bf16")
    score_bytes = 4 + copies * work.value_bytes
    return values * batches.tokens * work.value_bytes + _scores(pieces, batches) * score_bytes


def _scores(pieces: Pieces, batches: Microbatches) -> int:
    """Those that a layer keeps, because no fused kernel of the device computes its attention."""
    work, shape = pieces.workload, pieces.workload.shape
    needs = shape.caps_scores, shape.attention_dropout
    is_unfused = shape.eager_attention or (all(needs) if work.device == "cuda" else any(needs))
    return is_unfused * pieces.slices[-1].heads * batches.tokens * work.spec.data.seq_len


def _loss_bytes(pieces: Pieces, batches: Microbatches) -> float:
    """A chunk of logits in fp32, a copy where they are capped, and their gradient in bf16."""
    work, logits = pieces.workload, batches.tokens * pieces.slices[-1].vocab
    each = 4 + 4 * work.shape.caps_logits + 2 * (work.precision == "bf16")
    on_gpu = work.device == "cuda"
    return each * logits / loss_chunks(batches.tokens, work.shape.vocab, pieces.tensor, on_gpu)


def peak_bytes(
    pieces: Pieces, batches: Microbatches, sharers: int, slow_edges: frozenset[int]
) -> int:
    """On the fullest rank."""
    working = working_bytes(pieces, batches, slow_edges)
    return max(
        state_bytes(pieces.workload, parameters[-1], sharers) + rest
        for parameters, rest in zip(pieces.parameters, working, strict=True)
    )


def rank_bytes(pieces: Pieces, layout: Layout, batches: Microbatches) -> dict[int, tuple[int, int]]:
    """State and peak, by rank."""
    work, working = pieces.workload, working_bytes(pieces, batches, layout.slow_edges)
    held = {}
    for shard in layout.shard_groups:
        shared_by = sharers(work, len(shard.copies), len(layout.shard_groups))
        for stage, row in enumerate(pieces.parameters):
            for index, parameters in enumerate(row):
                state = state_bytes(work, parameters, shared_by)
                for copy in shard.copies:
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
