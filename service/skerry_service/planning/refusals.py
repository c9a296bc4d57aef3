"""Why a job cannot start, and what would let it."""

from skerry.faults import SkerryError, SpecError
from skerry_service.planning.advice import advice, counted
from skerry_service.planning.blocks import Blocks, free_devices
from skerry_service.planning.hardware import Device
from skerry_service.planning.search import Search, capacity
from skerry_service.planning.workload import Workload


class Shortage(SkerryError):
    """Too few devices are free. `ever` is false if even the idle cluster has too few."""

    def __init__(self, message: str, device: Device, workers: int, ever: bool) -> None:
        super().__init__(message, device, workers, ever)
        self.message, self.device, self.workers, self.ever = message, device, workers, ever

    def __str__(self) -> str:
        return self.message


def too_large(work: Workload, workers: int, whole: Blocks) -> Shortage:
    needs, total = counted(workers, work.device), sum(free_devices(whole))
    message = f"The job needs {needs}, and the cluster has {total}."
    if workers <= total:
        message = (
            f"The job needs {needs} in one block (network.placement is require_one_block), "
            f"and the largest block has {capacity(work, whole)}."
        )
    return Shortage(message, work.device, workers, ever=False)


def too_busy(work: Workload, workers: int, free: Blocks, whole: Blocks) -> Shortage:
    count = sum(free_devices(free))
    needs = counted(workers, work.device)
    has = f"the cluster has {count} of {sum(free_devices(whole))} free"
    if work.spec.network.placement == "require_one_block" and workers > capacity(work, free):
        needs += " in one block"
        has = f"no block has more than {capacity(work, free)} free"
    elif workers <= count:
        has = (
            f"the {count} that are free lack the memory, "
            "or would split a tensor, sequence or expert group across blocks"
        )
    return Shortage(f"The job needs {needs}, and {has}.", work.device, workers, ever=True)


def nothing_fits(work: Workload, fixed: dict[str, int], whole: Blocks, workers: int) -> SkerryError:
    peaks = [Search(each, fixed, whole).smallest_peak(workers) for each in work.settled()]
    if not any(peaks):
        expert = work.spec.parallel.expert
        together = fixed.get("tensor", 1) * fixed.get("sequence", 1) * int(expert)
        message = (
            f"The job needs {counted(workers, work.device)}, of which parallel.expert {expert} "
            f"keeps each {together} in one block, and the cluster's blocks have "
            f"{', '.join(map(str, free_devices(whole)[:8]))}."
        )
        return Shortage(message, work.device, workers, ever=False)
    most = max(host.memory or 0 for hosts in whole.values() for host in hosts)
    room = (
        f"too few GPUs have that (the largest has {_gib(most)} to use)"
        if work.device == "cuda"
        else f"ranks share their host's memory (the largest has {_gib(most)} to use)"
    )
    return SpecError.at(
        "parallel",
        f"the job does not fit in memory: on {counted(workers, work.device)} a rank needs "
        f"about {_gib(min(filter(None, peaks)))}, and {room}. {advice(work, whole, workers)}",
    )


def _gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
