"""A group of ranks and its collectives. In a group of one, each does nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from skerry.rules.ranges import share
from skerry_worker.errors import PeerError, is_out_of_memory
from skerry_worker.runtime.comm.meter import Meter

# Torch 2.13 deprecates the names that 2.11 has.
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)

Message = tuple[int, Tensor]
"""A peer's index in the group, and what goes to it or the buffer for what comes from it."""


@dataclass
class Pending:
    """Communication under way. `wait` may be called again at no cost."""

    group: "Group"
    operation: str
    works: list[Any] = field(default_factory=list)
    then: Callable[[], object] | None = None

    def wait(self) -> None:
        works, self.works = self.works, []
        if works:
            with self.group.blocking(self.operation):
                for work in works:
                    work.wait()
                if self.then:
                    self.then()


class Members:
    """Some ranks, of which this one is at `index`."""

    def __init__(self, kind: str, ranks: list[int], index: int) -> None:
        self.kind = kind
        self.ranks = ranks
        self.index = index
        self.size = len(ranks)

    def __str__(self) -> str:
        shown = self.ranks if self.size <= 8 else [*self.ranks[:3], "...", self.ranks[-1]]
        return f"the {self.kind} group of ranks {', '.join(map(str, shown))}"

    @contextmanager
    def failing(self, operation: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise PeerError(f"{operation} failed in {self}: {error}") from error


class Group(Members):
    """Runs on the backend's own collectives, which is the fast way with NCCL."""

    def __init__(
        self, kind: str, ranks: list[int], index: int, blocks: list[str], meter: Meter
    ) -> None:
        super().__init__(kind, ranks, index)
        self.crosses_blocks = len(set(blocks)) > 1
        self.meter = meter
        self.backend: Any = None
        """The torch process group, once the mesh has connected."""
        self.in_background = False
        """Whether a lane does this group's waiting, so that the compute does not."""
        self._far = [block != blocks[index] for block in blocks]
        self._peers = [peer for peer in range(self.size) if peer != index]

    def share_memory(self) -> None:
        """All members call this if they are on one host. NCCL finds that out by itself."""

    def abandon(self) -> None:
        """After the backend's abort, end the waits that it has missed. NCCL's misses none."""

    def parts(self, flat: Tensor) -> list[Tensor]:
        """Each member's run of a flat tensor."""
        return [flat[share(len(flat), member, self.size)] for member in range(self.size)]

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum in place."""
        if self.size > 1:
            self._count_ring(2 * tensor.nbytes)
            with self.blocking("all_reduce"):
                dist.all_reduce(tensor, group=self.backend)

    def start_all_reduce(self, tensor: Tensor) -> Pending:
        if self.size == 1:
            return Pending(self, "all_reduce")
        self._count_ring(2 * tensor.nbytes)
        with self.failing("all_reduce"):
            return self._start_all_reduce(tensor)

    def broadcast(self, tensor: Tensor) -> None:
        """From the first member."""
        if self.size == 1:
            return
        if self.index == 0:
            self._count([(peer, tensor) for peer in self._peers])
        with self.blocking("broadcast"):
            dist.broadcast(tensor, group=self.backend, group_src=0)

    def reduce_scatter(self, flat: Tensor) -> None:
        """Leave the sum in this member's part. The other parts are then undefined."""
        if self.size == 1:
            return
        parts = self.parts(flat)
        self._count_ring(flat.nbytes)
        with self.blocking("reduce_scatter"):
            if len(flat) % self.size:
                for owner, part in enumerate(parts):
                    dist.reduce(part, group=self.backend, group_dst=owner)
            else:
                _reduce_scatter(parts[self.index], flat, group=self.backend)

    def all_gather(self, flat: Tensor) -> None:
        """Fill the other members' parts."""
        if self.size == 1:
            return
        parts = self.parts(flat)
        self._count_ring(flat.nbytes)
        with self.blocking("all_gather"):
            if len(flat) % self.size:
                for owner, part in enumerate(parts):
                    dist.broadcast(part, group=self.backend, group_src=owner)
            else:
                _all_gather(flat, parts[self.index], group=self.backend)

    def start_reduce_scatter(self, flat: Tensor) -> Pending:
        """For a lane, like the next two. A stream need not wait, so only gloo leaves any to do."""
        self.reduce_scatter(flat)
        return Pending(self, "reduce_scatter")

    def start_all_gather(self, flat: Tensor) -> Pending:
        self.all_gather(flat)
        return Pending(self, "all_gather")

    def start_all_to_all(self, rows: Tensor, received: Tensor) -> Pending:
        """This member's own row of `received` is undefined."""
        self.all_to_all(rows, received)
        return Pending(self, "all_to_all")

    def all_to_all(self, rows: Tensor, received: Tensor | None = None) -> Tensor:
        """Send row i to member i. Row i of the result is from member i."""
        received = torch.empty_like(rows) if received is None else received
        self._count([(peer, rows[peer]) for peer in self._peers])
        with self.blocking("all_to_all"):
            dist.all_to_all_single(received, rows, group=self.backend)
        return received

    def all_to_all_uneven(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Member i gets the next `sent[i]` rows, and gives the result's next `received[i]`."""
        if self.size == 1:
            return rows
        result, parts = rows.new_empty(sum(received), *rows.shape[1:]), rows.split(sent)
        self._count([(peer, parts[peer]) for peer in self._peers])
        with self.blocking("all_to_all"):
            dist.all_to_all_single(result, rows, received, sent, group=self.backend)
        return result

    def gather_objects(self, mine: Any) -> list[Any]:
        """Every member's small Python object."""
        everyones = [mine] * self.size
        if self.size > 1:
            with self.blocking("all_gather"):
                dist.all_gather_object(everyones, mine, group=self.backend)
        return everyones

    def exchange(
        self, sends: Sequence[Message], receives: Sequence[Message], operation: str = "exchange"
    ) -> Pending:
        """Start messages. Those between two members match in the order of their starts.

        NCCL runs a group's one after another, so there two members must not both send.
        """
        self._count(sends)
        with self.failing(operation):
            return Pending(self, operation, self._start(sends, receives))

    @contextmanager
    def blocking(self, operation: str) -> Iterator[None]:
        collective = f"{operation} in {self}"
        metered = (
            self.meter.beside(collective)
            if self.in_background
            else self.meter.during("waiting", collective, self.crosses_blocks)
        )
        with self.failing(operation), metered, self.meter.label(f"{self.kind} {operation}"):
            yield

    def _start_all_reduce(self, tensor: Tensor) -> Pending:
        work = dist.all_reduce(tensor, group=self.backend, async_op=True)
        return Pending(self, "all_reduce", [work])

    def _start(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[Any]:
        return [self.backend.recv([tensor], peer, 0) for peer, tensor in receives] + [
            self.backend.send([tensor], peer, 0) for peer, tensor in sends
        ]

    def _count(self, sends: Sequence[Message]) -> None:
        for peer, tensor in sends:
            self.meter.sent(tensor.nbytes, self._far[peer])

    def _count_ring(self, size: int) -> None:
        successor = (self.index + 1) % self.size
        self.meter.sent(size * (self.size - 1) // self.size, self._far[successor])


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
