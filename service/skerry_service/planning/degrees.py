"""The degrees that a spec allows."""

import math
from collections.abc import Iterator

from skerry.faults import Fault, SpecError
from skerry.plan import Degrees
from skerry.rules.replicas import bucket_elements
from skerry.spec.rules import DEGREES
from skerry_service.planning.workload import Workload

SPLITS = ("tensor", "pipeline", "sequence")
MOST_BUCKETS = 10_000_000


def fixed_degrees(work: Workload) -> dict[str, int]:
    """Those that the spec gives, or that follow from it. Raises `SpecError`."""
    spec = work.spec
    fixed = spec.given_degrees()
    if faults := list(_faults(work, fixed)):
        raise SpecError(faults)
    if not work.shape.splittable:
        fixed |= dict.fromkeys(SPLITS, 1)
    if spec.resources.workers is None:
        fixed.setdefault("data", _least_expert(work))
    return fixed


def _least_expert(work: Workload) -> int:
    given = work.spec.parallel.expert
    return 1 if given == "auto" else given


def _faults(work: Workload, fixed: dict[str, int]) -> Iterator[Fault]:
    spec, shape = work.spec, work.shape
    if shape.max_positions and spec.data.seq_len > shape.max_positions:
        yield Fault(
            field="data.seq_len",
            message=f"{spec.data.seq_len} is more than the model's {shape.max_positions} "
            f"positions. Write {shape.max_positions} or less.",
        )
    if (cap := spec.distopt.bucket_cap_mb) != "auto":
        buckets = shape.parameters // bucket_elements(cap)
        if buckets > MOST_BUCKETS:
            yield Fault(
                field="distopt.bucket_cap_mb",
                message=f"{cap:g} MiB cuts the gradients into {buckets:,} buckets, over the limit "
                f"of {MOST_BUCKETS:,}. Write a larger number, or auto.",
            )
    if not shape.splittable:
        for name in SPLITS:
            if fixed.get(name, 1) > 1:
                yield Fault(
                    field=f"parallel.{name}",
                    message=f"Skerry has no {name} parallelism for {shape.model_type} models. "
                    f"Write 1 instead of {fixed[name]}, and use parallel.data.",
                )
    elif fixed.get("tensor", 1) > shape.heads:
        yield Fault(
            field="parallel.tensor",
            message=f"{fixed['tensor']} is more than the model's {shape.heads} attention heads. "
            f"Write {shape.heads} or less, and use parallel.pipeline for the rest.",
        )
    if workers := spec.resources.workers:
        left, over = divmod(workers, math.prod(fixed.values()))
        free = set(DEGREES if shape.splittable else ["data"]) - set(fixed)
        factors = " x ".join(f"{name} {degree}" for name, degree in fixed.items())
        if over or (left > 1 and not free):
            why = (
                f"train.device_microbatch_size sets sequence to {fixed['sequence']}"
                if isinstance(spec.train.device_microbatch_size, float)
                else f"{shape.model_type} models train data-parallel only"
            )
        elif free == {"tensor"} and left > shape.heads:
            why = f"tensor {left} is more than the model's {shape.heads} attention heads"
        else:
            return
        yield Fault(
            field="resources.workers",
            message=f"{workers} workers cannot be filled from {factors}: {why}. Change either.",
        )


def fillings(work: Workload, fixed: dict[str, int], workers: int) -> Iterator[Degrees]:
    """Every way for the other degrees to fill the workers, the most data-parallel first."""
    free = [name for name in DEGREES if name not in fixed]
    left = workers // math.prod(fixed.values())
    small = [n for n in range(1, math.isqrt(left) + 1) if left % n == 0]
    divisors = sorted({*small, *(left // n for n in small)}, reverse=True)

    def fill(chosen: dict[str, int], names: list[str], left: int) -> Iterator[Degrees]:
        if not names:
            if left == 1 and chosen["data"] % _least_expert(work) == 0:
                yield Degrees(**chosen, expert=_least_expert(work))
            return
        for degree in divisors if names[1:] else [left]:
            if left % degree == 0 and (names[0] != "tensor" or degree <= work.shape.heads):
                yield from fill({**chosen, names[0]: degree}, names[1:], left // degree)

    return fill(fixed, free, left)


def worker_counts(least: int, most: int) -> Iterator[int]:
    """Multiples of `least`: each up to 32 times, then four for every doubling, then the last."""
    times, last = 1, most // least
    while times < last:
        yield times * least
        times += 1 if times < 32 else 1 << (times.bit_length() - 3)
    if last:
        yield last * least
