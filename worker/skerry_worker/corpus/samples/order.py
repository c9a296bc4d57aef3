"""Which sample comes when. Plain arithmetic and a hash, so no library's version can change it."""

import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction

ROUNDS = 8


def shuffled(position: int, size: int, seed: int, epoch: int) -> int:
    """The item at `position` in this seed's and epoch's permutation of range(size).

    A Feistel network permutes a square that holds the range, without ever listing it.
    A result outside the range goes through again, which keeps the map one to one.
    """
    side = max(math.isqrt(size - 1) + 1, 4)  # a smaller square mixes badly
    while True:
        left, right = divmod(position, side)
        for turn in range(ROUNDS):
            noise = hashlib.blake2b(b"%d %d %d %d" % (seed, epoch, turn, right), digest_size=8)
            left, right = right, (left + int.from_bytes(noise.digest(), "little")) % side
        position = left * side + right
        if position < size:
            return position


def held_out_row(index: int, held: int, total: int) -> int:
    """In a cache entry of version 1, held-out samples are evenly spaced from the first row."""
    return index * total // held


def kept_row(index: int, held: int, total: int) -> int:
    """The rows that `held_out_row` leaves, in order."""
    return ((index + 1) * total - 1) // (total - held)


def mixed(number: int, weights: Sequence[Fraction]) -> tuple[int, int]:
    """The source of sample `number`, and how many samples that source has given before.

    The sources are halved until one is left. The halves take turns as evenly as their weights
    allow, so every stretch of the order has nearly the right shares.
    """
    first = 0
    while len(weights) > 1:
        left, right = weights[: len(weights) // 2], weights[len(weights) // 2 :]
        share = Fraction(sum(left), sum(weights))
        before, after = (math.floor(n * share + Fraction(1, 2)) for n in (number, number + 1))
        if after > before:
            number, weights = before, left
        else:
            number, weights, first = number - before, right, first + len(left)
    return first, number
