"""Causal attention within each document of a packed sample, as transformers' models call it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.devices import is_gpu
from skerry_worker.runtime.microbatch import Documents
from skerry_worker.runtime.models.attention_kernels import GpuKernels, StockKernels
from skerry_worker.runtime.mp.sequence import over_whole_samples

IMPLEMENTATION = "skerry"


class Attend:
    """Attention for one microbatch. The model hands it down to each layer as `attend`."""

    def __init__(
        self, documents: Documents, kv_heads: list[int] | None, tensor: Group, sequence: Group
    ) -> None:
        self.kv_heads, self.tensor, self.sequence = kv_heads, tensor, sequence
        self._kernels = (GpuKernels if is_gpu(documents.bounds) else StockKernels)(documents)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None, **options: Any
    ) -> Tensor:
        if self.kv_heads:
            k, v = (torch.stack([x[:, head] for head in self.kv_heads], dim=1) for x in (k, v))
        attend = partial(self._kernels.attend, dropout=dropout, window=window, **options)
        with _own_draws(self.tensor.index, q.device) if dropout else nullcontext():
            return over_whole_samples(attend, q, k, v, self.sequence)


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
    output = attend(q, k, v, given["dropout"], window, scale=given["scaling"], cap=cap)
    return output.transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _attention)
