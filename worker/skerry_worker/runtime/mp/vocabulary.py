"""The embedding and the output layer, each split along the vocabulary."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from skerry.rules.batches import loss_chunks
from skerry.rules.ranges import share
from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.devices import is_gpu
from skerry_worker.runtime.mp.collectives import sum_parts
from skerry_worker.runtime.mp.linear import Matrix

aten: Any = torch.ops.aten


def locate(ids: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
    """Each id's row on this rank, and whether it really is here."""
    rows = (ids - first).clamp(0, count - 1)
    return rows, rows + first == ids


class _Lookup(Function):
    """Forward: rows of a table, zero where not `present`. Backward: added in place to `.grad`."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, present: Tensor, learns: Tensor) -> Tensor:
        ctx.table, ctx.rows, ctx.learns = table, rows, learns
        return nn.functional.embedding(rows, table).mul_(present[..., None])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        grad = grad.float() * ctx.learns[..., None]
        ctx.table.grad.index_add_(0, ctx.rows.flatten(), grad.flatten(0, -2))
        return None, None, None, None


class VocabParallelEmbedding(nn.Module):
    def __init__(
        self, weight: nn.Parameter, first: int, group: Group, padding_id: int | None, scale: float
    ) -> None:
        super().__init__()
        self.weight, self.first, self.group = weight, first, group
        self.padding_id, self.scale = padding_id, scale

    def forward(self, ids: Tensor) -> Tensor:
        rows, present = locate(ids, self.first, len(self.weight))
        learns = present if self.padding_id is None else present & (ids != self.padding_id)
        vectors = sum_parts(_Lookup.apply(self.weight, rows, present, learns), self.group)
        if self.scale == 1:
            return vectors
        return vectors * torch.tensor(self.scale, dtype=vectors.dtype)  # rounded, as Gemma has it


class OutputLayer(nn.Module):
    """This rank's logits, for an objective that takes them a chunk of rows at a time."""

    def __init__(
        self,
        matrix: Matrix,
        words: slice,
        vocab: int,
        group: Group,
        scale: float,
        cap: float | None,
    ) -> None:
        """`matrix` puts out the `words` of a whole vocabulary of size `vocab`."""
        super().__init__()
        self.matrix, self.first, self.vocab, self.group = matrix, words.start, vocab, group
        self.scale, self.cap = scale, cap
        self.held = nn.ParameterList(matrix.parameters)

    def chunks(self, rows: Tensor) -> list[slice]:
        count = loss_chunks(len(rows), self.vocab, self.group.size, is_gpu(rows))
        return [share(len(rows), number, count) for number in range(count)]

    def forward(self, rows: Tensor) -> tuple[Tensor, Callable[[Tensor, Tensor], None]]:
        """Outside autograd: the logits in fp32, and their backward pass.

        That takes their gradient times `scale`, and the rows' gradient to add this rank's term to.
        """
        logits = self.matrix.forward_in_fp32(rows)
        if self.scale != 1:
            logits.mul_(self.scale)
        if self.cap:
            bent = logits.div_(self.cap).tanh_()
            logits = bent * self.cap

        def backward(grad: Tensor, grad_rows: Tensor) -> None:
            if self.cap:
                aten.tanh_backward.grad_input(grad, bent, grad_input=grad)
            grad = grad.to(rows.dtype)
            self.matrix.input_gradient(grad, add_to=grad_rows)
            self.matrix.add_weight_gradient(grad, rows)

        return logits, backward
