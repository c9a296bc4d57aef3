"""Parameters laid end to end in flat buffers, which are cut into buckets."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from skerry.rules.ranges import ceil_div, overlap, shifted, width
from skerry.rules.replicas import ALIGNMENT
from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.comm.lanes import Ticket
from skerry_worker.runtime.distopt.replicas import Replicas

Hook = Callable[[Tensor], None]


@dataclass(frozen=True)
class Sharing:
    """Which other ranks hold some parameters: their replicas, and any with copies of another kind.

    Such parameters get buckets of their own, so that shards line up on all those ranks and a hook
    can reconcile a shard with its counterparts.
    """

    replicas: Replicas
    counted: bool = True
    """Whether this copy is the one that counts towards the gradient norm."""
    on_gradient: Hook | None = None
    on_value: Hook | None = None
    on_moment: Hook | None = None
    layer: nn.Module | None = None
    """Where replicas divide the values and gradients too: the module for which they are whole."""


@dataclass(frozen=True)
class State:
    """What AdamW keeps, in fp32, for a run of a bucket or of a flattened parameter."""

    run: slice
    master: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor

    def within(self, run: slice) -> "State":
        part = shifted(run, -self.run.start)
        return State(run, self.master[part], self.exp_avg[part], self.exp_avg_sq[part])


@dataclass(eq=False)
class Bucket:
    length: int
    held: slice
    """The run that `values` and `grad` cover: all of it, or only this rank's shard."""
    values: Tensor
    grad: Tensor
    sharing: Sharing
    decays: bool
    members: dict[nn.Parameter, slice] = field(default_factory=dict)
    """Where each parameter lies, from the bucket's start. It may begin before and end after."""
    states: list[State] = field(default_factory=list)
    separate_master: bool = False
    missing: int = 0
    """Members whose gradient is not final yet."""
    ticket: Ticket | None = None

    @property
    def replicas(self) -> Replicas:
        return self.sharing.replicas

    @property
    def is_sharded(self) -> bool:
        return self.sharing.layer is not None

    @cached_property
    def segments(self) -> list[tuple[Group, slice]]:
        return self.replicas.segments(self.length)

    def round_masters(self, wire: torch.dtype) -> None:
        """Into the values, by way of `wire`, so that the owner has what others get."""
        for state in self.states if self.separate_master else ():
            exact = wire == self.values.dtype
            self.values_at(state.run).copy_(state.master if exact else state.master.to(wire))

    def values_at(self, run: slice) -> Tensor:
        return self.values[shifted(run, -self.held.start)]

    def grad_at(self, run: slice) -> Tensor:
        return self.grad[shifted(run, -self.held.start)]

    def part_of(self, parameter: nn.Parameter, run: slice) -> slice:
        """The run of the flattened parameter that lies in this run of the bucket."""
        place = self.members[parameter]
        return shifted(overlap(place, run), -place.start)

    def values_of(self, parameter: nn.Parameter) -> Iterator[tuple[slice, Tensor]]:
        """The run of the flattened parameter that is held here, if any is."""
        if width(common := overlap(self.members[parameter], self.held)):
            yield self.part_of(parameter, common), self.values_at(common)

    def states_of(self, parameter: nn.Parameter) -> Iterator[State]:
        for state in self.states:
            if width(common := overlap(self.members[parameter], state.run)):
                yield replace(state.within(common), run=self.part_of(parameter, common))


@dataclass(eq=False)
class Flat:
    """Parameters of one kind, which point into `values`."""

    sharing: Sharing
    places: dict[nn.Parameter, slice]
    values: Tensor
    """Of a sharded layer, it has memory only while that is gathered."""
    buckets: list[tuple[slice, Bucket]] = field(default_factory=list)

    def allocate(self) -> None:
        """In the same storage as before, so that views that autograd has saved are whole too."""
        if not self.values.untyped_storage().nbytes():
            self.values.untyped_storage().resize_(self.values.nbytes)
        for parameter, place in self.places.items():
            parameter.data = self.values[place].view(parameter.shape)

    def release(self) -> None:
        """A parameter then reads as NaN. Left in the empty storage, it would crash its reader."""
        for parameter in self.places:
            parameter.data = self._absent.expand(parameter.shape)
        self.values.untyped_storage().resize_(0)

    @cached_property
    def _absent(self) -> Tensor:
        return self.values.new_full((), torch.nan)

    def new_gradients(self) -> Tensor:
        """Zeros, into which each parameter's `.grad` then points."""
        grad = torch.zeros(len(self.values), dtype=torch.float32, device=self.values.device)
        for parameter, place in self.places.items():
            parameter.grad = grad[place].view(parameter.shape)
        return grad


def make_flats(
    parameters: Mapping[nn.Parameter, Sharing], cap: int, dtype: torch.dtype, device: torch.device
) -> list[Flat]:
    """The parameters all train, or are all frozen and sharded."""
    kinds: dict[tuple[Sharing, bool], list[nn.Parameter]] = {}
    for parameter, sharing in parameters.items():
        kinds.setdefault((sharing, parameter.ndim >= 2), []).append(parameter)
    flats = []
    for (sharing, decays), members in kinds.items():
        granule, places, end = sharing.replicas.granule, {}, 0
        for parameter in members:
            start = _round_up(end, ALIGNMENT)
            end = start + parameter.numel()
            places[parameter] = slice(start, end)
        values = torch.zeros(_round_up(end, granule), dtype=dtype, device=device)
        flats.append(flat := Flat(sharing, places, values))
        flat.allocate()
        for parameter in members:
            if parameter.requires_grad:
                parameter.grad_dtype = torch.float32
        _cut(flat, max(granule, cap // granule * granule), decays, members[0].requires_grad)
    return flats


def buckets_by_parameter(flats: Iterable[Flat]) -> dict[nn.Parameter, list[Bucket]]:
    found: dict[nn.Parameter, list[Bucket]] = {}
    for flat in flats:
        found |= {parameter: [] for parameter in flat.places}
        for _, bucket in flat.buckets:
            for parameter in bucket.members:
                found[parameter].append(bucket)
    return found


def _cut(flat: Flat, cap: int, decays: bool, trains: bool) -> None:
    sharing, whole = flat.sharing, flat.values
    runs = [slice(at, min(at + cap, len(whole))) for at in range(0, len(whole), cap)]
    if sharing.layer is None:
        grad = flat.new_gradients()
        parts = [(slice(0, width(run)), whole[run], grad[run]) for run in runs]
    else:
        flat.release()
        shards = [sharing.replicas.owned(width(run), "block")[0] for run in runs]
        parts = [
            (s, whole.new_zeros(width(s)), whole.new_zeros(width(s) * trains, dtype=torch.float32))
            for s in shards
        ]
    cut = [
        Bucket(width(run), *part, sharing, decays) for run, part in zip(runs, parts, strict=True)
    ]
    for parameter, place in flat.places.items():
        for number in range(place.start // cap, (place.stop - 1) // cap + 1):
            cut[number].members[parameter] = shifted(place, -number * cap)
    flat.buckets = [(run, bucket) for run, bucket in zip(runs, cut, strict=True) if bucket.members]


def _round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple
