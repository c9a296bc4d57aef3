"""Linear layers split by columns (outputs) or by rows (inputs), and a norm between them.

Weight gradients are added straight into `.grad`, where there is one. That saves a temporary and a
pass over memory for each matrix and microbatch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import Function

from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.devices import is_gpu
from skerry_worker.runtime.mp.collectives import AllReduce, reduce_from_group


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


class Pass(NamedTuple):
    """What an adapter keeps of a forward pass."""

    narrow: Tensor | None = None
    """The input's scaled product with A."""
    seed: int | None = None
    """Of the dropout mask, which is drawn again and not kept."""


@dataclass(frozen=True)
class Adapter:
    """LoRA beside a layer's matrices, outside autograd: one A, and a B for each of them.

    One of A and B is split like the layer. The other is whole, and gets a term of its gradient on
    each rank. So the adapter's sums travel in the layer's own all-reduce.
    """

    a: Matrix
    bs: Sequence[Matrix]
    scale: float
    dropout: float
    share: int
    """Which share of the input this rank has. Ranks with the same one must drop the same."""

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [matrix.weight for matrix in (self.a, *self.bs)]

    def forward(self, rows: Tensor, outputs: Sequence[Tensor], training: bool) -> Pass:
        """Adds to the layer's `outputs`."""
        # From the generator that each microbatch seeds, and that recomputation restores.
        seed = int(torch.randint(2**31, ())) + self.share if training and self.dropout else None
        kept = rows if seed is None else self._mask(rows, seed).mul_(rows)
        narrow = self.a.forward(kept).mul_(self._factor(seed))
        for b, output in zip(self.bs, outputs, strict=True):
            if output.dtype == narrow.dtype:
                output.addmm_(narrow, b.weight.T)
            else:
                output.add_(b.forward(narrow))
        return Pass(narrow, seed)

    def backward(
        self, grads: Sequence[Tensor], rows: Tensor, kept: Pass, grad_rows: Tensor | None
    ) -> None:
        """Adds to the gradients of A and B, and to `grad_rows`."""
        assert kept.narrow is not None
        grad_narrow: Any = None
        for b, grad in zip(self.bs, grads, strict=True):
            b.add_weight_gradient(grad, kept.narrow)
            grad_narrow = b.input_gradient(grad, add_to=grad_narrow)
        grad_narrow.mul_(self._factor(kept.seed))
        mask = None if kept.seed is None else self._mask(rows, kept.seed)
        if grad_rows is not None and mask is not None:
            grad_rows.addcmul_(self.a.input_gradient(grad_narrow), mask)
        elif grad_rows is not None:
            self.a.input_gradient(grad_narrow, add_to=grad_rows)
        if self.a.weight.requires_grad:
            self.a.add_weight_gradient(grad_narrow, rows if mask is None else mask.mul_(rows))

    def _factor(self, seed: int | None) -> float:
        return self.scale if seed is None else self.scale / (1 - self.dropout)

    def _mask(self, rows: Tensor, seed: int) -> Tensor:
        generator = None if rows.is_meta else torch.Generator(rows.device).manual_seed(seed)
        return rows.new_empty(rows.shape).bernoulli_(1 - self.dropout, generator=generator)


class SplitLinear(nn.Module):
    """This rank's matrices of a layer, which the functions that compute with them go through."""

    def __init__(self, matrices: list[Matrix]) -> None:
        super().__init__()
        self.matrices = matrices
        self.adapter: Adapter | None = None

    @property
    def factors(self) -> list[nn.Parameter]:
        """Give these to the function too, so that autograd knows when their gradients are done."""
        own = [parameter for matrix in self.matrices for parameter in matrix.parameters]
        return own + self.adapter.parameters if self.adapter else own

    @property
    def needs_input(self) -> bool:
        """Whether a parameter's gradient is computed from it."""
        readers = [*self.matrices, self.adapter.a] if self.adapter else self.matrices
        return any(matrix.weight.requires_grad for matrix in readers)

    def products(self, x: Tensor) -> tuple[list[Tensor], Pass]:
        outputs = [matrix.forward(x) for matrix in self.matrices]
        if not self.adapter:
            return outputs, Pass()
        flat = [output.view(-1, output.shape[-1]) for output in outputs]
        return outputs, self.adapter.forward(x.flatten(0, -2), flat, self.training)


def unkept(shape: Sequence[int], like: Tensor) -> Tensor:
    """Stands in for an input of which a backward pass reads only the shape."""
    return like.new_empty(()).expand(shape)


class _Products(Function):
    """Forward: one input times several layers. Backward: one all-reduce of the input's gradient
    for them all, with `overlap` during the weights' gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        layers: Sequence[SplitLinear],
        group: Group | None,
        overlap: bool,
        *_: Tensor,  # the layers' factors
    ) -> tuple[Tensor, ...]:
        outputs, passes = zip(*(layer.products(x) for layer in layers), strict=True)
        kept = x if any(layer.needs_input for layer in layers) else None
        ctx.save_for_backward(kept, *(narrow for narrow, _ in passes))
        ctx.layers, ctx.group, ctx.overlap, ctx.shape = layers, group, overlap, x.shape
        ctx.seeds = [seed for _, seed in passes]
        return tuple(output for of_layer in outputs for output in of_layer)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *narrows = ctx.saved_tensors
        rows = (unkept(ctx.shape, grads[0]) if x is None else x).flatten(0, -2)
        flat = (grad.flatten(0, -2) for grad in grads)
        by_layer = [[next(flat) for _ in layer.matrices] for layer in ctx.layers]
        pairs = [
            pair
            for layer, of_layer in zip(ctx.layers, by_layer, strict=True)
            for pair in zip(layer.matrices, of_layer, strict=True)
        ]
        grad_x: Any = None
        for matrix, grad in pairs if ctx.needs_input_grad[0] else []:
            grad_x = matrix.input_gradient(grad, add_to=grad_x)
        for layer, of_layer, *kept in zip(ctx.layers, by_layer, narrows, ctx.seeds, strict=True):
            if layer.adapter:
                layer.adapter.backward(of_layer, rows, Pass(*kept), grad_x)
        group = None if grad_x is None else ctx.group
        reduction = group and ctx.overlap and group.start_all_reduce(grad_x)
        if group and not ctx.overlap:
            group.all_reduce(grad_x)
        for matrix, grad in pairs:
            matrix.add_weight_gradient(grad, rows)
        if reduction:
            reduction.wait()
        grad_x = None if grad_x is None else grad_x.view(ctx.shape)
        return grad_x, *[None] * (len(ctx.needs_input_grad) - 1)


class SharedInput:
    """Column-split layers that read one input, such as query, key and value.

    The model calls them one by one. The first call computes them all.
    """

    def __init__(self, group: Group | None, async_allreduce: bool) -> None:
        self.group = group
        self.async_allreduce = async_allreduce
        self.layers: list[ColumnParallelLinear] = []
        self._outputs: dict[ColumnParallelLinear, list[Tensor]] = {}

    def output(self, layer: "ColumnParallelLinear", x: Tensor) -> list[Tensor]:
        if layer is self.layers[0]:
            factors = [factor for member in self.layers for factor in member.factors]
            made = iter(_Products.apply(x, self.layers, self.group, self.async_allreduce, *factors))
            self._outputs = {
                member: [next(made) for _ in member.matrices] for member in self.layers
            }
        return self._outputs.pop(layer)


class ColumnParallelLinear(SplitLinear):
    """This rank's outputs of a layer. A fused layer has a matrix for each thing that it fuses."""

    def __init__(self, matrices: list[Matrix], shared: SharedInput) -> None:
        super().__init__(matrices)
        self.shared = shared
        self.held = nn.ParameterList(p for matrix in matrices for p in matrix.parameters)
        shared.layers.append(self)

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        outputs = self.shared.output(self, x)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)


class RowParallelLinear(SplitLinear):
    """A layer on this rank's inputs. The bias is whole, and added after the ranks' sum."""

    def __init__(self, matrix: Matrix, bias: nn.Parameter | None, group: Group) -> None:
        super().__init__([matrix])
        self.matrix, self.group = matrix, group
        self.weight, self.bias = matrix.weight, bias

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        (part,) = _Products.apply(x.flatten(0, -2), [self], None, False, *self.factors)
        return self.total(part, x.shape[:-1])

    @torch.compiler.disable
    def total(self, part: Tensor, tokens: torch.Size) -> Tensor:
        """The layer's output, from this rank's term: a row for each token, without the bias."""
        total = reduce_from_group(part, self.group).unflatten(0, tokens)
        return total if self.bias is None else total + self.bias


class SplitRMSNorm(nn.Module):
    """Of a vector that is itself split over the tensor group, as in OLMo 2."""

    def __init__(self, weight: nn.Parameter, full_width: int, eps: float, group: Group) -> None:
        super().__init__()
        self.weight, self.full_width, self.eps, self.group = weight, full_width, eps, group

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        squares = AllReduce.apply(wide.square().sum(-1, keepdim=True), self.group)
        return (self.weight * wide * torch.rsqrt(squares / self.full_width + self.eps)).to(x.dtype)
