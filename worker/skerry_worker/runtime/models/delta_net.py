"""Qwen's gated delta net on one rank's heads. The stock one lets documents run into each other.

Here the convolution and the rule start anew with every document, yet no shape depends on those.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn.functional import pad, softplus
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from skerry_worker.runtime.microbatch import Documents
from skerry_worker.runtime.models.attention import Attend, heads_in_use
from skerry_worker.runtime.mp.sequence import over_whole_samples

CHUNK = 64

_outside_graphs = torch.compiler.disable(over_whole_samples)


class GatedDeltaNet(nn.Module):
    def __init__(
        self, split: Any, others: dict[str, list[nn.Parameter]], key_heads: list[int] | None
    ) -> None:
        """`split` is the stock module with its linear layers split, and `others` has this rank's
        runs of its other parameters. `key_heads` are those in use, where the rank has them all."""
        super().__init__()
        self.in_proj_qkv, self.in_proj_z = split.in_proj_qkv, split.in_proj_z
        self.in_proj_b, self.in_proj_a = split.in_proj_b, split.in_proj_a
        self.taps = nn.ParameterList(others["conv1d.weight"])
        (self.A_log,), (self.dt_bias,) = others["A_log"], others["dt_bias"]
        self.norm, self.out_proj, self.act_fn = split.norm, split.out_proj, ACT2FN[split.activation]
        self.key_heads = key_heads
        self.key_size, self.value_size = split.head_k_dim, split.head_v_dim

    def forward(self, hidden_states: Tensor, attend: Attend, **_: Any) -> Tensor:
        mixed, gate = self.in_proj_qkv(hidden_states), self.in_proj_z(hidden_states)
        rate, step = self.in_proj_b(hidden_states), self.in_proj_a(hidden_states)
        q, k, v = (x.transpose(1, 2) for x in self._heads(mixed, dim=2))
        q_taps, k_taps, v_taps = self._heads(torch.cat(list(self.taps)).transpose(0, 1), dim=1)
        q, k, q_taps, k_taps = heads_in_use((q, k, q_taps, k_taps), self.key_heads)
        output = _outside_graphs(
            partial(_computed_twice, partial(self._mix, attend.documents)),
            (q, k, v, rate.mT[..., None], step.mT[..., None]),
            (q_taps, k_taps, v_taps, self.A_log.view(1, -1, 1, 1), self.dt_bias.view(1, -1, 1, 1)),
            attend.sequence,
        )
        gate = gate.unflatten(2, (-1, self.value_size))
        return self.out_proj(_computed_twice(self.norm, output.transpose(1, 2), gate).flatten(2))

    def _heads(self, channels: Tensor, dim: int) -> list[Tensor]:
        """Those of the queries, the keys and the values, each as heads and their size."""
        values = len(self.A_log) * self.value_size
        keys = (channels.shape[dim] - values) // 2
        parts = channels.split([keys, keys, values], dim)
        sizes = self.key_size, self.key_size, self.value_size
        return [x.unflatten(dim, (-1, size)) for x, size in zip(parts, sizes, strict=True)]

    def _mix(self, documents: Documents, *tensors: Tensor) -> Tensor:
        *by_token, q_taps, k_taps, v_taps, log_scale, bias = tensors
        *inputs, rate, step = map(documents.in_full, by_token)
        token = torch.arange(rate.shape[2], device=rate.device)
        positions = token - documents.earliest(len(rate), None)
        q, k, v = (
            self.act_fn(convolve(x, taps, positions))
            for x, taps in zip(inputs, (q_taps, k_taps, v_taps), strict=True)
        )
        log_decay = -log_scale.float().exp() * softplus(step.float() + bias)
        output = delta_rule(q, k, v, log_decay, rate.float().sigmoid(), positions)
        return documents.as_given(output.to(rate.dtype))


@torch.compiler.disable
def _computed_twice(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Its tensors in fp32 would be most of what a layer keeps for the backward pass."""
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)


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
    """A head's state S takes in a token as S <- a S, then S <- S + b k (v - S'k)', and answers S'q.

    Within a chunk of tokens that is a triangular system, so only the chunks need go one by one.
    All are [samples, heads, tokens, size] in fp32, and `log_decay` and `rate` have a size of 1.
    Several heads of `v` may share one of `q` and `k`.
    """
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
