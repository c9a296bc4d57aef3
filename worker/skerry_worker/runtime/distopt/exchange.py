"""What crosses the link between blocks, and when. All traffic of the twin groups starts here."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from skerry.rules.ranges import width
from skerry.rules.replicas import WireType
from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.comm.lanes import Task, Ticket, Tickets
from skerry_worker.runtime.distopt.buckets import Bucket
from skerry_worker.runtime.distopt.narrow import NarrowChange, NarrowSum
from skerry_worker.runtime.distopt.replicas import Collective, on_wire


class Exchange(Protocol):
    """Every replica makes the same calls. Each start returns what to wait for, if anything."""

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest that holds the gradients exactly, once they have crossed."""

    @property
    def crosses(self) -> bool:
        """Whether twins end a step with the same gradient."""

    def prepare(self, buckets: Sequence[Bucket]) -> None:
        """Once, when they have their states."""

    def start_gradients(self, bucket: Bucket, after: Ticket | None) -> Ticket | None:
        """The block's sum is in this rank's shard of `bucket.grad`. Leave there what to apply.

        This changes nothing that lasts, since the step may be skipped or done again.
        """

    def start_values(self, bucket: Bucket, wire: torch.dtype) -> Ticket | None:
        """That was applied to the masters. Bring this rank's shard of the values up to them."""

    def restore_values(self, bucket: Bucket, wire: torch.dtype) -> Ticket | None:
        """Make that shard what it was after the last update."""

    def carried(self) -> dict[str, Tensor]:
        """What this rank must have again, besides the optimizer's state, to repeat a run."""

    def resident(self) -> Iterator[Tensor]:
        """What takes memory between steps."""


@dataclass(frozen=True)
class ExactExchange:
    """Every gradient crosses at every step, so blocks compute what one process would."""

    dtype: torch.dtype
    divides_state: bool
    """Whether twins each update a part of their shard, and then send that."""
    crosses = True

    def prepare(self, buckets: Sequence[Bucket]) -> None:
        """It keeps nothing."""

    def start_gradients(self, bucket: Bucket, after: Ticket | None) -> Ticket | None:
        def summing(group: Group) -> Collective:
            return group.start_reduce_scatter if self.divides_state else group.start_all_reduce

        return _start(bucket, _whole(summing, bucket, bucket.grad_at, self.dtype), after)

    def start_values(self, bucket: Bucket, wire: torch.dtype) -> Ticket | None:
        bucket.round_masters(wire)
        return _gather_values(bucket, wire) if self.divides_state else None

    restore_values = start_values

    def carried(self) -> dict[str, Tensor]:
        return {}

    def resident(self) -> Iterator[Tensor]:
        return iter(())


@dataclass(frozen=True)
class NoExchange(ExactExchange):
    """No gradient crosses, so each block follows its own. `merges.py` brings them together."""

    divides_state: bool = False
    crosses = False

    def start_gradients(self, bucket: Bucket, after: Ticket | None) -> Ticket | None:
        return after


class NarrowExchange:
    """Every gradient crosses at every step in int8 or int4, with the last step's rounding error.

    Where twins divide the state, the weights' change comes back in that type too. The values then
    lag the masters by its rounding, and the next change makes that up.
    """

    dtype, crosses = torch.float32, True

    def __init__(self, wire: WireType, divides_state: bool) -> None:
        self.wire, self.divides_state = wire, divides_state
        self._sums: dict[Bucket, list[NarrowSum]] = {}
        self._changes: dict[Bucket, list[NarrowChange]] = {}
        self._values_lag = torch.zeros(1, dtype=torch.int8)
        """Set by an update, and by a checkpoint that has the values. It stays on the host."""

    def prepare(self, buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            segments = [
                (g, width(run), self.wire, bucket.grad.device) for g, run in bucket.segments
            ]
            self._sums[bucket] = [NarrowSum(*s, scatter=self.divides_state) for s in segments]
            if segments and self.divides_state:
                self._changes[bucket] = [NarrowChange(*segment) for segment in segments]

    def start_gradients(self, bucket: Bucket, after: Ticket | None) -> Ticket | None:
        sums = zip(self._sums[bucket], bucket.segments, strict=True)
        return _start(
            bucket, (partial(s.start, bucket.grad_at(run)) for s, (_, run) in sums), after
        )

    def start_values(self, bucket: Bucket, wire: torch.dtype) -> Ticket | None:
        for narrow_sum in self._sums[bucket]:
            narrow_sum.commit()
        if bucket not in self._changes:
            bucket.round_masters(wire)
            return None
        self._values_lag.fill_(1)
        masters, tasks = iter(bucket.states), []
        for change, (twins, run) in zip(self._changes[bucket], bucket.segments, strict=True):
            values = bucket.values_at(run)
            if len(twins.parts(values)[twins.index]):
                change.follow(values, next(masters).master, wire)
            tasks.append(partial(change.start, values, wire))
        return _start(bucket, tasks, after=None)

    def restore_values(self, bucket: Bucket, wire: torch.dtype) -> Ticket | None:
        if not (bucket in self._changes and self._values_lag):
            bucket.round_masters(wire)
        return _gather_values(bucket, wire) if self.divides_state else None

    def carried(self) -> dict[str, Tensor]:
        found = {"values_lag": self._values_lag} if self._changes else {}
        for number, (bucket, sums) in enumerate(self._sums.items()):
            found |= {f"errors.{number}.{at}": s.errors for at, s in enumerate(sums)}
            for at, state in enumerate(bucket.states if bucket in self._changes else ()):
                found[f"values.{number}.{at}"] = bucket.values_at(state.run)
        return found

    def resident(self) -> Iterator[Tensor]:
        for sums in self._sums.values():
            yield from (errors for s in sums for errors in (s.errors, s.next_errors))
        for changes in self._changes.values():
            yield from (change.packed for change in changes)


def _gather_values(bucket: Bucket, wire: torch.dtype) -> Ticket | None:
    tasks = _whole(lambda group: group.start_all_gather, bucket, bucket.values_at, wire)
    return _start(bucket, tasks, after=None)


def _whole(
    of: Callable[[Group], Collective],
    bucket: Bucket,
    part: Callable[[slice], Tensor],
    wire: torch.dtype,
) -> list[Task]:
    return [partial(on_wire, of(twins), part(run), wire) for twins, run in bucket.segments]


def _start(bucket: Bucket, tasks: Iterable[Task], after: Ticket | None) -> Ticket | None:
    tickets = [bucket.replicas.cross_block.submit(task, after) for task in tasks]
    return Tickets(tickets) if tickets else after
