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
        buckets = shape.weights.trained // bucket_elements(cap)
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
    elif fixed.get("tensor", 1) > shape.experts > 0:
        yield Fault(
            field="parallel.tensor",
            message=f"{fixed['tensor']} is more than the model's {shape.experts} experts, which "
            f"its ranks divide whole. Write {shape.experts} or less.",
        )
    if message := _against_expert(work, fixed.get("tensor", 1)):
        yield Fault(field="parallel.expert", message=message)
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
        elif free == {"tensor"} and left > _most_tensor(work):
            why = f"tensor {left} leaves some ranks none of the model's {shape.experts} experts"
        elif "data" in free and left % _least_expert(work):
            why = f"parallel.expert {_least_expert(work)} has to divide parallel.data"
        else:
            return
        yield Fault(
            field="resources.workers",
            message=f"{workers} workers cannot be filled from {factors}: {why}. Change either.",
        )


def _against_expert(work: Workload, tensor: int) -> str | None:
    shape, expert = work.shape, _least_expert(work)
    if expert == 1:
        return None
    if not shape.experts:
        return f"this {shape.model_type} model has no experts. Write 1 instead of {expert}."
    if not shape.splittable:
        return (
            f"Skerry has no expert parallelism for {shape.model_type} models. "
            f"Write 1 instead of {expert}, and use distopt.shard_params to save memory."
        )
    if tensor <= shape.experts < tensor * expert:
        ranks = f"{expert} x parallel.tensor {tensor}" if tensor > 1 else expert
        return (
            f"{ranks} is more ranks than the model's {shape.experts} experts. "
            f"Write {shape.experts // tensor} or less."
        )
    return None


def _most_tensor(work: Workload) -> int:
    """Each rank needs a head, and an expert if there are any."""
    shape = work.shape
    return min(shape.heads, shape.experts // _least_expert(work) or shape.heads)


def _expert_degrees(work: Workload, data: int, tensor: int) -> list[int]:
    shape, given = work.shape, work.spec.parallel.expert
    most = shape.experts // tensor if shape.splittable and shape.experts else 1
    wanted = range(1, min(data, most) + 1) if given == "auto" else [given]
    return [expert for expert in wanted if data % expert == 0]


def fillings(work: Workload, fixed: dict[str, int], workers: int) -> Iterator[Degrees]:
    """Every way for the other degrees to fill the workers, the most data-parallel first."""
    free = [name for name in DEGREES if name not in fixed]
    left, tensor = workers // math.prod(fixed.values()), _most_tensor(work)
    small = [n for n in range(1, math.isqrt(left) + 1) if left % n == 0]
    divisors = sorted({*small, *(left // n for n in small)}, reverse=True)

    def fill(chosen: dict[str, int], names: list[str], left: int) -> Iterator[Degrees]:
        if not names:
            if left == 1:
                for expert in _expert_degrees(work, chosen["data"], chosen["tensor"]):
                    yield Degrees(**chosen, expert=expert)
            return
        for degree in divisors if names[1:] else [left]:
            if left % degree == 0 and (names[0] != "tensor" or degree <= tensor):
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
