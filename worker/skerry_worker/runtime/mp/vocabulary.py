"""The embedding, the output layer and the loss, each split along the vocabulary."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.devices import is_gpu
from skerry_worker.runtime.mp.collectives import sum_parts
from skerry_worker.runtime.mp.linear import Matrix
from skerry_worker.runtime.ranges import share

aten: Any = torch.ops.aten

GPU_LOGITS = 2**29
"""In a chunk. Each chunk reads and writes the layer's whole gradient, which a product over fewer
than about 2,000 tokens does not hide."""
CPU_LOGITS, CPU_TOKENS = 2**24, 512


def _locate(ids: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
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


class VocabularyEmbedding(nn.Module):
    def __init__(
        self, weight: nn.Parameter, first: int, group: Group, padding_id: int | None, scale: float
    ) -> None:
        super().__init__()
        self.weight, self.first, self.group = weight, first, group
        self.padding_id, self.scale = padding_id, scale

    def forward(self, ids: Tensor) -> Tensor:
        rows, present = _locate(ids, self.first, len(self.weight))
        learns = present if self.padding_id is None else present & (ids != self.padding_id)
        vectors = sum_parts(_Lookup.apply(self.weight, rows, present, learns), self.group)
        if self.scale == 1:
            return vectors
        return vectors * torch.tensor(self.scale, dtype=vectors.dtype)  # rounded, as Gemma has it


class VocabularyLoss(nn.Module):
    """The output layer and the summed cross-entropy, a few tokens at a time.

    A chunk's logits turn into their own gradient in place and are used at once, so the whole
    logits never exist. The result must be the root of the backward pass, with gradient 1.
    """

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
        self.matrix, self.first, self.group = matrix, words.start, group
        self.scale, self.cap = scale, cap
        self.held = nn.ParameterList(matrix.parameters)
        # From the largest share of the vocabulary, since every rank must cut the same chunks.
        self._most_words = vocab // group.size + 1

    def chunks(self, rows: Tensor) -> list[slice]:
        if is_gpu(rows):
            most = GPU_LOGITS // self._most_words
        else:
            most = min(CPU_TOKENS, CPU_LOGITS // self._most_words)
        count = -(-len(rows) // max(1, most))
        return [share(len(rows), number, count) for number in range(count)]

    def forward(self, hidden: Tensor, labels: Tensor) -> Tensor:
        learning = torch.is_grad_enabled()
        return _Loss.apply(hidden, labels, self, learning, *self.matrix.parameters)

    def of_chunk(self, hidden: Tensor, labels: Tensor, grad_hidden: Tensor | None) -> Tensor:
        logits = self.matrix.forward_in_fp32(hidden)
        if self.scale != 1:
            logits.mul_(self.scale)
        if self.cap:
            bent = logits.div_(self.cap).tanh_()
            logits = bent * self.cap
        is_target = labels >= 0
        columns, present = _locate(labels[:, None], self.first, logits.shape[1])
        picked = logits.gather(1, columns) * present
        peak = logits.amax(1, keepdim=True)
        weights = logits.sub_(peak).exp_()

        # Every rank learns every rank's two numbers per token, in one collective.
        found = logits.new_zeros(2, self.group.size, len(labels), 1)
        found[0, self.group.index] = peak + weights.sum(1, keepdim=True).log()
        found[1, self.group.index] = picked
        self.group.all_reduce(found)
        normalizer = found[0].logsumexp(0)

        if grad_hidden is not None:
            grad = weights.mul_((peak - normalizer).exp() * is_target[:, None] * self.scale)
            grad.scatter_add_(1, columns, present * -float(self.scale))
            if self.cap:
                aten.tanh_backward.grad_input(grad, bent, grad_input=grad)
            grad = grad.to(hidden.dtype)
            self.matrix.input_gradient(grad, add_to=grad_hidden)
            self.matrix.add_weight_gradient(grad, hidden)
        return ((normalizer - found[1].sum(0))[:, 0] * is_target).sum(dtype=torch.float64)


class _Loss(Function):
    """Forward: the loss and its gradients. Backward: all-reduce the hidden states' gradient."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, labels: Tensor, loss: VocabularyLoss, learning: bool, *_: Tensor
    ) -> Tensor:
        rows, labels = hidden.flatten(0, -2), labels.flatten()
        grad = torch.zeros_like(rows) if learning else None
        ctx.grad, ctx.shape, ctx.group = grad, hidden.shape, loss.group
        runs = loss.chunks(rows)
        return torch.stack(
            [loss.of_chunk(rows[r], labels[r], None if grad is None else grad[r]) for r in runs]
        ).sum()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        grad, ctx.grad = ctx.grad, None
        ctx.group.all_reduce(grad)
        return grad.view(ctx.shape), *[None] * (len(ctx.needs_input_grad) - 1)
