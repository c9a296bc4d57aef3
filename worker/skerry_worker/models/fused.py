"""Stock modules in fewer passes over memory, with less kept for the backward pass."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn.functional import silu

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


class _Gate(Function):
    """Forward: silu(gate) * up. Backward: computes the silu again, so that it is not kept."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = grad * up
        aten.silu_backward.grad_input(grad_gate, gate, grad_input=grad_gate)
        return grad_gate, silu(gate).mul_(grad)


class SwiGLU(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = stock.gate_proj, stock.up_proj
        self.down_proj = stock.down_proj

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(_Gate.apply(self.gate_proj(x), self.up_proj(x)))


def fuse(module: nn.Module) -> nn.Module:
    """The module's replacement, or the module with its parts replaced."""
    # Gemma's norms, which add one to their weights, have no `variance_epsilon`.
    if type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):
        return RMSNorm(module)
    if hasattr(module, "gate_proj") and type(module.act_fn).__name__.startswith("SiLU"):
        return SwiGLU(module)
    for name, child in module.named_children():
        setattr(module, name, fuse(child))
    return module
