"""Causal attention within each document of a packed sample, as transformers' models call it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface

from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.devices import is_gpu
from skerry_worker.runtime.microbatch import Documents
from skerry_worker.runtime.models.attention_kernels import EachAlone, GpuKernels, StockKernels
from skerry_worker.runtime.mp.sequence import over_whole_samples

IMPLEMENTATION = "skerry"


class Attend:
    """Attention for one microbatch. The model hands it down to each layer as `attend`."""

    def __init__(self, documents: Documents, tensor: Group, sequence: Group) -> None:
        self.documents, self.tensor, self.sequence = documents, tensor, sequence
        on_cpu = EachAlone if documents.sides else StockKernels
        self._kernels = (GpuKernels if is_gpu(documents.bounds) else on_cpu)(documents)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, dropout: float, **options: Any
    ) -> Tensor:
        def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
            q, k, v = map(self.documents.in_full, (q, k, v))
            size, widest = v.shape[3], max(q.shape[3], v.shape[3])
            if size != q.shape[3]:  # the kernels take one size, and zeros change no score
                q, k, v = (pad(x, (0, widest - x.shape[3])) for x in (q, k, v))
            output = self._kernels.attend(q, k, v, sinks=sinks, dropout=dropout, **options)
            return self.documents.as_given(output if size == widest else output[..., :size])

        with _own_draws(self.tensor.index, q.device) if dropout else nullcontext():
            weights = [] if sinks is None else [sinks[None]]
            return over_whole_samples(attend, (q, k, v), weights, self.sequence)


def heads_in_use(tensors: Sequence[Tensor], heads: list[int] | None) -> Sequence[Tensor]:
    """Of keys or values that every rank of the tensor group has whole, this rank's heads."""
    if not heads:
        return tensors
    return [torch.stack([x[:, head] for head in heads], dim=1) for x in tensors]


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
    module: Any, q: Tensor, k: Tensor, v: Tensor, _: None, *, attend: Attend, **given: Any
) -> tuple[Tensor, None]:
    k, v = heads_in_use((k, v), module.kv_heads_in_use)
    window, cap, scale = given.get("sliding_window"), given.get("softcap"), given["scaling"]
    sinks, dropout = given.get("s_aux"), given["dropout"]
    output = attend(q, k, v, sinks, dropout, window=window, cap=cap, scale=scale)
    return output.transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _attention)
