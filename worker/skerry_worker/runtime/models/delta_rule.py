"""The gated delta rule and its convolution, each starting anew with every document.

A head's state S takes in a token as S <- a S, then S <- S + b k (v - S'k)', and answers S'q.
Within a chunk of tokens that is a triangular system, so only the chunks need go one by one.
No shape depends on the documents.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn.functional import pad

CHUNK = 64


def convolve(x: Tensor, taps: Tensor, positions: Tensor) -> Tensor:
    """Each channel of `x` [samples, heads, tokens, size] by its `taps` [1, heads, size, taps],
    in fp32. `positions` [samples, tokens] count from each document's start."""
    *earlier, own = taps.float()[:, :, None].unbind(-1)
    total = x * own
    for lag, tap in enumerate(reversed(earlier), start=1):
        lagging = pad(x, (0, 0, lag, 0))[:, :, :-lag] * (positions >= lag)[:, None, :, None]
        total = torch.addcmul(total, lagging, tap)
    return total


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor, positions: Tensor
) -> Tensor:
    """All are [samples, heads, tokens, size] in fp32, and `log_decay` and `rate` have a size of 1.
    Several heads of `v` may share one of `q` and `k`."""
    tokens, heads = q.shape[2], q.shape[1]
    size = min(CHUNK, tokens)

    def in_chunks(x: Tensor) -> Tensor:
        """[chunks, samples, key heads, heads that share one, tokens, size]"""
        x = pad(x, (0, 0, 0, -tokens % size)).unflatten(2, (-1, size))
        return x.unflatten(1, (min(heads, x.shape[1]), -1)).movedim(3, 0).contiguous()

    q, k = _unit(q) * q.shape[3] ** -0.5, _unit(k)
    q, k, v, log_decay, rate = map(in_chunks, (q, k, v, log_decay, rate))
    token, behind = torch.arange(size, device=q.device), in_chunks(positions[:, None, :, None])
    distance = token[:, None] - token
    # What is left at each token of an earlier token's update, and of the state before the chunk.
    total = log_decay.cumsum(-2)
    of_token = (
        (total - total.mT).masked_fill((distance < 0) | (distance > behind), -torch.inf).exp()
    )
    of_state = total.exp() * (behind > token[:, None])

    system = k @ k.mT * of_token * rate
    identity = torch.eye(size, device=q.device)
    solution = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
    solution = solution * rate.mT
    written, erased = solution @ v, (solution * of_state.mT) @ k
    lasting = k.mT * of_token[..., -1:, :]
    kept = of_state[..., -1:, :] * torch.eye(k.shape[-1], device=q.device) - lasting @ erased
    states = _Recurrence.apply(kept.flatten(1, 3), (lasting @ written).flatten(1, 3))
    states = states.unflatten(1, v.shape[1:4])
    output = (q @ states) * of_state + (q @ k.mT * of_token) @ (written - erased @ states)
    return output.movedim(0, 3).flatten(1, 2).flatten(2, 3)[:, :, :tokens]


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


class _Recurrence(Function):
    """Along the first dimension: s[0] = 0, and s[i + 1] = kept[i] @ s[i] + added[i]."""

    @staticmethod
    def forward(ctx: Any, kept: Tensor, added: Tensor) -> Tensor:
        states = torch.cat([torch.zeros_like(added[:1]), added[:-1]]).contiguous()
        for step in _steps(kept):
            states[step + 1].baddbmm_(kept[step], states[step])
        ctx.save_for_backward(kept, states)
        return states

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        kept, states = ctx.saved_tensors
        added = torch.cat([grad[1:], torch.zeros_like(grad[:1])]).contiguous()
        for step in reversed(_steps(kept)):
            added[step - 1].baddbmm_(kept[step].mT, added[step])
        return added @ states.mT, added


def _steps(chunks: Tensor) -> range:
    """They work in place, so a rehearsal has nothing to learn from them."""
    return range(1, 0 if chunks.is_meta else len(chunks) - 1)
