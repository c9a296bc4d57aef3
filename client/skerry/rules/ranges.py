"""Cutting a length into nearly equal runs, the same way everywhere."""

from fractions import Fraction


def between(length: int, start: Fraction, stop: Fraction) -> slice:
    return slice(int(length * start), int(length * stop))


def share(length: int, index: int, count: int) -> slice:
    """Run `index` of `count`. Runs differ in length by one at most."""
    return slice(length * index // count, length * (index + 1) // count)


def width(run: slice) -> int:
    return int(run.stop - run.start)


def overlap(a: slice, b: slice) -> slice:
    start = max(a.start, b.start)
    return slice(start, max(start, min(a.stop, b.stop)))


def shifted(run: slice, by: int) -> slice:
    return slice(run.start + by, run.stop + by)


def ceil_div(amount: int, parts: int) -> int:
    return -(-amount // parts)
