"""A rank's experts of one layer, and the tokens' way to them and back.

A token goes once to each rank that holds any of its experts, and comes back as their weighted sum.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from skerry.rules.experts import even_arrivals
from skerry.rules.ranges import ceil_div, width
from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.mp.collectives import AllToAllUneven
from skerry_worker.runtime.mp.grouped import (
    AllExperts,
    Part,
    Stack,
    TokenCopies,
    has_kernel,
    one_by_one,
)


@dataclass(frozen=True)
class Route:
    """Of one microbatch through one layer's experts."""

    leaving: TokenCopies | None
    """The rows for the expert group's members, in their order. None without such a group."""
    sent: list[int]
    got: list[int]
    slots: Tensor
    """Sorted by expert: those choices of the tokens here that name this rank's experts."""
    parts: list[Part]


@dataclass(frozen=True)
class Routes:
    """Of one microbatch. A layer that is computed again finds its route here."""

    is_routed: Tensor
    """For each token. Padding is not."""
    tokens: int
    """How many are."""
    known: dict[nn.Module, Route] = field(default_factory=dict)


class Experts(nn.Module):
    """Called as transformers' experts are. It returns the term of its expert group's experts."""

    routes: Routes
    """Set before each call."""

    def __init__(
        self,
        gate_up: Stack,
        down: Stack,
        gate: Callable[[Tensor], Tensor],
        count: int,
        runs: list[slice],
        group: Group,
    ) -> None:
        """Of the layer's `count` experts, each member of `group` holds one of `runs`."""
        super().__init__()
        self.stacks = {"gate_up_proj": gate_up, "down_proj": down}
        for name, stack in self.stacks.items():
            self.register_parameter(name, stack.weight)
            self.register_parameter(f"{name}_bias", stack.bias)
        self.gate, self.count, self.runs, self.group = gate, count, runs, group
        self.held = runs[group.index]

    def adapt(self, name: str, a: nn.Parameter, b: nn.Parameter, scale: float) -> None:
        """LoRA on one of `stacks`, with `a` [experts, r, in] and `b` [experts, out, r]."""
        self.stacks[name].adapter = Stack(a), Stack(b), scale

    @torch.compiler.disable
    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        if self not in self.routes.known:
            self.routes.known[self] = self._route(chosen)
        route, weights = self.routes.known[self], weights.to(x.dtype)
        if not (leaving := route.leaving):
            return self._compute(route, x, weights)
        there, back = (route.sent, route.got, self.group), (route.got, route.sent, self.group)
        x, weights = (AllToAllUneven.apply(_Spread.apply(t, leaving), *there) for t in (x, weights))
        return _Sum.apply(AllToAllUneven.apply(self._compute(route, x, weights), *back), leaving)

    def _route(self, chosen: Tensor) -> Route:
        """The host waits for the device once, unless it can tell the numbers of rows itself."""
        (tokens, top_k), group, held = chosen.shape, self.group, self.held
        chosen = chosen.where(self.routes.is_routed[:, None], self.count)
        loads = count_choices(chosen.flatten(), self.count + 1)[:-1]
        at_once = has_kernel(self.stacks["down_proj"].weight)
        leaving, sent, got = None, [], []
        if group.size > 1:
            wanted = torch.stack([_within(chosen, run).any(1) for run in self.runs])
            table = group.all_to_all(torch.cat([wanted.sum(1), loads]).repeat(group.size, 1))
            loads, known = table[:, group.size :].sum(0), self._read(table, chosen)
            sent, got = known[group.index, : group.size].tolist(), known[:, group.index].tolist()
            sizes = known[:, group.size :].sum(0)[held].tolist()
            first = wanted.flatten().byte().argsort(descending=True, stable=True)[: sum(sent)]
            leaving = TokenCopies(first % tokens, tokens)
            chosen = group.all_to_all_uneven(leaving.spread(chosen), sent, got)
        elif at_once and width(held) == self.count:
            sizes = [self.routes.tokens * top_k]
        else:
            sizes = self._read(loads, chosen)[held].tolist()
        mine = chosen.where(_within(chosen, held), self.count).flatten().int()
        slots = mine.argsort(stable=True)[: sum(sizes)].clone()
        if at_once and len(slots):
            parts: list[Part] = [AllExperts(TokenCopies(slots // top_k, len(chosen)), loads[held])]
        else:
            parts = one_by_one(slots // top_k, sizes)
        return Route(leaving, sent, got, slots, parts)

    def _read(self, counts: Tensor, chosen: Tensor) -> Tensor:
        """On the host. The meta device has no values, so there the load is taken to be even."""
        if not counts.is_meta:
            return counts.cpu()
        (tokens, top_k), count = chosen.shape, self.count
        even = torch.full(counts.shape, ceil_div(tokens * top_k, count))
        even[..., :-count] = even_arrivals(tokens, top_k, count, max(map(width, self.runs)))
        return even

    def _compute(self, route: Route, x: Tensor, weights: Tensor) -> Tensor:
        """A recomputation stops at the last tensor that is saved. So the second product and the
        way back, which the backward pass does not need, come after `_Backward`."""
        gate_up, down = self.stacks.values()
        with torch.no_grad():
            wide = [gate_up.forward(part, x.index_select(0, part.tokens)) for part in route.parts]
        output = _Backward.apply(
            x, weights, self, route, wide, *gate_up.parameters, *down.parameters
        )
        with torch.no_grad():
            scales = weights.reshape(-1, 1).index_select(0, route.slots)
            for part, rows in zip(route.parts, wide, strict=True):
                scale = scales[part.run]
                part.add_by_token(output, down.forward(part, self.gate(rows).mul_(scale), scale))
        return output


class _Backward(Function):
    """Forward: zeros, to which the experts' results are then added. Backward: the experts'.

    The router's weights scale the second product's input, so its output need not be kept.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        experts: Experts,
        route: Route,
        wide: list[Tensor],
        *_: Tensor,  # the parameters, so that autograd knows when their gradients are done
    ) -> Tensor:
        ctx.save_for_backward(x if experts.stacks["gate_up_proj"].learns else None, weights, *wide)
        ctx.experts, ctx.route = experts, route
        return torch.zeros_like(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights, *wide), route = ctx.saved_tensors, ctx.route
        gate_up, down = ctx.experts.stacks.values()
        scales = weights.reshape(-1, 1).index_select(0, route.slots)
        grad_x, grad_scales = grad.new_zeros(grad.shape), torch.empty_like(scales)
        for part, rows in zip(route.parts, wide, strict=True):
            with torch.enable_grad():
                inner = ctx.experts.gate(rows := rows.detach().requires_grad_())
            scale, grad_result = scales[part.run], grad.index_select(0, part.tokens)
            grad_inner = down.backward(
                part, grad_result, inner * scale if down.learns else None, scale
            )
            grad_scales[part.run] = (grad_inner * inner).sum(1, keepdim=True)
            if down.bias is not None:
                grad_scales[part.run] += grad_result.mul_(part.by_row(down.bias)).sum(1, True)
            del grad_result
            (grad_wide,) = torch.autograd.grad(inner, rows, grad_inner.mul_(scale))
            del inner, grad_inner
            inputs = None if x is None else x.index_select(0, part.tokens)
            grad_inputs = gate_up.backward(part, grad_wide, inputs)
            part.add_by_token(grad_x, grad_inputs)
        grad_weights = scales.new_zeros(weights.numel(), 1).index_copy_(0, route.slots, grad_scales)
        return grad_x, grad_weights.view(weights.shape), *[None] * (len(ctx.needs_input_grad) - 2)


class _Spread(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, copies: TokenCopies) -> Tensor:
        ctx.copies = copies
        return copies.spread(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.copies.summed(grad), None


class _Sum(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, copies: TokenCopies) -> Tensor:
        ctx.copies = copies
        return copies.summed(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.copies.spread(grad), None


def count_choices(chosen: Tensor, experts: int) -> Tensor:
    """Along the last dimension. `bincount` would make the host wait for the device."""
    counts = chosen.new_zeros(*chosen.shape[:-1], experts)
    return counts.scatter_add_(-1, chosen, chosen.new_ones(()).expand_as(chosen))


def _within(chosen: Tensor, run: slice) -> Tensor:
    return (chosen >= run.start) & (chosen < run.stop)
