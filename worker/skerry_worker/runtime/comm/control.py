"""Small messages between hosts, on gloo whatever the device.

One gloo group connects each rank to every other, and its collectives take a step for each rank.
A tree of small groups gives 1,000 ranks at most 22 connections each, and 8 steps for a sum.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from skerry_worker.runtime.comm.gloo import sever
from skerry_worker.runtime.comm.group import Members

T = TypeVar("T")

FAN_OUT = 8
MAIN, BACKGROUND = 0, 1
"""Tags, which keep two threads' messages apart."""


class _Hosts(Members):
    waiting_in: str | None = None

    @contextmanager
    def blocking(self, operation: str) -> Iterator[None]:
        self.waiting_in = f"{operation} in {self}"
        try:
            with self.failing(operation), record_function(f"{self.kind} {operation}"):
                yield
        finally:
            self.waiting_in = None


class ControlGroup(_Hosts):
    def __init__(self, kind: str, ranks: list[int], index: int) -> None:
        super().__init__(kind, ranks, index)
        self._levels: list[Any] = []
        """The small groups that this member is in, from the leaves. It leads all but the last."""

    def connect(self, store: dist.Store, timeout: timedelta) -> None:
        """All members call this together. Each group's first member goes on to the next level."""
        levels, stride = [], 1
        while stride < self.size and self.index % stride == 0:
            first = self.index - self.index % (stride * FAN_OUT)
            members = range(first, min(self.size, first + stride * FAN_OUT), stride)
            if len(members) > 1:
                own = dist.PrefixStore(f"{self.kind}-{self.ranks[first]}-{stride}", store)
                place = members.index(self.index)
                levels.append(dist.ProcessGroupGloo(own, place, len(members), timeout))
            stride *= FAN_OUT
        self._levels = levels

    def sever(self) -> None:
        for level in self._levels:
            sever(level)

    def barrier(self) -> None:
        self.all_reduce(torch.zeros(1))

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum in place. All get the same bits."""
        with self.blocking("all_reduce"):
            for level in self._levels:
                if level.rank():
                    level.send([tensor], 0, MAIN).wait()
                else:
                    terms = tensor.new_empty(level.size() - 1, *tensor.shape)
                    _wait([level.recv([term], at, MAIN) for at, term in enumerate(terms, 1)])
                    tensor.add_(terms.sum(0))
            self._spread(tensor)

    def gather(self, mine: Any) -> list[Any] | None:
        """Every member's small Python object, on the first member."""
        with self.blocking("gather"):
            return self._collect(mine, MAIN)

    def gather_in_background(self, mine: Any) -> list[Any] | None:
        """The same, for one other thread."""
        with self.failing("gather"):
            return self._collect(mine, BACKGROUND)

    def from_first(self, compute: Callable[[], T]) -> T:
        """The first member computes a small Python object, and all get it."""
        data = _packed(compute() if self.index == 0 else None)
        with self.blocking("broadcast"):
            self._spread(size := torch.tensor([len(data)]))
            self._spread(data.resize_(int(size)))
        return _unpacked(data)

    def decide(self, mine: Any, rule: Callable[[list[Any]], T]) -> T:
        """The first member applies `rule` to every member's small object. All get the result."""
        everyones = self.gather(mine) or []
        return self.from_first(lambda: rule(everyones))

    def gather_objects(self, mine: Any) -> list[Any]:
        """Every member's small Python object, on every member."""
        return self.decide(mine, list)

    def first_fault(self, mine: T | None) -> T | None:
        """Of the members that have one."""
        return self.decide(mine, lambda faults: next(filter(None, faults), None))

    def _collect(self, mine: Any, tag: int) -> list[Any] | None:
        found = [mine]
        for level in self._levels:
            if level.rank():
                data = _packed(found)
                _wait([level.send([part], 0, tag) for part in (torch.tensor([len(data)]), data)])
                return None
            sizes = torch.empty(level.size() - 1, 1, dtype=torch.long)
            _wait([level.recv([size], at, tag) for at, size in enumerate(sizes, 1)])
            parts = [torch.empty(int(size), dtype=torch.uint8) for size in sizes]
            _wait([level.recv([part], at, tag) for at, part in enumerate(parts, 1)])
            found += [item for part in parts for item in _unpacked(part)]
        return found

    def _spread(self, tensor: Tensor) -> None:
        for level in reversed(self._levels):
            if level.rank():
                level.recv([tensor], 0, MAIN).wait()
            else:
                _wait([level.send([tensor], at, MAIN) for at in range(1, level.size())])


class Leaders(_Hosts):
    """Each cohort's first rank. They send to each other directly, so that any number of messages
    can be under way, however long a round trip takes."""

    _backend: Any = None

    def connect(self, store: dist.Store, timeout: timedelta) -> None:
        if self.size > 1:
            own = dist.PrefixStore(self.kind, store)
            self._backend = dist.ProcessGroupGloo(own, self.index, self.size, timeout)

    def sever(self) -> None:
        if self._backend:
            sever(self._backend)

    def start_all_gather(self, mine: Tensor) -> Callable[[], Tensor]:
        """Returns what waits for all members' tensors, in a stack. Any thread may call that."""
        everyones, works = torch.stack([mine] * self.size), []
        with self.failing("all_gather"):
            for peer in set(range(self.size)) - {self.index}:
                works.append(self._backend.recv([everyones[peer]], peer, MAIN))
                works.append(self._backend.send([mine], peer, MAIN))

        def arrival() -> Tensor:
            with self.failing("all_gather"):
                _wait(works)
            return everyones

        return arrival


def _wait(works: list[Any]) -> None:
    for work in works:
        work.wait()


def _packed(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8).clone()


def _unpacked(data: Tensor) -> Any:
    return pickle.loads(data.numpy().data)
