"""The cross-entropy of each target token."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn.functional import cross_entropy

from skerry_worker.corpus.tokens.words import IGNORED_LABEL
from skerry_worker.runtime.microbatch import Microbatch
from skerry_worker.runtime.mp.vocabulary import OutputLayer, locate
from skerry_worker.runtime.objectives.objective import Loss, Outputs


class NextToken:
    metrics: list[str] = []

    def __call__(self, outputs: Outputs, batch: Microbatch) -> Loss:
        labels = outputs.by_row(batch.labels, IGNORED_LABEL)
        if head := outputs.head:
            rows, learning = _joined(outputs.hidden), torch.is_grad_enabled()
            loss = _Chunked.apply(rows, _joined(labels), head, learning, *head.factors)
        else:
            passes = zip(outputs.hidden, labels, strict=True)
            losses = [cross_entropy(x.float(), wanted, reduction="sum") for x, wanted in passes]
            loss = torch.stack(losses).double().sum()
        return Loss(loss, batch.targets, loss[None])


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class _Chunked(Function):
    """Forward: the loss and its gradients. Backward: all-reduce the hidden states' gradient.

    A chunk's logits turn into their own gradient in place and are used at once, so the whole
    logits never exist. The result's own gradient is taken to be 1.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, labels: Tensor, head: OutputLayer, learning: bool, *_: Tensor
    ) -> Tensor:
        grad = torch.zeros_like(rows) if learning and ctx.needs_input_grad[0] else None
        ctx.grad, ctx.group = grad, head.group
        losses = [
            _of_chunk(head, rows[run], labels[run], learning, None if grad is None else grad[run])
            for run in head.chunks(rows)
        ]
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        grad, ctx.grad = ctx.grad, None
        if grad is not None:
            ctx.group.all_reduce(grad)
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)


def _of_chunk(
    head: OutputLayer, rows: Tensor, labels: Tensor, learning: bool, grad_rows: Tensor | None
) -> Tensor:
    logits, backward = head(rows, learning)
    is_target = labels >= 0
    columns, present = locate(labels[:, None], head.first, logits.shape[1])
    picked = logits.gather(1, columns) * present
    peak = logits.amax(1, keepdim=True)
    weights = logits.sub_(peak).exp_()

    # Every rank learns every rank's two numbers per token, in one collective.
    found = logits.new_zeros(2, head.group.size, len(labels), 1)
    found[0, head.group.index] = peak + weights.sum(1, keepdim=True).log()
    found[1, head.group.index] = picked
    head.group.all_reduce(found)
    normalizer = found[0].logsumexp(0)

    if learning:
        grad = weights.mul_((peak - normalizer).exp() * is_target[:, None] * head.scale)
        grad.scatter_add_(1, columns, present * -float(head.scale))
        backward(grad, grad_rows)
    return ((normalizer - found[1].sum(0))[:, 0] * is_target).sum(dtype=torch.float64)
