"""Stock modules in fewer passes over memory, with less kept for the backward pass.

Names can't tell whether a stock module computes what a fused one would, so each is tried out.
"""

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.func import functional_call
from torch.nn.functional import gelu, rms_norm, silu

from skerry_worker.runtime.devices import is_gpu
from skerry_worker.runtime.mp.linear import Pass, RowParallelLinear, unkept
from skerry_worker.runtime.private import torch_calls

aten: Any = torch.ops.aten


class _Normalize(Function):
    """RMS normalization in the weight's type. It keeps only its input, in the input's type."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.to(weight.dtype)
        if is_gpu(x):
            output, scale = torch_calls.fused_rms_norm(wide, weight.shape, weight, eps)
        else:  # which has no fused kernel
            norm = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
            scale = norm.square_().div_(len(weight)).add_(eps).rsqrt_()
            output = (wide * scale).mul_(weight)
        ctx.save_for_backward(x, weight, scale)
        return output.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        x, grad = x.to(weight.dtype), grad.to(weight.dtype)
        wanted = [True, ctx.needs_input_grad[1]]
        if is_gpu(x):
            grads = torch_calls.fused_rms_norm_backward(
                grad, x, weight.shape, scale, weight, wanted
            )
            return *grads, None
        # LayerNorm's kernel with a mean of zero, less its term for the mean's own gradient.
        grad_x, grad_weight, _ = aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [*wanted, False]
        )
        return grad_x.add_((grad @ weight)[..., None].mul_(scale / len(weight))), grad_weight, None


class RMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, eps: float, adds_one: bool) -> None:
        super().__init__()
        self.weight, self.eps, self.adds_one = weight, eps, adds_one

    def forward(self, x: Tensor) -> Tensor:
        # In bf16, one plus a small weight would lose most of the weight.
        weight = self.weight.float() if self.adds_one or not is_gpu(x) else self.weight
        weight = weight + 1 if self.adds_one else weight
        if torch.compiler.is_compiling():
            return rms_norm(x.to(weight.dtype), weight.shape, weight, self.eps).to(x.dtype)
        return _Normalize.apply(x.contiguous(), weight, self.eps)


class Gate(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[..., Tensor]


GATES = {
    "SiLUActivation": Gate(silu, aten.silu_backward.grad_input),
    "SiLU": Gate(silu, aten.silu_backward.grad_input),
    "GELUTanh": Gate(
        partial(gelu, approximate="tanh"),
        partial(aten.gelu_backward.grad_input, approximate="tanh"),
    ),
}


def gate_of(mlp: Any) -> Gate | None:
    """None for an MLP that stays as it is."""
    return GATES.get(type(mlp.act_fn).__name__) if is_plainly_gated(mlp) else None


class _GatedProduct(Function):
    """Forward: a matrix times f(gate) * up. Backward: computes that again from gate and up."""

    @staticmethod
    def forward(
        ctx: Any, gate: Tensor, up: Tensor, f: Gate, down: RowParallelLinear, *_: Tensor
    ) -> Tensor:
        (output,), (narrow, ctx.seed) = down.products(f.forward(gate).mul_(up))
        ctx.save_for_backward(gate, up, narrow)
        ctx.f, ctx.down = f, down
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (gate, up, narrow), down = ctx.saved_tensors, ctx.down
        nothing = [None] * (len(ctx.needs_input_grad) - 2)
        opening = ctx.f.forward(gate)
        rows = opening * up if down.needs_input else unkept(up.shape, up)
        down.matrix.add_weight_gradient(grad, rows)
        if not down.adapter:
            del rows  # before the next of its size is made
        inner = down.matrix.input_gradient(grad) if any(ctx.needs_input_grad[:2]) else None
        if down.adapter:
            down.adapter.backward([grad], rows, Pass(narrow, ctx.seed), inner)
        if inner is None:
            return None, None, *nothing
        grad_up = opening.mul_(inner)
        return ctx.f.backward(inner.mul_(up), gate, grad_input=inner), grad_up, *nothing


class GatedMLP(nn.Module):
    """It keeps two of the four tensors of the MLP's width that the stock one keeps."""

    def __init__(self, split: Any, f: Gate) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.f = split.gate_proj, split.up_proj, f
        self.down_proj: RowParallelLinear = split.down_proj

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # which makes one kernel of the gate
            return self.down_proj(self.f.forward(self.gate_proj(x)) * self.up_proj(x))
        gate, up = self.gate_proj(x).flatten(0, -2), self.up_proj(x).flatten(0, -2)
        part = _GatedProduct.apply(gate, up, self.f, self.down_proj, *self.down_proj.factors)
        return self.down_proj.total(part, x.shape[:-1])


def fuse(module: Any) -> nn.Module:
    """The module's replacement, or the module with its parts replaced. It is already split."""
    if norm := as_rms_norm(module):
        return RMSNorm(module.weight, *norm)
    if gate := gate_of(module):
        return GatedMLP(module, gate)
    for name, child in module.named_children():
        setattr(module, name, fuse(child))
    return module


def as_rms_norm(module: Any) -> tuple[float, bool] | None:
    """Its epsilon, and whether it adds one to its weight. None for any other module."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    is_stock = type(module).__module__.startswith("transformers.")
    names = [name for name, _ in module.named_parameters()]
    if not is_stock or eps is None or names != ["weight"] or not _takes_one_input(module):
        return None
    weight = _ramp(-1, 2, module.weight.numel())
    x = _ramp(1, 3, 2 * len(weight)).view(2, -1)
    found = functional_call(module, {"weight": weight}, x)
    for adds_one in (False, True):
        if _agree(found, rms_norm(x, weight.shape, weight + adds_one, eps)):
            return eps, adds_one
    return None


def is_plainly_gated(mlp: Any) -> bool:
    """Whether it is `down_proj(act_fn(gate_proj(x)) * up_proj(x))`, with no bound or scale."""
    names = {name for name, _ in mlp.named_children()}
    if names != {"gate_proj", "up_proj", "down_proj", "act_fn"} or not _takes_one_input(mlp):
        return False
    bare, x = torch_calls.shallow_copy(mlp), _ramp(-100, 100, 64)
    bare.gate_proj, bare.up_proj, bare.down_proj = nn.Identity(), nn.LeakyReLU(0.5), nn.Identity()
    return _agree(bare.forward(x), mlp.act_fn(x) * bare.up_proj(x))


def _takes_one_input(module: nn.Module) -> bool:
    return len(signature(module.forward).parameters) == 1


def _ramp(first: float, last: float, steps: int) -> Tensor:
    return torch.linspace(first, last, steps, device="cpu")


def _agree(found: Tensor, expected: Tensor) -> bool:
    return torch.allclose(found, expected, rtol=1e-5, atol=1e-5)
