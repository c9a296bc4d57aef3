"""What a rank's layers keep for the backward pass, and what they need only for a moment."""

from skerry.rules.batches import loss_chunks
from skerry.rules.ranges import ceil_div
from skerry_service.planning.batches import Microbatches
from skerry_service.planning.pieces import Pieces, Slice


def kept_bytes(pieces: Pieces, batches: Microbatches, part: Slice) -> float:
    """Of one layer on one microbatch, from its forward pass until its backward pass."""
    work = pieces.work
    if not part.layer.has_backward:
        return 0
    # Where each token went stays known, even to a layer that is computed again.
    routes = batches.tokens * (32 * pieces.slots + 24 * pieces.arrivals)
    routes *= bool(part.layer.expert_width)
    if work.spec.train.activation_checkpointing:
        return routes + work.shape.hidden * batches.tokens * work.value_bytes
    return routes + _saved_bytes(pieces, batches, part)


def scratch_bytes(pieces: Pieces, batches: Microbatches, part: Slice) -> float:
    """In a layer's backward pass: gradients through its MLP, its experts or its attention."""
    work, layer = pieces.work, part.layer
    row = batches.tokens * work.value_bytes
    redone = batches.tokens * part.heads * layer.head_dim * layer.kept_in_recomputing
    redone -= _mlp_values(pieces, part) * row  # which is freed by then
    scratch = 3 * work.shape.hidden * row + max(
        3 * part.mlp * row,
        _scores(pieces, batches, part) * 8,
        _through_experts(pieces, batches, part),
        redone,
    )
    if work.spec.train.activation_checkpointing:
        scratch += _saved_bytes(pieces, batches, part)
    if work.precision == "bf16" and work.device == "cpu":  # a gradient, before it is added in fp32
        vocab = ceil_div(work.shape.vocab, pieces.tensor) * bool(work.shape.head.trained)
        scratch += 2 * work.shape.hidden * max(vocab, part.mlp)
    return scratch


def loss_bytes(pieces: Pieces, batches: Microbatches) -> float:
    """A chunk of logits in fp32, a copy where they are capped, and their gradient in bf16."""
    work, shape = pieces.work, pieces.work.shape
    logits = batches.tokens * ceil_div(shape.vocab, pieces.tensor)
    each = 4 + 4 * shape.caps_logits + 2 * (work.precision == "bf16")
    on_gpu, frozen = work.device == "cuda", shape.head.trained < shape.head.held
    chunks = loss_chunks(batches.tokens, shape.vocab, pieces.tensor, on_gpu, frozen)
    copies = 3 + shape.pairs  # the rows that have a target
    return copies * shape.hidden * batches.tokens * work.value_bytes + each * logits / chunks


def _saved_bytes(pieces: Pieces, batches: Microbatches, part: Slice) -> float:
    """What autograd keeps of one layer on one microbatch."""
    work, shape, layer = pieces.work, pieces.work.shape, part.layer
    # The output, before it is traded back or a shared prompt's second copy is left out.
    queries = layer.kept_query + (batches.splits_samples or shape.pairs)
    heads = queries * part.heads + layer.kept_kv * part.kv_heads
    values = layer.kept_hidden * shape.hidden + heads * layer.head_dim + _mlp_values(pieces, part)
    # The softmax in fp32, and in the model's type the capped scores and what is dropped or rounded.
    copies = shape.caps_scores + (2 if shape.attention_dropout else work.precision == "bf16")
    scores = _scores(pieces, batches, part) * (4 + copies * work.value_bytes)
    return (values * batches.tokens + layer.kept_weights) * work.value_bytes + scores


def _mlp_values(pieces: Pieces, part: Slice) -> float:
    """Those that a layer's MLP and its experts keep for a token."""
    layer, hidden = part.layer, pieces.work.shape.hidden
    arrived = pieces.arrivals * hidden * bool(layer.expert_weights.trained)
    return layer.kept_mlp * part.mlp + 2 * pieces.slots * layer.expert_width + arrived


def _through_experts(pieces: Pieces, batches: Microbatches, part: Slice) -> float:
    work, layer = pieces.work, part.layer
    hidden, inner = work.shape.hidden, layer.expert_width
    if not inner:
        return 0
    slots = batches.tokens * pieces.slots
    # A stack's gradient is there in 16 bits before it is added in fp32.
    stack = pieces.most_experts * layer.expert_weights.trained / 3
    if work.device == "cpu" or work.precision == "fp32":  # one expert at a time
        slots, stack = slots / pieces.most_experts, 0
    down, gate_up = slots * inner + stack, max(2 * stack, slots * hidden)
    values = slots * (hidden + 2 * inner) + max(down, gate_up)
    return (values + 2 * batches.tokens * pieces.arrivals * hidden) * work.value_bytes


def _scores(pieces: Pieces, batches: Microbatches, part: Slice) -> int:
    """Those that a layer keeps, because no fused kernel of the device computes its attention."""
    work, shape = pieces.work, pieces.work.shape
    needs = shape.caps_scores, shape.attention_dropout
    is_unfused = shape.eager_attention or (all(needs) if work.device == "cuda" else any(needs))
    has_scores = is_unfused and not part.layer.is_recurrent
    return has_scores * part.heads * batches.tokens * work.spec.data.seq_len
