"""One rank's mesh with no other rank there. Its collectives return at once."""

from typing import Any

import torch
import torch.distributed as dist

from skerry.plan import Plan
from skerry.spec.sections import NetworkSpec
from skerry_worker.runtime.bootstrap.backend import Backend
from skerry_worker.runtime.bootstrap.communicators import Communicator
from skerry_worker.runtime.bootstrap.mesh import Mesh
from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.comm.lanes import Lane, Task, Ticket
from skerry_worker.runtime.comm.meter import Meter


class _Done:
    """A process group, a lane, and their work."""

    def submit(self, task: Task, after: Ticket | None = None) -> Ticket:
        if ending := task():
            ending()
        return self

    def drain(self) -> None:
        """Its tasks have run."""

    def wait(self) -> None:
        """It is done."""

    def __getattr__(self, collective: str) -> Any:
        return lambda *_, **__: self


class MetaBackend:
    def __init__(self) -> None:
        self.device = torch.device("meta")
        self.meter = Meter()
        self.group_class = Group

    def lane(self, name: str) -> Lane:
        return _Done()

    def open(self, planned: Communicator) -> Any:
        return _Done()

    def confirm(self, planned: Communicator) -> None:
        """There is no network."""

    def abort(self, groups: list[dist.ProcessGroup]) -> None:
        """Nothing waits."""

    def synchronize(self) -> None:
        """Nothing is queued."""

    def has_failed(self, group: dist.ProcessGroup) -> bool:
        return False

    def peak_memory(self) -> int:
        return 0


class LoneMesh(Mesh):
    def __init__(self, plan: Plan, network: NetworkSpec, rank: int, backend: Backend) -> None:
        self.backend = backend
        super().__init__(plan, network, rank, dist.HashStore())
        for planned, group in self.groups.items():
            group.backend = backend.open(planned)
        self._connected = True

    def _choose_backend(self) -> Backend:
        return self.backend
