"""Attention sinks on kernels that know none. A sink is one more score, whose value is zero.

So it only enlarges the softmax's normalizer. A fused kernel's backward pass rebuilds the softmax
from the output and the normalizer that it is given, and is exact when given the corrected ones.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function


class Kernel(NamedTuple):
    forward: Callable[..., tuple[Tensor, ...]]
    """q, k and v to the output, the logarithms of the normalizers, and whatever else it keeps."""
    backward: Callable[..., tuple[Tensor, ...]]
    """The output's gradient, then the inputs and results of `forward`, to the inputs' gradients."""


def share_left(normalizers: Tensor, sinks: Tensor) -> Tensor:
    """The part of each query's attention that the sink leaves to the tokens."""
    return torch.sigmoid(normalizers - sinks[..., None])[..., None]


class WithSinks(Function):
    """The output is [samples, heads, tokens, head size], and `sinks` [1, heads]."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, kernel: Kernel) -> Tensor:
        output, normalizers, *kept = kernel.forward(q, k, v)
        output.mul_(share_left(normalizers, sinks))
        normalizers.copy_(torch.logaddexp(normalizers, sinks[..., None].float()))
        ctx.save_for_backward(sinks, q, k, v, output, normalizers, *kept)
        ctx.kernel = kernel
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sinks, q, k, v, output, normalizers, *kept = ctx.saved_tensors
        taken = torch.exp(sinks[..., None] - normalizers)
        of_sinks = -(taken * (grad * output).sum(-1, dtype=torch.float32)).sum((0, 2))
        return *ctx.kernel.backward(grad, q, k, v, output, normalizers, *kept), of_sinks[None], None
