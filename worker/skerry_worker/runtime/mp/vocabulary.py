"""The embedding and the output layer, each split along the vocabulary."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from skerry.rules.batches import loss_chunks
from skerry.rules.ranges import overlap, share, shifted, width
from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.devices import is_gpu
from skerry_worker.runtime.mp.collectives import reduce_from_group
from skerry_worker.runtime.mp.linear import Adapter, Matrix

aten: Any = torch.ops.aten


def locate(ids: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
    """Each id's row on this rank, and whether it really is here."""
    rows = (ids - first).clamp(0, count - 1)
    return rows, rows + first == ids


class TrainedRows:
    """The rows of a frozen table that train. Every rank holds them all, and uses its own.

    They are written into the table before each use, so only the backward pass has to know of them.
    """

    def __init__(self, values: nn.Parameter, ids: range, words: slice) -> None:
        """The rank's table has the rows `words`."""
        self.values, self.first = values, ids.start - words.start
        mine = overlap(slice(ids.start, ids.stop), words)
        self._rows, self._slots = (
            shifted(mine, -start) if width(mine) else slice(0, 0)
            for start in (words.start, ids.start)
        )

    def write(self, table: Tensor) -> None:
        table.data[self._rows] = self.values.detach()[self._slots]

    def add_gradient(self, grad_logits: Tensor, hidden: Tensor) -> None:
        assert self.values.grad is not None
        self.values.grad[self._slots].addmm_(grad_logits[:, self._rows].T.float(), hidden.float())


class _Lookup(Function):
    """Forward: rows of a table, zero where not `present`. Backward: added in place to the `.grad`
    of `learner`, at its `slots`, where it `learns`."""

    @staticmethod
    def forward(
        ctx: Any, table: Tensor, rows: Tensor, present: Tensor, *learning: Tensor
    ) -> Tensor:
        ctx.learning = learning
        return nn.functional.embedding(rows, table).mul_(present[..., None])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        learner, slots, learns = ctx.learning
        grad = grad.float() * learns[..., None]
        learner.grad.index_add_(0, slots.flatten(), grad.flatten(0, -2))
        return (None,) * 6


class VocabParallelEmbedding(nn.Module):
    def __init__(
        self, weight: nn.Parameter, first: int, group: Group, padding_id: int | None, scale: float
    ) -> None:
        super().__init__()
        self.weight, self.first, self.group = weight, first, group
        self.padding_id, self.scale = padding_id, scale
        self.adapter: Adapter | None = None
        self.trained_rows: TrainedRows | None = None

    def forward(self, ids: Tensor) -> Tensor:
        rows, present = locate(ids, self.first, len(self.weight))
        learns = present if self.padding_id is None else present & (ids != self.padding_id)
        learner, slots = self.weight, rows
        if new := self.trained_rows:
            new.write(self.weight)
            slots, is_new = locate(rows, new.first, len(new.values))
            learner, learns = new.values, learns & is_new
        part = _Lookup.apply(self.weight.detach(), rows, present, learner, slots, learns)
        if adapter := self.adapter:
            narrow = nn.functional.embedding(rows, adapter.a.weight.T) * present[..., None]
            narrow = narrow.where(learns[..., None], narrow.detach())
            part = part.add(adapter.bs[0].forward(narrow), alpha=adapter.scale)
        vectors = reduce_from_group(part, self.group)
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
        self.adapter: Adapter | None = None
        self.trained_rows: TrainedRows | None = None

    @property
    def factors(self) -> list[nn.Parameter]:
        """All that the logits depend on."""
        rows = [self.trained_rows.values] if self.trained_rows else []
        return self.matrix.parameters + rows + (self.adapter.parameters if self.adapter else [])

    def chunks(self, rows: Tensor) -> list[slice]:
        frozen = not self.matrix.weight.requires_grad
        count = loss_chunks(len(rows), self.vocab, self.group.size, is_gpu(rows), frozen)
        return [share(len(rows), number, count) for number in range(count)]

    def forward(
        self, rows: Tensor, training: bool
    ) -> tuple[Tensor, Callable[[Tensor, Tensor | None], None]]:
        """Outside autograd: the logits in fp32, and their backward pass.

        That takes their gradient times `scale`, and any rows' gradient to add this rank's term to.
        """
        if self.trained_rows:
            self.trained_rows.write(self.matrix.weight)
        logits = self.matrix.forward_in_fp32(rows)
        kept = self.adapter and self.adapter.forward(rows, [logits], training)
        if self.scale != 1:
            logits.mul_(self.scale)
        if self.cap:
            bent = logits.div_(self.cap).tanh_()
            logits = bent * self.cap

        def backward(grad: Tensor, grad_rows: Tensor | None) -> None:
            if self.cap:
                aten.tanh_backward.grad_input(grad, bent, grad_input=grad)
            grad = grad.to(rows.dtype)
            if grad_rows is not None:
                self.matrix.input_gradient(grad, add_to=grad_rows)
            self.matrix.add_weight_gradient(grad, rows)
            if self.adapter and kept:
                self.adapter.backward([grad], rows, kept, grad_rows)
            if self.trained_rows:
                self.trained_rows.add_gradient(grad, rows)

        return logits, backward
