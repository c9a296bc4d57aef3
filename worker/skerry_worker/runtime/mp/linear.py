"""Linear layers split by columns (outputs) or by rows (inputs), and a norm between them.

Weight gradients are added straight into `.grad`, where there is one. That saves a temporary and a
pass over memory for each matrix and microbatch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.devices import is_gpu
from skerry_worker.runtime.mp.collectives import SumShared, sum_parts


@dataclass(frozen=True)
class Matrix:
    weight: nn.Parameter
    bias: nn.Parameter | None = None
    transposed: bool = False
    """Stored as [in, out], as GPT-2 does."""

    def _out_by_in(self, stored: Tensor) -> Tensor:
        return stored.T if self.transposed else stored

    def forward(self, rows: Tensor) -> Tensor:
        return nn.functional.linear(rows, self._out_by_in(self.weight), self.bias)

    def forward_in_fp32(self, rows: Tensor) -> Tensor:
        if rows.dtype == torch.float32 or not is_gpu(rows):
            return self.forward(rows).float()
        product = torch.mm(rows, self._out_by_in(self.weight).T, out_dtype=torch.float32)
        return product if self.bias is None else product.add_(self.bias)

    def input_gradient(self, grad: Tensor, add_to: Tensor | None = None) -> Tensor:
        weight = self._out_by_in(self.weight)
        return grad @ weight if add_to is None else add_to.addmm_(grad, weight)

    def add_weight_gradient(self, grad: Tensor, rows: Tensor) -> None:
        total, (left, right) = self.weight.grad, (rows, grad) if self.transposed else (grad, rows)
        if self.bias is not None and self.bias.grad is not None:
            self.bias.grad.add_(grad.sum(0, dtype=torch.float32))
        if total is None:
            return
        if total.dtype == grad.dtype:
            total.addmm_(left.T, right)
        elif is_gpu(total):  # whose product of bf16 matrices can end in the fp32 sum
            torch.addmm(total, left.T, right, out_dtype=total.dtype, out=total)
        else:
            total.add_(left.T @ right)

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]


class _Products(Function):
    """Forward: one input times several matrices. Backward: one all-reduce of the input's gradient
    for them all, with `overlap` during the weights' gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        matrices: Sequence[Matrix],
        group: Group | None,
        overlap: bool,
        *_: Tensor,  # the parameters, so that autograd knows when their gradients are done
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x)
        ctx.matrices, ctx.group, ctx.overlap = matrices, group, overlap
        return tuple(matrix.forward(x) for matrix in matrices)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        pairs = [(m, grad.flatten(0, -2)) for m, grad in zip(ctx.matrices, grads, strict=True)]
        grad_x: Any = None
        for matrix, grad in pairs:
            grad_x = matrix.input_gradient(grad, add_to=grad_x)
        reduction = ctx.group and ctx.overlap and ctx.group.start_all_reduce(grad_x)
        if ctx.group and not ctx.overlap:
            ctx.group.all_reduce(grad_x)
        rows = x.flatten(0, -2)
        for matrix, grad in pairs:
            matrix.add_weight_gradient(grad, rows)
        if reduction:
            reduction.wait()
        return grad_x.view(x.shape), *[None] * (len(ctx.needs_input_grad) - 1)


class SharedInput:
    """Column-split layers that read one input, such as query, key and value.

    The model calls them one by one. The first call computes them all.
    """

    def __init__(self, group: Group, async_allreduce: bool) -> None:
        self.group = group
        self.async_allreduce = async_allreduce
        self.layers: list[ColumnParallelLinear] = []
        self._outputs: dict[ColumnParallelLinear, list[Tensor]] = {}

    def output(self, layer: "ColumnParallelLinear", x: Tensor) -> list[Tensor]:
        if layer is self.layers[0]:
            matrices = [matrix for member in self.layers for matrix in member.matrices]
            parameters = [parameter for matrix in matrices for parameter in matrix.parameters]
            made = iter(_Products.apply(x, matrices, self.group, self.async_allreduce, *parameters))
            self._outputs = {
                member: [next(made) for _ in member.matrices] for member in self.layers
            }
        return self._outputs.pop(layer)


class ColumnParallelLinear(nn.Module):
    """This rank's outputs of a layer. A fused layer has a matrix for each thing that it fuses."""

    def __init__(self, matrices: list[Matrix], shared: SharedInput) -> None:
        super().__init__()
        self.matrices, self.shared = matrices, shared
        self.held = nn.ParameterList(p for matrix in matrices for p in matrix.parameters)
        shared.layers.append(self)

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        outputs = self.shared.output(self, x)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)


class RowParallelLinear(nn.Module):
    """A layer on this rank's inputs. The bias is whole, and added after the ranks' sum."""

    def __init__(self, matrix: Matrix, bias: nn.Parameter | None, group: Group) -> None:
        super().__init__()
        self.matrix, self.group = matrix, group
        self.weight, self.bias = matrix.weight, bias

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        (part,) = _Products.apply(x.flatten(0, -2), [self.matrix], None, False, self.weight)
        return self.total(part, x.shape[:-1])

    def total(self, part: Tensor, tokens: torch.Size) -> Tensor:
        """The layer's output, from this rank's product with a row for each token."""
        total = sum_parts(part, self.group).unflatten(0, tokens)
        return total if self.bias is None else total + self.bias


class SplitRMSNorm(nn.Module):
    """Of a vector that is itself split over the tensor group, as in OLMo 2."""

    def __init__(self, weight: nn.Parameter, full_width: int, eps: float, group: Group) -> None:
        super().__init__()
        self.weight, self.full_width, self.eps, self.group = weight, full_width, eps, group

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        squares = SumShared.apply(wide.square().sum(-1, keepdim=True), self.group)
        return (self.weight * wide * torch.rsqrt(squares / self.full_width + self.eps)).to(x.dtype)
