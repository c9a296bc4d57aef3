"""CPUs: gloo, with each group on the interface that NCCL's would use."""

import ctypes
import os

import torch
import torch.distributed as dist

from skerry.plan import Plan
from skerry_worker.runtime.bootstrap.backend import COLLECTIVE_TIMEOUT, Backend, Communicator
from skerry_worker.runtime.comm.gloo import GlooGroup, sever
from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.comm.lanes import Lane, ThreadLane
from skerry_worker.runtime.comm.meter import Meter


class CpuBackend(Backend):
    def __init__(self, plan: Plan, rank: int, socket_interface: str) -> None:
        self.ranks, self.rank, self.socket_interface = plan.ranks, rank, socket_interface
        self.device = torch.device("cpu")
        self.meter = Meter()
        self.group_class: type[Group] = GlooGroup
        torch.set_num_threads(1)  # a slot is a core
        keep_freed_memory()

    def lane(self, name: str) -> Lane:
        return ThreadLane(name)

    def open(self, planned: Communicator) -> dist.ProcessGroup | None:
        fabrics = {rank: self.ranks[rank].block_ifname for rank in planned.ranks}
        on_fabric = not planned.crosses_blocks and planned.network.lower() != "socket"
        fabric = on_fabric and all(fabrics.values()) and fabrics.get(self.rank)
        os.environ["GLOO_SOCKET_IFNAME"] = fabric or self.socket_interface
        return dist.new_group(planned.ranks, COLLECTIVE_TIMEOUT, "gloo")

    def abort(self, groups: list[dist.ProcessGroup]) -> None:
        for group in groups:
            sever(group)


def keep_freed_memory() -> None:
    """By default glibc hands activations back to the kernel, and every step faults them in anew."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, 32 * 2**20)  # the most that it allows
        mallopt(trim_threshold, 2**30)
