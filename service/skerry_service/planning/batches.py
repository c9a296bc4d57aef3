"""How a replica's share of the global batch is cut into microbatches."""

from typing import NamedTuple

from skerry.plan import Degrees
from skerry_service.planning.workload import Workload


class Microbatches(NamedTuple):
    size: int | float
    """As `train.device_microbatch_size` has it."""
    count: int
    tokens: int
    """On one rank, in a full microbatch."""
    step_tokens: int
    """On one rank, in a step, with the rows that only pad."""
    even: bool
    """Whether the size divides the replica's samples."""


def ceil_div(amount: int, parts: int) -> int:
    return -(-amount // parts)


def microbatch_options(work: Workload, degrees: Degrees) -> list[Microbatches]:
    """The size that the user gave, or else those worth weighing, from the smallest."""
    train, sequence = work.spec.train, degrees.sequence
    samples = ceil_div(train.global_batch_size, degrees.data)
    row_tokens = ceil_div(work.spec.data.seq_len, sequence)

    def cut(size: int | float) -> Microbatches:
        rows = round(size * sequence)
        count = ceil_div(samples, rows)
        # Only a pipeline needs its last microbatch to be as large as the others.
        step_rows = count * rows if degrees.pipeline > 1 else samples
        tokens = min(rows, step_rows) * row_tokens
        return Microbatches(size, count, tokens, step_rows * row_tokens, samples % rows == 0)

    if train.device_microbatch_size != "auto":
        return [cut(train.device_microbatch_size)]
    useful = work.hardware.microbatch_tokens // (row_tokens * sequence)
    largest = min(useful, ceil_div(samples, sequence))
    sizes = [
        size
        for size in range(1, largest + 1)
        if samples % (size * sequence) == 0 or size.bit_count() == 1 or size == largest
    ]
    return [cut(size) for size in ([1 / sequence, *sizes] if sequence > 1 else sizes or [1])]
