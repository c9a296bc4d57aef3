"""The smallest change with which a job would fit in memory. Each is tried by planning it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations

from skerry_service.planning.blocks import Blocks, free_devices
from skerry_service.planning.degrees import SPLITS, worker_counts
from skerry_service.planning.hardware import Device
from skerry_service.planning.search import Candidate, Search, capacity, fitting
from skerry_service.planning.workload import Workload

LARGEST_ADVISED = 1024
"""Devices in the imagined cluster on which a layout is sought when the real one holds none."""

Attempt = Callable[[Workload], list[Candidate]]


def advice(work: Workload, fixed: dict[str, int], blocks: Blocks) -> str:
    """LoRA trains something else, so it is offered only beside more devices, or if nothing is."""
    workers = work.spec.resources.workers or math.prod(fixed.values())
    if same := next(_on_the_same_devices(work, fixed, blocks, workers), None):
        return f"It fits {same}."
    ways = [next(_on_more_devices(work, blocks), None)]
    if shape := work.shape.with_lora:
        adapted = replace(work, shape=shape)
        ways.append(next(_on_the_same_devices(adapted, fixed, blocks, workers, "lora: {}"), None))
    if found := list(filter(None, ways)):
        return f"It fits {'. Or it fits '.join(found)}."
    return "Use a smaller model, or a shorter data.seq_len."


def devices(count: int, device: Device) -> str:
    return f"{count} {'GPU' if device == 'cuda' else 'CPU slot'}{'' if count == 1 else 's'}"


def _on_the_same_devices(
    work: Workload, fixed: dict[str, int], blocks: Blocks, workers: int, also: str = ""
) -> Iterator[str]:
    """In the job's own degrees, and then in others."""
    for _, settings in _with_fewest_savings(work, lambda saving: fitting(saving, fixed, blocks)):
        yield f"with {_listed(also, settings)}"
    free, _ = work.changed({"parallel.expert": "auto", "resources.workers": workers})
    for best, settings in _with_fewest_savings(free, partial(_in_any_degrees, blocks)):
        yield f"with {_listed(also, best.layout.degrees.as_setting(), settings)}"


def _on_more_devices(work: Workload, blocks: Blocks) -> Iterator[str]:
    """Of this cluster, and then of a larger one."""
    clusters = [blocks]
    if (size := sum(free_devices(blocks))) < LARGEST_ADVISED:
        clusters.append(_enlarged(blocks, math.ceil(LARGEST_ADVISED / size)))
    free, _ = work.changed({"parallel.expert": "auto"})
    thrifty = free.changed(dict(_savings(free)))[0].settled()[-1]
    for cluster in clusters:
        search, stages = Search(thrifty, _open(thrifty), cluster), work.shape.layers + 1
        counts = worker_counts(1, capacity(work, cluster))
        if not (workers := next((n for n in counts if search.ranked(n, stages)), None)):
            continue
        sized, _ = free.changed({"resources.workers": workers})
        attempt = partial(_in_any_degrees, cluster)
        for best, settings in _with_fewest_savings(sized, attempt):
            count = f"resources.workers: {workers}" if work.spec.resources.workers else ""
            nodes = len(best.layout.seating.runs)
            where = f", with {nodes} nodes like these" if cluster is not blocks else ""
            listed = _listed(best.layout.degrees.as_setting(), settings, count)
            yield f"on {devices(workers, work.device)}{where}, as {listed}"


def _savings(work: Workload) -> list[tuple[str, str | bool]]:
    """The ways to save memory that the job does not take yet, from the one that costs least."""
    train, distopt = work.spec.train, work.spec.distopt
    ways: list[tuple[str, str | bool, bool]] = [
        ("train.device_microbatch_size", "auto", train.device_microbatch_size != "auto"),
        ("train.activation_checkpointing", True, not train.activation_checkpointing),
        ("distopt.shard_params", "auto", distopt.shard_params is False),
        ("distopt.shard", "all", distopt.shard != "all"),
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
    share = work.spec.train.device_microbatch_size
    return {"sequence": round(1 / share)} if isinstance(share, float) else {}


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
