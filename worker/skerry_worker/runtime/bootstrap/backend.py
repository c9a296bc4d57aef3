"""What differs between gloo on CPUs and NCCL on GPUs."""

from datetime import timedelta
from typing import Protocol

import torch
import torch.distributed as dist

from skerry_worker.runtime.bootstrap.communicators import Communicator
from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.comm.lanes import Lane
from skerry_worker.runtime.comm.meter import Meter

# Long, because one rank may download a large model while the others wait.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)


class Backend(Protocol):
    device: torch.device
    meter: Meter
    group_class: type[Group]

    def lane(self, name: str) -> Lane: ...

    def open(self, planned: Communicator) -> dist.ProcessGroup | None:
        """Every rank calls this for each of the job's communicators, in order."""

    def confirm(self, planned: Communicator) -> str | None:
        """Wait for a warm-up, and raise if it took another network. Returns any warning."""

    def abort(self, groups: list[dist.ProcessGroup]) -> None:
        """Fail whatever waits in these groups. Any thread may call it."""

    def synchronize(self) -> None:
        """Wait for the compute that has been queued."""

    def has_failed(self, group: dist.ProcessGroup) -> bool:
        """Whether a collective may have ended on wrong values, without raising."""

    def peak_memory(self) -> int: ...
