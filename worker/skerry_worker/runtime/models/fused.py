"""Stock modules in fewer passes over memory, with less kept for the backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn.functional import gelu, rms_norm, silu

from skerry_worker.runtime.devices import is_gpu
from skerry_worker.runtime.models.recognize import as_rms_norm, is_plainly_gated
from skerry_worker.runtime.mp.linear import Matrix, RowParallelLinear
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
        if is_gpu(x):
            both = [True, True]
            grads = torch_calls.fused_rms_norm_backward(grad, x, weight.shape, scale, weight, both)
            return *grads, None
        # LayerNorm's kernel with a mean of zero, less its term for the mean's own gradient.
        grad_x, grad_weight, _ = aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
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
    def forward(ctx: Any, gate: Tensor, up: Tensor, f: Gate, matrix: Matrix, _: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.f, ctx.matrix = f, matrix
        return matrix.forward(f.forward(gate).mul_(up))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        opening = ctx.f.forward(gate)
        ctx.matrix.add_weight_gradient(grad, opening * up)
        grad = ctx.matrix.input_gradient(grad)
        grad_up = opening.mul_(grad)
        return ctx.f.backward(grad.mul_(up), gate, grad_input=grad), grad_up, None, None, None


class GatedMLP(nn.Module):
    """It keeps two of the four tensors of the MLP's width that the stock one keeps."""

    def __init__(self, split: Any, f: Gate) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.f = split.gate_proj, split.up_proj, f
        self.down_proj: RowParallelLinear = split.down_proj

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = self.gate_proj(x), self.up_proj(x), self.down_proj
        if torch.compiler.is_compiling():  # which makes one kernel of the gate
            return down(self.f.forward(gate) * up)
        rows = gate.flatten(0, -2), up.flatten(0, -2)
        return down.total(
            _GatedProduct.apply(*rows, self.f, down.matrix, down.weight), x.shape[:-1]
        )


def fuse(module: Any) -> nn.Module:
    """The module's replacement, or the module with its parts replaced. It is already split."""
    if norm := as_rms_norm(module):
        return RMSNorm(module.weight, *norm)
    if gate := gate_of(module):
        return GatedMLP(module, gate)
    for name, child in module.named_children():
        setattr(module, name, fuse(child))
    return module
