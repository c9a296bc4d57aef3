"""AdamW whose state is divided among replicas, with its traffic hidden under the compute."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.optim.adamw import adamw

from skerry.plan import Plan
from skerry.rules.ranges import overlap, shifted, width
from skerry.rules.replicas import Dtypes, bucket_elements
from skerry.spec import JobSpec
from skerry.spec.sections import OptimizerSpec
from skerry_worker.runtime.comm.lanes import Ticket
from skerry_worker.runtime.devices import DTYPES
from skerry_worker.runtime.distopt.buckets import Bucket, Sharing, State, make_buckets
from skerry_worker.runtime.distopt.exchange import Exchange
from skerry_worker.runtime.distopt.replicas import Replicas


class DistributedAdamW:
    """A step is: backward passes, `finish_gradients`, `update` unless it is skipped, `end_step`.

    Gradients are sums. The caller scales them once, in `update`.
    """

    def __init__(
        self,
        parameters: Sequence[tuple[nn.Parameter, Sharing]],
        spec: JobSpec,
        plan: Plan,
        replicas: Replicas,
        exchange: Exchange,
        device: torch.device,
    ) -> None:
        """`parameters` are in the order of their use. Give each its value with `load`."""
        self.adam, self.distopt = spec.optimizer, spec.distopt
        self.replicas, self.exchange, self.device = replicas, exchange, device
        dtypes = Dtypes.of(spec.distopt, plan.precision)
        self._grad_wire, self._param_wire = DTYPES[dtypes.grad_sync], DTYPES[dtypes.param_sync]
        self.updates = 0
        self.reader: Ticket | None = None
        """A task that reads the state beside the compute. The next update waits for it."""
        cap, dtype = bucket_elements(plan.bucket_cap_mb), DTYPES[dtypes.compute]
        self.buckets = make_buckets(parameters, cap, replicas.granule, dtype, device)
        self._buckets_of: dict[nn.Parameter, list[Bucket]] = {p: [] for p, _ in parameters}
        self._separate_master = dtypes.needs_masters
        # A reduced gradient is exact in this type, so gathering it rounds no replica's differently.
        self._last_wire = exchange.dtype if replicas.twins else self._grad_wire
        for bucket in self.buckets:
            runs = replicas.owned(len(bucket.values), spec.distopt.shard)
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
        self._in_last_backward = self.distopt.overlap_grad_sync
        try:
            yield
        finally:
            self._in_last_backward = False

    def finish_gradients(self) -> Tensor:
        """Complete the reduction. Returns this rank's share of the squared gradient norm."""
        while self._unsent:
            self._start_reduce(self._unsent.pop())
        if self.distopt.shard == "none":
            for bucket in reversed(self.buckets):
                bucket.ticket = self.replicas.start_gather(
                    bucket.grad, self._last_wire, bucket.ticket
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
        if not self.distopt.overlap_param_sync:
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

    def masters(self, parameters: Iterable[nn.Parameter]) -> dict[nn.Parameter, Tensor]:
        """Their whole fp32 values, from the shards of all replicas."""
        found = {p: p.new_empty(p.shape, dtype=torch.float32) for p in parameters}
        for bucket in self.buckets:
            if members := bucket.members.keys() & found.keys():
                flat = torch.zeros_like(bucket.values, dtype=torch.float32)
                for state in bucket.states:
                    flat[state.run] = state.master
                if ticket := self._gathering(flat, flat.dtype):
                    ticket.wait()
                for parameter in members:
                    place = bucket.members[parameter]
                    run = overlap(place, slice(0, len(flat)))
                    found[parameter].view(-1)[shifted(run, -place.start)] = flat[run]
        return found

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
        self._wait(bucket)
        in_block = self.replicas.start_reduce(bucket.grad, self._grad_wire)
        bucket.ticket = self.exchange.start_gradients(bucket, after=in_block)

    def _update(self, bucket: Bucket, state: State, lr: float, divisor: Tensor) -> None:
        adam, sharing = self.adam, bucket.sharing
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
            beta1=adam.betas[0],
            beta2=adam.betas[1],
            lr=lr,
            weight_decay=adam.weight_decay if bucket.decays else 0.0,
            eps=adam.eps,
            maximize=False,
        )
        if sharing.on_value:
            sharing.on_value(state.master)
        if sharing.on_moment:
            sharing.on_moment(state.exp_avg)
            sharing.on_moment(state.exp_avg_sq)

    def _start_gather(self, bucket: Bucket) -> None:
        wire = self._param_wire
        if self._separate_master:
            for state in bucket.states:  # rounded here too, so that the owner has what others get
                exact = wire == bucket.values.dtype
                bucket.values[state.run].copy_(state.master if exact else state.master.to(wire))
        bucket.ticket = self._gathering(bucket.values, wire)

    def _gathering(self, flat: Tensor, wire: torch.dtype) -> Ticket | None:
        """Make whole a bucket of which this rank holds what it updates."""
        across = self.exchange.start_values(flat, wire)
        is_whole = self.distopt.shard == "none"
        return across if is_whole else self.replicas.start_gather(flat, wire, across)

    def _wait(self, bucket: Bucket) -> None:
        if ticket := bucket.ticket:
            bucket.ticket = None
            with self.replicas.shard.meter.during("waiting", None, bool(self.replicas.twins)):
                ticket.wait()


def learning_rate(optimizer: OptimizerSpec, step: int, steps: int) -> float:
    """Steps count from 1."""
    peak, warmup, floor = optimizer.lr, optimizer.warmup_steps, optimizer.min_lr_ratio
    if step <= warmup:
        return peak * step / warmup
    way = (step - 1 - warmup) / (steps - warmup)
    left = {"constant": 1, "linear": 1 - way, "cosine": (1 + math.cos(math.pi * way)) / 2}
    return peak * (floor + (1 - floor) * left[optimizer.schedule])
