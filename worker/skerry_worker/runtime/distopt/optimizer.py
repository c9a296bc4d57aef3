"""AdamW whose state is divided among replicas, with its traffic hidden under the compute."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.optim.adamw import adamw

from skerry_worker.runtime.comm.lanes import Ticket
from skerry_worker.runtime.distopt.buckets import Bucket, Sharing, State, make_buckets
from skerry_worker.runtime.distopt.replicas import Replicas, Sharding
from skerry_worker.runtime.ranges import width


@dataclass(frozen=True)
class Settings:
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    overlap_grad_sync: bool
    overlap_param_sync: bool
    bucket_cap_mb: float
    shard: Sharding
    dtype: torch.dtype
    grad_sync_dtype: torch.dtype
    param_sync_dtype: torch.dtype
    cross_block_dtype: torch.dtype


class DistributedAdamW:
    """A step is: backward passes, `finish_gradients`, `update` unless it is skipped, `end_step`.

    Gradients are sums. The caller scales them once, in `update`.
    """

    def __init__(
        self,
        parameters: Sequence[tuple[nn.Parameter, Sharing]],
        settings: Settings,
        replicas: Replicas,
        device: torch.device,
    ) -> None:
        """`parameters` are in the order of their use. Give each its value with `load`."""
        self.settings = settings
        self.replicas = replicas
        self.device = device
        self.updates = 0
        self.reader: Ticket | None = None
        """A task that reads the state beside the compute. The next update waits for it."""
        cap = int(settings.bucket_cap_mb * 2**20) // 4
        self.buckets = make_buckets(parameters, cap, replicas.granule, settings.dtype, device)
        self._buckets_of: dict[nn.Parameter, list[Bucket]] = {p: [] for p, _ in parameters}
        self._separate_master = torch.bfloat16 in (settings.dtype, settings.param_sync_dtype)
        # A reduced gradient is exact in this type, so gathering it rounds no replica's differently.
        self._last_wire = settings.cross_block_dtype if replicas.twins else settings.grad_sync_dtype
        for bucket in self.buckets:
            runs = replicas.owned(len(bucket.values), settings.shard)
            bucket.states = [self._new_state(bucket, run) for run in runs if width(run)]
            for parameter in bucket.members:
                self._buckets_of[parameter].append(bucket)
        # Hooks on these nodes also fire for a layer that added its gradient in place.
        self._accumulators = {p: get_gradient_edge(p).node for p in self._buckets_of}
        for parameter, node in self._accumulators.items():
            node.register_hook(partial(self._gradient_is_final, parameter))
        self._in_last_backward = False
        self._rearm()

    def load(self, parameter: nn.Parameter, value: Tensor) -> None:
        """Start a parameter afresh, with its master copy at the full precision of `value`."""
        parameter.data.copy_(value)
        flat = value.reshape(-1) if self._separate_master else parameter.data.view(-1)
        for state in self.states_of(parameter):
            state.master.copy_(flat[state.run])
            state.exp_avg.zero_()
            state.exp_avg_sq.zero_()

    def states_of(self, parameter: nn.Parameter) -> Iterator[State]:
        for bucket in self._buckets_of[parameter]:
            yield from bucket.states_of(parameter)

    @contextmanager
    def last_backward(self) -> Iterator[None]:
        """Gradients that are computed in here are final, so their buckets can leave at once."""
        self._in_last_backward = self.settings.overlap_grad_sync
        try:
            yield
        finally:
            self._in_last_backward = False

    def finish_gradients(self) -> Tensor:
        """Complete the reduction. Returns this rank's share of the squared gradient norm."""
        while self._unsent:
            self._start_reduce(self._unsent.pop())
        if self.settings.shard == "none":
            for bucket in reversed(self.buckets):
                bucket.ticket = self.replicas.start_gather(
                    bucket.grad, "block", self._last_wire, after=bucket.ticket
                )
        squares = []
        for bucket in reversed(self.buckets):
            self._wait(bucket)
            if bucket.sharing.on_gradient:
                for state in bucket.states:
                    bucket.sharing.on_gradient(bucket.grad[state.run])
            if bucket.sharing.counted:  # `all` is the division in which no replicas overlap
                runs = self.replicas.owned(len(bucket.grad), "all")
                squares += [bucket.grad[run].dot(bucket.grad[run]) for run in runs]
        return torch.stack(squares).double().sum() if squares else torch.zeros(())

    def update(self, lr: float, grad_scale: float) -> None:
        """Apply the gradients times `grad_scale`. Each bucket is gathered as the next updates."""
        if reader := self.reader:
            self.reader = None
            reader.wait()
        divisor = torch.full((), 1 / grad_scale, device=self.device)
        for bucket in self.buckets:
            for state in bucket.states:
                self._update(bucket, state, lr, divisor)
            self._start_gather(bucket)
        self.updates += 1

    def end_step(self) -> None:
        self._discard_gradients()
        if not self.settings.overlap_param_sync:
            self.finish_parameters()

    def wait_for(self, parameters: Iterable[nn.Parameter]) -> None:
        """Call before using these parameters: their gather may be under way."""
        for parameter in parameters:
            for bucket in self._buckets_of[parameter]:
                self._wait(bucket)

    def finish_parameters(self) -> None:
        for bucket in self.buckets:
            self._wait(bucket)

    def restore_parameters(self) -> None:
        """Rebuild the parameters from the master shards, forgetting any step under way."""
        self._discard_gradients()
        for bucket in self.buckets:
            self._start_gather(bucket)
        self.finish_parameters()

    def free_gradients(self) -> None:
        """Training is over."""
        self.finish_parameters()
        for parameter in self._buckets_of:
            parameter.grad = None
        for bucket in self.buckets:
            bucket.grad = torch.empty(0)

    def _new_state(self, bucket: Bucket, run: slice) -> State:
        zeros = partial(torch.zeros, width(run), dtype=torch.float32, device=self.device)
        master = zeros() if self._separate_master else bucket.values[run]
        return State(run, master, zeros(), zeros())

    def _discard_gradients(self) -> None:
        for bucket in self.buckets:
            bucket.grad.zero_()
        self._rearm()

    def _rearm(self) -> None:
        self._unsent = list(self.buckets)
        for bucket in self.buckets:
            bucket.missing = len(bucket.members)

    def _gradient_is_final(self, parameter: nn.Parameter, *_: Any) -> None:
        if not self._in_last_backward:
            return
        for bucket in self._buckets_of[parameter]:
            bucket.missing -= 1
        # Strictly last to first, since every replica must start them in one order.
        while self._unsent and not self._unsent[-1].missing:
            self._start_reduce(self._unsent.pop())

    def _start_reduce(self, bucket: Bucket) -> None:
        settings = self.settings
        self._wait(bucket)
        bucket.ticket = self.replicas.start_reduce(
            bucket.grad, settings.shard, settings.grad_sync_dtype, settings.cross_block_dtype
        )

    def _update(self, bucket: Bucket, state: State, lr: float, divisor: Tensor) -> None:
        settings, sharing = self.settings, bucket.sharing
        adamw(
            [state.master],
            [bucket.grad[state.run]],
            [state.exp_avg],
            [state.exp_avg_sq],
            [],
            [torch.full((), float(self.updates), device=self.device)],
            fused=True,
            grad_scale=divisor,
            amsgrad=False,
            beta1=settings.betas[0],
            beta2=settings.betas[1],
            lr=lr,
            weight_decay=settings.weight_decay if bucket.decays else 0.0,
            eps=settings.eps,
            maximize=False,
        )
        if sharing.on_value:
            sharing.on_value(state.master)
        if sharing.on_moment:
            sharing.on_moment(state.exp_avg)
            sharing.on_moment(state.exp_avg_sq)

    def _start_gather(self, bucket: Bucket) -> None:
        wire = self.settings.param_sync_dtype
        if self._separate_master:
            for state in bucket.states:  # rounded here too, so that the owner has what others get
                exact = wire == bucket.values.dtype
                bucket.values[state.run].copy_(state.master if exact else state.master.to(wire))
        bucket.ticket = self.replicas.start_gather(bucket.values, self.settings.shard, wire)

    def _wait(self, bucket: Bucket) -> None:
        if ticket := bucket.ticket:
            bucket.ticket = None
            with self.replicas.shard.meter.during("waiting", None, bool(self.replicas.twins)):
                ticket.wait()
