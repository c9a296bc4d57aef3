"""Sharded parameters: a layer's weights and gradients are whole only while it computes.

Every collective here follows from the order in which layers are called. That is the same on all
replicas, so they start them in one order, and at the same points among their other collectives.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from skerry_worker.errors import InputError
from skerry_worker.runtime.comm.lanes import Ticket
from skerry_worker.runtime.comm.meter import Meter
from skerry_worker.runtime.distopt.buckets import Bucket, Flat
from skerry_worker.runtime.distopt.optimizer import DistributedAdamW
from skerry_worker.runtime.distopt.replicas import on_wire
from skerry_worker.runtime.mp.vocabulary import OutputLayer, VocabParallelEmbedding

Unit = tuple[nn.Module, list[nn.Parameter]]


def sharded_layers(model: nn.Module, units: Sequence[Unit]) -> dict[nn.Parameter, nn.Module]:
    """Each matrix that only one layer uses, with that layer.

    The rest stay whole. Norms and biases would cost more collectives than they save memory, and a
    tied table is whole at the loss in any case, when memory is shortest.
    """
    inner = {
        part
        for m, _ in units
        if m is not model
        for child in m.children()
        for part in child.modules()
    }
    users: dict[nn.Parameter, list[nn.Module]] = {}
    for module, parameters in units:
        for parameter in dict.fromkeys(parameters) if module not in inner else ():
            users.setdefault(parameter, []).append(module)
    return {
        parameter: module
        for parameter, (module, *others) in users.items()
        if parameter.ndim >= 2 and not others and module is not model
    }


@dataclass(eq=False)
class _Layer:
    module: nn.Module
    flats: list[Flat]
    trained: list[Flat]
    backwards_due: int = 0

    def needs(self, backward: bool) -> list[Flat]:
        if backward and isinstance(self.module, OutputLayer):
            return []
        if backward and isinstance(self.module, VocabParallelEmbedding):
            return [flat for flat in self.flats if self.module.weight not in flat.places]
        return self.flats


class _Reduction(NamedTuple):
    grad: Tensor
    ticket: Ticket | None


@dataclass
class _InFlight:
    values: dict[Flat, Ticket | None] = field(default_factory=dict)
    """Those that have memory, each with its gather until that has been waited for."""
    learner: _Layer | None = None
    grads: dict[Flat, Tensor] = field(default_factory=dict)
    """The learner's."""
    reductions: list[_Reduction] = field(default_factory=list)


class ShardedLayers:
    """At most two layers' weights are whole at a time, and two layers' gradients.

    All memory is taken and freed by the compute, after it has waited for the lane that used it. So
    on a GPU no block is reused too soon, and none is held back by a host that runs ahead.
    """

    def __init__(
        self,
        model: nn.Module,
        units: Sequence[Unit],
        frozen: list[Flat],
        optimizer: DistributedAdamW,
        meter: Meter,
    ) -> None:
        self.model, self.optimizer, self.meter = model, optimizer, meter
        self._layers: list[_Layer] = []
        self._now, self._autograd = _InFlight(), ModuleTracker()
        for module, _ in units:
            trained = [flat for flat in optimizer.flats if flat.sharing.layer is module]
            if flats := trained + [flat for flat in frozen if flat.sharing.layer is module]:
                self._layers.append(layer := _Layer(module, flats, trained))
                module.register_forward_pre_hook(partial(self._before_forward, layer), prepend=True)
                module.register_forward_hook(partial(self._after_forward, layer))

    def finish(self) -> None:
        """The passes are over: sum the last gradients in the block, and free all."""
        self._keep_only([])
        self._close_gradients()
        self._end_reductions(self._now.reductions)
        for layer in self._layers:
            self._check_unused(layer)
        self.forget()

    def forget(self) -> None:
        """Drop what is under way. The lanes must have ended it."""
        for flat in self._now.values:
            flat.release()
        for layer in self._layers:
            layer.backwards_due = 0
        for flat in self._now.grads:
            for parameter in flat.places:
                parameter.grad = None
        self._now = _InFlight()

    def _before_forward(self, layer: _Layer, *_: Any) -> None:
        if not self._autograd.is_bw:  # where activation checkpointing computes the layer again
            # The loss computes the output layer's gradient along with the logits.
            learns = self.model.training and isinstance(layer.module, OutputLayer)
            self._enter(layer, backward=False, learns=learns)

    def _after_forward(self, layer: _Layer, _: nn.Module, inputs: Any, outputs: Any) -> None:
        if self._autograd.is_bw:
            return
        given = set(_tensors(inputs))
        made = [x for x in _tensors(outputs) if x.grad_fn and x not in given]
        due = [layer] if made else []
        layer.backwards_due += len(due)
        for output in made:
            output.register_hook(partial(self._before_backward, due))

    def _before_backward(self, due: list[_Layer], _: Tensor) -> None:
        """Autograd takes the latest operation first, so by now it is done with all later layers."""
        if due:
            layer = due.pop()
            self._enter(layer, backward=True, learns=True)
            layer.backwards_due -= 1

    def _enter(self, layer: _Layer, backward: bool, learns: bool) -> None:
        now, needed = self._now, layer.needs(backward)
        wanted = needed + self._ahead(layer, backward)
        self._keep_only(wanted)
        for flat in wanted:  # ahead of the reduction, which nothing waits for so soon
            if flat not in now.values:
                self._start_gather(flat)
        if not (learns and layer is now.learner):
            earlier, now.reductions = now.reductions, []
            self._close_gradients()
            self._end_reductions(earlier)
            if learns:
                self._check_unused(layer)
                now.learner = layer
                for flat in layer.trained:
                    now.grads[flat] = flat.new_gradients()
        for flat in needed:
            self._wait(now.values[flat])
            now.values[flat] = None

    def _ahead(self, layer: _Layer, backward: bool) -> list[Flat]:
        """What the next layer needs, if forward and backward passes take turns."""
        at, layers = self._layers.index(layer), self._layers
        later = [] if backward else [(other, False) for other in layers[at + 1 :]]
        if self.model.training:
            later += [(other, True) for other in reversed(layers[:at])]
        if not self.optimizer.in_last_backward:
            later += [(other, False) for other in layers]
        return next(filter(None, (other.needs(back) for other, back in later)), [])

    def _keep_only(self, wanted: list[Flat]) -> None:
        values = self._now.values
        for flat in [flat for flat in values if flat not in wanted]:
            self._wait(values[flat])
            flat.release()
            del values[flat]

    def _start_gather(self, flat: Flat) -> None:
        flat.allocate()
        self._now.values[flat] = None
        trains = next(iter(flat.places)).requires_grad
        wire = self.optimizer.param_wire if trains else flat.values.dtype
        for run, bucket in flat.buckets:
            task = partial(_gather, bucket, flat.values[run], wire)
            self._now.values[flat] = bucket.replicas.in_block.submit(task, bucket.ticket)

    def _close_gradients(self) -> None:
        now, optimizer = self._now, self.optimizer
        is_final = optimizer.in_last_backward and now.learner and not now.learner.backwards_due
        for flat, grad in now.grads.items():
            ticket = None
            for run, bucket in flat.buckets:
                task = partial(_reduce, bucket, grad[run], optimizer.grad_wire)
                ticket = bucket.replicas.in_block.submit(task)
                if is_final:
                    optimizer.is_summed(bucket, ticket)
            now.reductions.append(_Reduction(grad, ticket))
            for parameter in flat.places:
                parameter.grad = None
        now.learner, now.grads = None, {}

    def _end_reductions(self, reductions: list[_Reduction]) -> None:
        for reduction in reductions:
            self._wait(reduction.ticket)
        reductions.clear()

    def _check_unused(self, layer: _Layer) -> None:
        if any(p.grad is not None for flat in layer.trained for p in flat.places):
            name = type(layer.module).__name__
            message = f"this model uses the weights of a {name} outside of it. Write false."
            raise InputError("distopt.shard_params", message)

    def _wait(self, ticket: Ticket | None) -> None:
        if ticket:
            with self.meter.during("waiting"):
                ticket.wait()


def _gather(bucket: Bucket, whole: Tensor, wire: torch.dtype) -> None:
    is_rounded = wire.itemsize < whole.itemsize  # here too, so that the owner has what others get
    whole[bucket.held].copy_(bucket.values.to(wire) if is_rounded else bucket.values)
    on_wire(bucket.replicas.shard.all_gather, whole, wire)


def _reduce(bucket: Bucket, whole: Tensor, wire: torch.dtype) -> None:
    shard = bucket.replicas.shard
    sent = whole.to(wire) if shard.size > 1 else whole
    shard.reduce_scatter(sent)
    bucket.grad.add_(sent[bucket.held])


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part)
