"""GPUs: an NCCL communicator for each group, on the network that the plan gives it."""

import json
import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _abort_process_group

from skerry_worker.bootstrap.backend import COLLECTIVE_TIMEOUT
from skerry_worker.bootstrap.nccl_log import NcclLog
from skerry_worker.comm.group import Group
from skerry_worker.comm.lanes import Lane, StreamLane
from skerry_worker.comm.meter import CudaMeter, Meter
from skerry_worker.errors import InputError


def nccl_options(network: str) -> Any:
    """Fresh for each group: torch writes the group's ranks into them."""
    options: Any = dist.ProcessGroupNCCL.Options()
    options.is_high_priority_stream = True
    if network != "auto":
        options.config.net_name = network
    return options


class CudaBackend:
    def __init__(self, plan: dict[str, Any], rank: int) -> None:
        me = plan["ranks"][rank]
        self.node = me["node"]
        if not (dist.is_nccl_available() and torch.cuda.is_available()):
            message = (
                f"torch {torch.__version__} on {self.node} can use no GPU. Install a CUDA build "
                "of torch and a driver there, or write cpu."
            )
            raise InputError("resources.device", message)
        self.log = NcclLog(os.environ)
        neighbours = [other["rank"] for other in plan["ranks"] if other["node_id"] == me["node_id"]]
        self.device = torch.device("cuda", neighbours.index(rank))
        self.meter: Meter = CudaMeter()
        self.group_class = Group
        torch.cuda.set_device(self.device)

    def lane(self, name: str) -> Lane:
        return StreamLane(self.device)

    def open(self, group: dict[str, Any]) -> dist.ProcessGroup | None:
        torch.cuda.set_device(self.device)  # each thread has a current device of its own
        return dist.new_group(
            group["ranks"],
            COLLECTIVE_TIMEOUT,
            "nccl",
            pg_options=nccl_options(group["network"]),
            device_id=self.device,
        )

    def confirm(self, group: dict[str, Any]) -> None:
        torch.cuda.synchronize(self.device)
        self.log.check(group, self.node)

    def abort(self, groups: list[dist.ProcessGroup]) -> None:
        if groups:
            # One by one, an abort can wait for the next. Torch groups them only in an NCCL world.
            backend: Any = groups[0]._get_backend(self.device)
            backend._group_start()
            _abort_process_group()
            backend._group_end()

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def has_failed(self, group: dist.ProcessGroup) -> bool:
        backend: Any = group._get_backend(self.device)
        return backend.get_error() != torch._C._distributed_c10d.ErrorType.SUCCESS

    def unfinished(self) -> dict[str, str]:
        """From PyTorch's flight recorder."""
        c10d: Any = torch._C._distributed_c10d
        dump = json.loads(c10d._dump_nccl_trace_json(includeCollectives=True, onlyActive=True))
        active = reversed(dump.get("entries", []))
        return {e["process_group"][0]: e["profiling_name"].removeprefix("nccl:") for e in active}

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)
