"""What NCCL's groups do beyond the backend's own collectives."""

from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from skerry_worker.runtime.comm.group import Group, Pending


class NcclGroup(Group):
    def _start_all_reduce(self, tensor: Tensor) -> Pending:
        """A tensor group's must take its SMs before the product beside it takes them all.

        Of two kernels that wait for one event, the one in the event's own stream starts first. So
        the compute waits for an event right in front of the all-reduce. The usual way,
        CUDA_DEVICE_MAX_CONNECTIONS=1, would put the slow link into one queue with the compute.
        """
        if self.in_background:
            return super()._start_all_reduce(tensor)
        compute, stream = torch.cuda.current_stream(), self._stream
        stream.wait_stream(compute)
        compute.wait_event(stream.record_event())
        with torch.cuda.stream(stream):  # torch runs a blocking collective on the current stream
            dist.all_reduce(tensor, group=self.backend)
        return Pending(self, "all_reduce", [stream.record_event()])

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(priority=-1)
