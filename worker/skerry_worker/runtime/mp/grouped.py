"""Products of rows with a matrix for each expert: all experts at once, or one after another."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, grouped_mm, pad

from skerry_worker.runtime.devices import is_gpu


@dataclass(frozen=True)
class TokenCopies:
    """Rows that are each a copy of one of `count` tokens."""

    tokens: Tensor
    count: int

    def spread(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.tokens)

    def summed(self, rows: Tensor) -> Tensor:
        """Each token's rows. `index_add_` would round every term, in any order on a GPU."""
        order, starts = self._bags
        return embedding_bag(order, rows, starts, mode="sum")

    @cached_property
    def _bags(self) -> tuple[Tensor, Tensor]:
        tokens, order = self.tokens.sort(stable=True)
        return order, torch.searchsorted(tokens, torch.arange(self.count, device=tokens.device))


class OneExpert(NamedTuple):
    """Its rows are few enough to stay in a CPU's cache from one operation to the next."""

    number: int
    run: slice
    """Of the rank's rows, which are sorted by expert."""
    tokens: Tensor

    def add_by_token(self, total: Tensor, rows: Tensor) -> None:
        total.index_add_(0, self.tokens, rows)

    def product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        return rows @ matrices[self.number]

    def add_outer(self, totals: Tensor, left: Tensor, right: Tensor) -> None:
        total = totals[self.number]
        if total.dtype == left.dtype:
            total.addmm_(left.T, right)
        else:
            total.add_(left.T @ right)

    def by_row(self, vectors: Tensor) -> Tensor:
        return vectors[self.number]


class AllExperts:
    """As `OneExpert`, with one kernel for all."""

    run = slice(None)

    def __init__(self, copies: TokenCopies, loads: Tensor) -> None:
        self.copies, self.tokens, self.loads = copies, copies.tokens, loads
        self.ends = loads.cumsum(0, dtype=torch.int32)

    def add_by_token(self, total: Tensor, rows: Tensor) -> None:
        total.add_(self.copies.summed(rows))

    def product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        product = grouped_mm(_aligned(rows), _aligned(matrices), offs=self.ends)
        return product[:, : matrices.shape[2]]

    def add_outer(self, totals: Tensor, left: Tensor, right: Tensor) -> None:
        if totals.stride(1) == 1:  # so that the sum runs along memory
            totals, left, right = totals.mT, right, left
        product = grouped_mm(_aligned(left).T, _aligned(right), offs=self.ends)
        totals.add_(product[:, : left.shape[1], : right.shape[1]])

    def by_row(self, vectors: Tensor) -> Tensor:
        return vectors.repeat_interleave(self.loads, 0, output_size=len(self.tokens))


def has_kernel(weight: Tensor) -> bool:
    """torch's grouped product is a loop on CPUs and in fp32, and one that ours beats."""
    return is_gpu(weight) and weight.dtype == torch.bfloat16


def _aligned(x: Tensor) -> Tensor:
    """The kernel reads 16 bytes at a time. Real models suit that, but not every adapter."""
    spare = [side for size in x.shape[:0:-1] for side in (0, -size % 8)]
    return pad(x, spare).contiguous() if any(spare) else x.clone() if x.data_ptr() % 16 else x


Part = OneExpert | AllExperts


def one_by_one(tokens: Tensor, loads: list[int]) -> list[Part]:
    runs = [slice(*ends) for ends in pairwise(accumulate(loads, initial=0))]
    return [OneExpert(n, run, tokens[run]) for n, run in enumerate(runs) if loads[n]]


@dataclass
class Stack:
    """A matrix for each of a rank's experts. Gradients are added straight into `.grad`."""

    weight: nn.Parameter
    bias: nn.Parameter | None = None
    transposed: bool = False
    """Stored as [experts, in, out], as gpt-oss does."""
    adapter: "tuple[Stack, Stack, float] | None" = None
    """LoRA's two factors, and its scale."""

    @property
    def parameters(self) -> list[nn.Parameter]:
        factors = [factor.weight for factor in self.adapter[:2]] if self.adapter else []
        return [p for p in (self.weight, self.bias, *factors) if p is not None]

    @property
    def learns(self) -> bool:
        """Whether `backward` needs the input."""
        return self.weight.requires_grad or self.adapter is not None

    def forward(self, part: Part, rows: Tensor, bias_scale: Tensor | None = None) -> Tensor:
        output = part.product(rows, self._in_by_out(self.weight))
        if self.adapter:
            a, b, scale = self.adapter
            output.add_(b.forward(part, a.forward(part, rows)), alpha=scale)
        if self.bias is None:
            return output
        bias = part.by_row(self.bias)
        return output.add_(bias) if bias_scale is None else output.addcmul_(bias, bias_scale)

    def backward(
        self, part: Part, grad: Tensor, rows: Any, bias_scale: Tensor | None = None
    ) -> Tensor:
        """Returns the gradient of `rows`."""
        if self.weight.grad is not None:
            part.add_outer(self._in_by_out(self.weight.grad), rows, grad)
        if self.bias is not None and self.bias.grad is not None:
            column = grad.new_ones(len(grad), 1) if bias_scale is None else bias_scale
            part.add_outer(self.bias.grad[:, None], column, grad)
        grad_rows = part.product(grad, self._in_by_out(self.weight).mT)
        if self.adapter:
            a, b, scale = self.adapter
            narrow = b.backward(part, grad, a.forward(part, rows).mul_(scale))
            grad_rows.add_(a.backward(part, narrow.mul_(scale), rows))
        return grad_rows

    def _in_by_out(self, stored: Tensor) -> Tensor:
        return stored if self.transposed else stored.mT
