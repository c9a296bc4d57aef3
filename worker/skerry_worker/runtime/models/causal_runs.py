"""Causal attention for CPUs, a run of queries at a time, each with only the keys up to its end.

PyTorch's CPU kernel skips later keys 512 at a time, so on short samples half of its work is masked.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from skerry_worker.runtime.devices import is_gpu
from skerry_worker.runtime.private import torch_calls

RUN, LONGEST = 64, 2048


def suits(q: Tensor) -> bool:
    return not is_gpu(q) and q.numel() > 0 and 2 * RUN <= q.shape[2] <= LONGEST


class CausalRuns(Function):
    """Tensors are [samples, heads, tokens, head size]. A `mask` must itself be causal."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: float) -> Tensor:
        out, ctx.normalizers = torch.empty_like(q), []
        for run, seen, rows in _runs(q, mask):
            out[run], normalizer = torch_calls.cpu_attention(
                q[run], k[seen], v[seen], attn_mask=rows, scale=scale
            )
            ctx.normalizers.append(normalizer)
        ctx.save_for_backward(q, k, v, out)
        ctx.mask, ctx.scale = mask, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out = ctx.saved_tensors
        grad_q = torch.empty_like(q)
        grad_k, grad_v = (torch.zeros_like(x, dtype=torch.float32) for x in (k, v))
        for (run, seen, rows), normalizer in zip(_runs(q, ctx.mask), ctx.normalizers, strict=True):
            tensors = grad[run], q[run], k[seen], v[seen], out[run], normalizer
            grad_q[run], of_k, of_v = torch_calls.cpu_attention_backward(
                *tensors, 0.0, False, attn_mask=rows, scale=ctx.scale
            )
            grad_k[seen].add_(of_k)
            grad_v[seen].add_(of_v)
        return grad_q, grad_k, grad_v, None, None


def _runs(q: Tensor, mask: Tensor | None) -> Iterator[tuple[Any, Any, Tensor]]:
    """The index of each run's queries and of the keys that they see, and its part of the mask."""
    length = q.shape[2]
    causal = q.new_full((RUN, length + RUN), -torch.inf).triu_(length + 1)
    for start in range(0, length, RUN):
        stop = min(start + RUN, length)
        rows = causal[: stop - start, length - start :] if mask is None else mask[:, :, start:stop]
        run, seen = ((..., slice(first, stop), slice(None)) for first in (start, 0))
        yield run, seen, rows[..., :stop].contiguous()
