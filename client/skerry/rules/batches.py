"""How a global batch is cut: among replicas, into microbatches, and into chunks of the loss."""

from skerry.plan import Degrees
from skerry.rules.ranges import ceil_div, share

GPU_LOGITS = 2**29
"""In a chunk. Each chunk reads and writes the layer's whole gradient, which a product over fewer
than about 2,000 tokens does not hide."""
FROZEN_GPU_LOGITS = 2**27
"""Where the layer has no gradient."""
CPU_LOGITS, CPU_TOKENS = 2**24, 512


def replica_share(batch: int, degrees: Degrees, data_index: int) -> slice:
    return share(batch, data_index, degrees.data)


def largest_share(batch: int, degrees: Degrees) -> int:
    return ceil_div(batch, degrees.data)


def microbatch_samples(device_microbatch_size: float, batch: int, degrees: Degrees) -> int:
    """A sequence group pools its devices' sizes, and each takes a part of every sample."""
    return min(round(device_microbatch_size * degrees.sequence), largest_share(batch, degrees))


def loss_chunks(tokens: int, vocab: int, tensor_ranks: int, on_gpu: bool, frozen: bool) -> int:
    """In so many even chunks the output layer takes a microbatch's tokens."""
    words = vocab // tensor_ranks + 1  # no share is larger, and all ranks must cut alike
    logits = FROZEN_GPU_LOGITS if frozen else GPU_LOGITS
    most = logits // words if on_gpu else min(CPU_TOKENS, CPU_LOGITS // words)
    return ceil_div(tokens, max(1, most))
