"""Causal attention within each document of a packed sample, on PyTorch's fused kernels."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from skerry_worker.comm.group import Group
from skerry_worker.models import causal_runs
from skerry_worker.mp.sequence import over_whole_samples

IMPLEMENTATION = "skerry"
# From this mean length, a kernel for each document beats one kernel with a mask.
LONG_DOCUMENT = 128
# Not cuDNN's kernel, which is planned anew for each length.
FOR_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Attend:
    """Attention for one microbatch. The model hands it down to each layer as `attend`."""

    def __init__(
        self, documents: list[list[int]], kv_heads: list[int] | None, tensor: Group, sequence: Group
    ) -> None:
        self.documents, self.kv_heads = documents, kv_heads
        self.tensor, self.sequence = tensor, sequence
        self._masks: dict[int | None, Tensor] = {}

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, dropout: float, **options: Any) -> Tensor:
        if self.kv_heads:
            k, v = (torch.stack([x[:, head] for head in self.kv_heads], dim=1) for x in (k, v))
        attend = partial(self._within_documents, dropout=dropout, **options)
        with _own_draws(self.tensor.index, q.device) if dropout else nullcontext():
            return over_whole_samples(attend, q, k, v, self.sequence)

    def _within_documents(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None, cap: float | None, **options: Any
    ) -> Tensor:
        lengths = [length for sample in self.documents for length in sample]
        if window and window >= max(lengths):
            window = None
        if cap:
            return _capped(q, k, v, self._mask(window, q), cap, **options)
        if not window and len(lengths) == len(self.documents):
            return _fused(q, k, v, None, **options)
        if window or sum(lengths) < LONG_DOCUMENT * len(lengths):
            return _fused(q, k, v, self._mask(window, q), **options)
        # Each as [1, heads, the tokens of all samples, head size], cut at the documents' ends.
        cut = (x.transpose(1, 2).flatten(0, 1)[None].split(lengths, dim=1) for x in (q, k, v))
        with sdpa_kernel(FOR_ANY_LENGTH):
            outputs = [
                _fused(a.transpose(1, 2), b.transpose(1, 2), c.transpose(1, 2), None, **options)
                for a, b, c in zip(*cut, strict=True)
            ]
        joined = torch.cat([output[0].transpose(0, 1) for output in outputs])
        return joined.unflatten(0, (len(q), -1)).transpose(1, 2)

    def _mask(self, window: int | None, q: Tensor) -> Tensor:
        """[samples, 1, query, key], added to the scores. Of a boolean one, each layer's backward
        pass would keep a copy of its own."""
        if window not in self._masks:
            reach = torch.stack([torch.cat([*map(torch.arange, s)]) for s in self.documents])
            reach = reach.clamp(max=window - 1) if window else reach
            token = torch.arange(reach.shape[1], device=q.device)
            earliest = token - reach.to(q.device, non_blocking=True)
            hidden = (token < earliest[:, None, :, None]) | (token > token[:, None])
            self._masks[window] = q.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self._masks[window]


def _fused(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, scale: float
) -> Tensor:
    if q.is_cuda and (mask is not None or q.dtype == torch.float32):
        k, v = _for_each_query(k, q), _for_each_query(v, q)  # that kernel has no grouped queries
    if not dropout and causal_runs.suits(q):
        return causal_runs.CausalRuns.apply(q, k, v, mask, scale)
    return scaled_dot_product_attention(
        q, k, v, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=k.shape != q.shape
    )


def _capped(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, cap: float, dropout: float, scale: float
) -> Tensor:
    """Gemma 2 bounds its scores, which the fused kernels cannot."""
    scores = torch.tanh(q @ _for_each_query(k, q).mT * (scale / cap)) * cap
    weights = (scores + mask).softmax(-1, dtype=torch.float32)
    return torch.dropout(weights.to(q.dtype), dropout, train=True) @ _for_each_query(v, q)


def _for_each_query(x: Tensor, q: Tensor) -> Tensor:
    return x if x.shape == q.shape else x.repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def seed_draws(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextmanager
def _own_draws(rank: int, device: torch.device) -> Iterator[None]:
    """A tensor group draws alike, as replicated activations need. Its heads must not."""
    seed = int(torch.randint(2**31, ())) + rank
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        seed_draws(seed, device)
        yield


@torch.compiler.disable
def _attention(
    _: Any, q: Tensor, k: Tensor, v: Tensor, __: None, *, attend: Attend, **given: Any
) -> tuple[Tensor, None]:
    window, cap = given.get("sliding_window"), given.get("softcap")
    output = attend(q, k, v, given["dropout"], scale=given["scaling"], window=window, cap=cap)
    return output.transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _attention)
