"""Replaces the experts of a skeleton's layers with this rank's share. Routers stay as they are."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from skerry.rules.experts import held_experts
from skerry_worker.runtime.bootstrap.mesh import Mesh
from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.models.blocks import mlp_block
from skerry_worker.runtime.models.families import Family, decoder_of
from skerry_worker.runtime.models.split import Splitter
from skerry_worker.runtime.mp.collectives import CopyToGroup, reduce_from_group
from skerry_worker.runtime.mp.experts import Experts
from skerry_worker.runtime.mp.grouped import Stack
from skerry_worker.runtime.objectives.router_loss import RouterLoss
from skerry_worker.runtime.objectives.routing import Routers, Routing


def mixtures_of(model: Any, family: Family) -> dict[nn.Module, Any]:
    """Each layer that has experts, and the module that holds them and their router."""
    if not family.mixture:
        return {}
    layers = getattr(decoder_of(model), family.layers)
    holders = {layer: layer.get_submodule(family.mixture.holder) for layer in layers}
    return {layer: holder for layer, holder in holders.items() if hasattr(holder, "experts")}


class Mixtures:
    def __init__(self, model: Any, splitter: Splitter, mesh: Mesh) -> None:
        self.splitter, self.mesh = splitter, mesh
        self._holders = mixtures_of(model, splitter.family)
        self.routers: Routers | None = None
        """None for a dense model."""
        if holders := list(self._holders.values()):
            shape, loss = (len(holders), len(holders[0].experts.down_proj)), RouterLoss.of(model)
            self.routers = Routers(*shape, loss, mesh.tensor, mesh.sequence, mesh.device)

    def split(self, layer: nn.Module) -> None:
        """Before the rest of the layer is split."""
        splitter, tensor, recipe = self.splitter, self.mesh.tensor, self.splitter.family.mixture
        if not recipe or not (holder := self._holders.get(layer)):
            return
        router, holder.experts = getattr(holder, recipe.router), self._experts(holder.experts)
        if recipe.shared:  # their terms join the experts' in one sum
            alone = Group("tensor", [tensor.ranks[tensor.index]], 0, [""], tensor.meter)
            shared = mlp_block(getattr(holder, recipe.shared), splitter.family)
            splitter.split_linears(shared, alone)
        # In these, each rank of the tensor group computes a term of the same input's output.
        in_terms = [router, holder.experts] if holder is layer else [holder]
        for module in in_terms:
            splitter.keep_whole(module, "partial")
        if tensor.size > 1:
            for module in in_terms:
                module.register_forward_pre_hook(partial(_enter_terms, tensor))
            in_terms[-1].register_forward_hook(partial(_sum_terms, tensor))

    def watch(self, layer: nn.Module) -> None:
        """After the layer is split."""
        family = self.splitter.family
        if not family.mixture or not (holder := self._holders.get(layer)):
            return
        watch = _Watch(list(self._holders).index(layer), holder.experts)
        first = getattr(layer, family.attention, None) or getattr(layer, str(family.delta_net))
        first.register_forward_pre_hook(watch.before_attention, with_kwargs=True)
        getattr(holder, family.mixture.router).register_forward_hook(watch.after_router)

    def _experts(self, stock: Any) -> Experts:
        mesh, count, group = self.mesh, len(stock.down_proj), self.mesh.expert
        held = partial(held_experts, count, mesh.plan.parallel, mesh.tensor.index)
        runs, pieces = list(map(held, range(group.size))), self.splitter.pieces

        def take(whole: Tensor) -> nn.Parameter:
            parameter = self.splitter.take(whole, 0, runs[group.index])
            pieces[parameter] = replace(pieces[parameter], is_expert=True)
            return parameter

        return experts_like(stock, take, runs, group)


def experts_like(
    stock: Any, take: Callable[[Tensor], nn.Parameter], runs: list[slice], group: Group
) -> Experts:
    held = {name: take(whole) for name, whole in stock.named_parameters()}
    gate_up, down = (
        Stack(held[name], held.get(f"{name}_bias"), stock.is_transposed)
        for name in ("gate_up_proj", "down_proj")
    )
    gate = partial(_gate if stock.is_concatenated else _clamped_gate, stock)
    return Experts(gate_up, down, gate, len(stock.down_proj), runs, group)


def _gate(stock: Any, wide: Tensor) -> Tensor:
    gate, up = wide.chunk(2, 1)
    return stock.act_fn(gate) * up


def _clamped_gate(stock: Any, wide: Tensor) -> Tensor:
    """gpt-oss's, whose two kinds of columns alternate."""
    gate, up = wide.unflatten(1, (-1, 2)).unbind(2)
    gate, up = gate.clamp(max=stock.limit), up.clamp(-stock.limit, stock.limit)
    return gate * (stock.alpha * gate).sigmoid() * (up + 1)


class _Watch:
    """Takes the microbatch's `routing` from the arguments that a layer hands to its attention.

    A recomputation repeats that call, but not the layer's own hooks, and by then other
    microbatches may have passed.
    """

    routing: Routing

    def __init__(self, number: int, experts: Experts) -> None:
        self.number, self.experts = number, experts

    @torch.compiler.disable
    def before_attention(self, _: nn.Module, __: Any, kwargs: Any) -> None:
        self.routing = kwargs["routing"]
        self.experts.routes = self.routing.routes

    @torch.compiler.disable
    def after_router(self, _: nn.Module, __: Any, output: tuple[Tensor, Tensor, Tensor]) -> None:
        logits, _weights, chosen = output
        self.routing.note(self.number, logits, chosen)


@torch.compiler.disable
def _enter_terms(group: Group, _: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return CopyToGroup.apply(args[0], group), *args[1:]


@torch.compiler.disable
def _sum_terms(group: Group, _: nn.Module, __: Any, output: Any) -> Any:
    if isinstance(output, tuple):  # gpt-oss's, with the router's weights
        return reduce_from_group(output[0], group), *output[1:]
    return reduce_from_group(output, group)
