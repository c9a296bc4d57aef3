"""Stock modules in fewer passes over memory, with less kept for the backward pass."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn.functional import silu

from skerry_worker.mp.linear import Matrix, RowLinear

aten: Any = torch.ops.aten


class _Normalize(Function):
    """RMS normalization for CPUs, where PyTorch has no fused kernel. It keeps only its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = norm.square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        # LayerNorm's kernel with a mean of zero, less its term for the mean's own gradient.
        x, weight, scale = ctx.saved_tensors
        grad_x, grad_weight, _ = aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
        )
        return grad_x.add_((grad @ weight)[..., None].mul_(scale / len(weight))), grad_weight, None


class RMSNorm(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.weight, self.eps = stock.weight, stock.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda or x.dtype != torch.float32:
            return nn.functional.rms_norm(x, self.weight.shape, self.weight, self.eps)
        return _Normalize.apply(x.contiguous(), self.weight, self.eps)


class _GatedProduct(Function):
    """Forward: a matrix times silu(gate) * up. Backward: computes that again from gate and up."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, matrix: Matrix, _weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.matrix = matrix
        return matrix.forward(silu(gate).mul_(up))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        gate, up = ctx.saved_tensors
        opening = silu(gate)
        ctx.matrix.add_weight_gradient(grad, opening * up)
        grad = ctx.matrix.input_gradient(grad)
        grad_up = opening.mul_(grad)
        grad_gate = aten.silu_backward.grad_input(grad.mul_(up), gate, grad_input=grad)
        return grad_gate, grad_up, None, None


class SwiGLU(nn.Module):
    """It keeps two of the four tensors of the MLP's width that the stock one keeps."""

    def __init__(self, split: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = split.gate_proj, split.up_proj
        self.down_proj: RowLinear = split.down_proj

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = self.gate_proj(x), self.up_proj(x), self.down_proj
        if torch.compiler.is_compiling():  # which makes one kernel of the gate
            return down(silu(gate) * up)
        part = _GatedProduct.apply(gate.flatten(0, -2), up.flatten(0, -2), down.matrix, down.weight)
        return down.total(part, x.shape[:-1])


def fuse(module: nn.Module) -> nn.Module:
    """The module's replacement, or the module with its parts replaced. It is already split."""
    # Gemma's norms, which add one to their weights, have no `variance_epsilon`.
    if type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):
        return RMSNorm(module)
    if hasattr(module, "gate_proj") and type(module.act_fn).__name__.startswith("SiLU"):
        return SwiGLU(module)
    for name, child in module.named_children():
        setattr(module, name, fuse(child))
    return module
