"""The smallest change with which a job would fit in memory. Each is tried by planning it."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations, islice

from skerry.faults import SpecError
from skerry_service.planning.blocks import Blocks, free_devices
from skerry_service.planning.degrees import SPLITS, fixed_degrees, worker_counts
from skerry_service.planning.hardware import Device
from skerry_service.planning.search import Candidate, Search, capacity, fitting
from skerry_service.planning.workload import Workload

LARGEST_ADVISED = 1024
"""Devices in the imagined cluster on which a layout is sought when the real one holds none."""

Attempt = Callable[[Workload], list[Candidate]]


def advice(work: Workload, blocks: Blocks, workers: int) -> str:
    """LoRA trains something else, so it is offered only beside more devices, or if nothing is."""
    if same := next(_changes(work, blocks, workers), None):
        return f"It fits with {same}."
    ways = list(islice(_on_more_devices(work, blocks), 1))
    if shape := work.shape.with_lora:
        changes = _changes(replace(work, shape=shape), blocks, workers)
        ways += (f"with {_listed('lora: {}', change)}" for change in islice(changes, 1))
    if ways:
        return f"It fits {'. Or it fits '.join(ways)}."
    return "Use a smaller model, or a shorter data.seq_len."


def counted(count: int, device: Device) -> str:
    return f"{count} {'GPU' if device == 'cuda' else 'CPU slot'}{'' if count == 1 else 's'}"


def _changes(work: Workload, blocks: Blocks, workers: int) -> Iterator[str]:
    """With which the job fits on so many devices: in its own degrees, and then in others."""
    sized, size = work.changed({"resources.workers": workers})
    # Without that setting, the job takes as few workers as its degrees allow.
    size *= bool(work.spec.resources.workers) or workers != work.spec.least_workers()
    with suppress(SpecError):
        own = partial(fitting, fixed=fixed_degrees(sized), blocks=blocks)
        for _, settings in _with_fewest_savings(sized, own):
            yield _listed(size, settings)
    free, _ = sized.changed({"parallel.expert": "auto"})
    for best, settings in _with_fewest_savings(free, partial(_in_any_degrees, blocks)):
        layout = best.layout.degrees.as_setting(bool(work.shape.experts))
        yield _listed(layout, size * bool(work.spec.resources.workers), settings)


def _on_more_devices(work: Workload, blocks: Blocks) -> Iterator[str]:
    """The fewest that can hold it: of this cluster, and then of a larger one."""
    clusters = [blocks]
    if (size := sum(free_devices(blocks))) < LARGEST_ADVISED:
        clusters.append(_enlarged(blocks, math.ceil(LARGEST_ADVISED / size)))
    thrifty = work.changed({"parallel.expert": "auto", **dict(_savings(work))})[0].settled()[-1]
    for cluster in clusters:
        search, stages = Search(thrifty, _open(thrifty), cluster), work.shape.layers + 1
        tried = (search.ranked(n, stages) for n in worker_counts(1, capacity(work, cluster)))
        for best, *_ in islice(filter(None, tried), 1):
            workers, nodes = best.layout.degrees.workers, len(best.layout.seating.runs)
            where = f" {nodes} nodes like these and" * (cluster is not blocks)
            for change in _changes(work, cluster, workers):
                yield f"on {counted(workers, work.device)}, with{where} {change}"


def _savings(work: Workload) -> list[tuple[str, str | bool]]:
    """The ways to save memory that the job does not take yet, from the one that costs least."""
    train, distopt = work.spec.train, work.spec.distopt
    ways: list[tuple[str, str | bool, bool]] = [
        ("train.device_microbatch_size", "auto", train.device_microbatch_size != "auto"),
        ("train.activation_checkpointing", True, not train.activation_checkpointing),
        ("distopt.shard_params", "auto", distopt.shard_params is False),
        ("distopt.shard", "all", distopt.shard != "all" and distopt.cross_block_every == 1),
    ]
    return [(path, value) for path, value, is_open in ways if is_open]


def _with_fewest_savings(work: Workload, attempt: Attempt) -> Iterator[tuple[Candidate, str]]:
    savings = _savings(work)
    if not attempt(work.changed(dict(savings))[0]):  # Then fewer of them need no search.
        return
    for count in range(len(savings) + 1):
        for some in combinations(savings, count):
            changed, words = work.changed(dict(some))
            if found := attempt(changed):
                yield found[0], words


def _in_any_degrees(blocks: Blocks, work: Workload) -> list[Candidate]:
    return fitting(work, _open(work), blocks)


def _open(work: Workload) -> dict[str, int]:
    """The degrees that stay fixed when all that can are left to the planner."""
    if not work.shape.splittable:
        return dict.fromkeys(SPLITS, 1)
    is_fraction = isinstance(work.spec.train.device_microbatch_size, float)
    return {"sequence": work.spec.given_degrees()["sequence"]} if is_fraction else {}


def _listed(*settings: str) -> str:
    return ", ".join(filter(None, settings))


def _enlarged(blocks: Blocks, times: int) -> Blocks:
    return {
        name: [
            replace(host, node=host.node.model_copy(update={"id": f"{host.node.id}/{copy}"}))
            for copy in range(times)
            for host in hosts
        ]
        for name, hosts in blocks.items()
    }
