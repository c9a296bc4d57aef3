"""Parameters laid end to end in flat buffers, which are cut into buckets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from skerry.rules.ranges import ceil_div, overlap, shifted, width
from skerry.rules.replicas import ALIGNMENT
from skerry_worker.runtime.comm.lanes import Ticket

Hook = Callable[[Tensor], None]


@dataclass(frozen=True)
class Sharing:
    """How some parameters relate to copies of them on ranks that are not their replicas.

    Such parameters get buckets of their own, so that shards line up on all those ranks and a hook
    can reconcile a shard with its counterparts.
    """

    counted: bool = True
    """Whether this copy is the one that counts towards the gradient norm."""
    on_gradient: Hook | None = None
    on_value: Hook | None = None
    on_moment: Hook | None = None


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
    values: Tensor
    grad: Tensor
    sharing: Sharing
    decays: bool
    members: dict[nn.Parameter, slice]
    """Where each parameter lies, from the bucket's start. It may begin before and end after."""
    states: list[State] = field(default_factory=list)
    missing: int = 0
    """Members whose gradient is not final yet."""
    ticket: Ticket | None = None

    def states_of(self, parameter: nn.Parameter) -> Iterator[State]:
        place = self.members[parameter]
        for state in self.states:
            if width(common := overlap(place, state.run)):
                yield replace(state.within(common), run=shifted(common, -place.start))


def make_buckets(
    parameters: Sequence[tuple[nn.Parameter, Sharing]],
    cap: int,
    granule: int,
    dtype: torch.dtype,
    device: torch.device,
) -> list[Bucket]:
    """Point each parameter and its gradient into flat buffers. Buckets come in order of use."""
    kinds: dict[tuple[Sharing, bool], list[nn.Parameter]] = {}
    for parameter, sharing in parameters:
        kinds.setdefault((sharing, parameter.ndim >= 2), []).append(parameter)
    cap = max(granule, cap // granule * granule)
    buckets = []
    for (sharing, decays), members in kinds.items():
        places, end = {}, 0
        for parameter in members:
            start = _round_up(end, ALIGNMENT)
            end = start + parameter.numel()
            places[parameter] = slice(start, end)
        values = torch.zeros(_round_up(end, granule), dtype=dtype, device=device)
        grad = torch.zeros(len(values), dtype=torch.float32, device=device)
        cut = [
            Bucket(values[at : at + cap], grad[at : at + cap], sharing, decays, {})
            for at in range(0, len(values), cap)
        ]
        for parameter, place in places.items():
            parameter.data = values[place].view(parameter.shape)
            parameter.grad_dtype = torch.float32
            parameter.grad = grad[place].view(parameter.shape)
            for number in range(place.start // cap, (place.stop - 1) // cap + 1):
                cut[number].members[parameter] = shifted(place, -number * cap)
        buckets += [bucket for bucket in cut if bucket.members]
    position = {parameter: number for number, (parameter, _) in enumerate(parameters)}
    # A bucket of norms and biases spans the layers, so it is needed first and finished last.
    return sorted(buckets, key=lambda bucket: (bucket.decays, position[next(iter(bucket.members))]))


def _round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple
