"""Why a job cannot start, and what would let it."""

import math
from collections.abc import Iterator
from dataclasses import replace

from skerry.faults import SkerryError, SpecError
from skerry_service.planning.blocks import Blocks, free_devices
from skerry_service.planning.degrees import SPLITS
from skerry_service.planning.hardware import Device
from skerry_service.planning.search import Candidate, Search, capacity
from skerry_service.planning.workload import Change, Workload

LARGEST_ADVISED = 1024
"""Devices in the imagined cluster on which a layout is sought when the real one holds none."""

_SMALL_BATCHES: Change = {"train.device_microbatch_size": "auto"}
_RECOMPUTED = _SMALL_BATCHES | {"train.activation_checkpointing": True}
SAVINGS: list[Change] = [
    _SMALL_BATCHES,
    _RECOMPUTED,
    _RECOMPUTED | {"distopt.shard": "all"},
]
"""Ways to save memory, from the one that costs least."""


class Shortage(SkerryError):
    """Too few devices are free. `ever` is false if even the idle cluster has too few."""

    def __init__(self, message: str, device: Device, workers: int, ever: bool) -> None:
        super().__init__(message, device, workers, ever)
        self.message, self.device, self.workers, self.ever = message, device, workers, ever

    def __str__(self) -> str:
        return self.message


def too_large(work: Workload, workers: int, whole: Blocks) -> Shortage:
    needs, total = _devices(workers, work.device), sum(free_devices(whole))
    message = f"The job needs {needs}, and the cluster has {total}."
    if workers <= total:
        message = (
            f"The job needs {needs} in one block (network.placement is require_one_block), "
            f"and the largest block has {capacity(work, whole)}."
        )
    return Shortage(message, work.device, workers, ever=False)


def too_busy(work: Workload, workers: int, free: Blocks, whole: Blocks) -> Shortage:
    count = sum(free_devices(free))
    needs = _devices(workers, work.device)
    has = f"the cluster has {count} of {sum(free_devices(whole))} free"
    if work.spec.network.placement == "require_one_block" and workers > capacity(work, free):
        needs += " in one block"
        has = f"no block has more than {capacity(work, free)} free"
    elif workers <= count:
        has = (
            f"the {count} that are free lack the memory, "
            "or would split a tensor or sequence group across blocks"
        )
    return Shortage(f"The job needs {needs}, and {has}.", work.device, workers, ever=True)


def out_of_memory(search: Search, workers: int) -> SpecError:
    work = search.work
    most = max(host.memory or 0 for hosts in search.blocks.values() for host in hosts)
    room = (
        f"too few GPUs have that (the largest has {_gib(most)} to use)"
        if work.device == "cuda"
        else f"ranks share their host's memory (the largest has {_gib(most)} to use)"
    )
    advice = next(_advice(search, workers), "Use a smaller model, or a shorter data.seq_len.")
    return SpecError.at(
        "parallel",
        f"the job does not fit in memory: on {_devices(workers, work.device)} a rank needs "
        f"about {_gib(search.smallest_peak(workers))}, and {room}. {advice}",
    )


def _advice(search: Search, workers: int) -> Iterator[str]:
    """Settings that fit: in the job's own degrees, then in others, then on a larger cluster."""
    for saving in SAVINGS:
        work, settings = search.work.changed(saving)
        if settings and Search(work, search.fixed, search.blocks).ranked(workers):
            yield f"It fits with {settings}."
    yield from _other_layouts(search.work, search.blocks, enlarged=False)
    if (size := sum(free_devices(search.blocks))) < LARGEST_ADVISED:
        larger = _enlarged(search.blocks, math.ceil(LARGEST_ADVISED / size))
        yield from _other_layouts(search.work, larger, enlarged=True)


def _other_layouts(work: Workload, blocks: Blocks, enlarged: bool) -> Iterator[str]:
    fixed = {} if work.shape.splittable else dict.fromkeys(SPLITS, 1)

    def smallest(saving: Change) -> list[Candidate]:
        return Search(work.changed(saving)[0], fixed, blocks).on_fewest_workers()

    if not smallest(SAVINGS[-1]):  # Then the others, which save less, need no search.
        return
    for saving in SAVINGS:
        if found := smallest(saving):
            degrees = found[0].layout.degrees
            if work.spec.resources.workers:
                saving = saving | {"resources.workers": degrees.workers}
            settings = ", ".join(filter(None, [degrees.as_setting(), work.changed(saving)[1]]))
            nodes = len(found[0].layout.seating.runs)
            where = f", with {nodes} nodes like these" if enlarged else ""
            yield f"It fits on {_devices(degrees.workers, work.device)}{where}, as {settings}."


def _enlarged(blocks: Blocks, times: int) -> Blocks:
    return {
        name: [
            replace(host, node=host.node.model_copy(update={"id": f"{host.node.id}/{copy}"}))
            for copy in range(times)
            for host in hosts
        ]
        for name, hosts in blocks.items()
    }


def _devices(count: int, device: Device) -> str:
    return f"{count} {'GPU' if device == 'cuda' else 'CPU slot'}{'' if count == 1 else 's'}"


def _gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
