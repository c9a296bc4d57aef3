"""Sequence parallelism: around attention, ranks trade their tokens for a share of the heads."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from skerry.rules.heads import traded_heads
from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.mp.collectives import AllToAll


def over_whole_samples(
    mix: Callable[..., Tensor], inputs: Sequence[Tensor], weights: Sequence[Tensor], group: Group
) -> Tensor:
    """`mix(*inputs, *weights)`, which treats each head apart.

    Its inputs and output are [samples, heads, tokens, size], and its weights [1, heads, ...]. Each
    has either the query heads or the key-value heads.
    """
    if group.size == 1:
        return mix(*inputs, *weights)
    ranks, counts = group.size, [x.shape[1] for x in inputs]
    heads = max(counts)
    repeats, spare = traded_heads(heads, min(counts), ranks)

    def by_rank(x: Tensor) -> Tensor:
        if repeats > 1 and x.shape[1] < heads:
            x = x.repeat_interleave(repeats, dim=1)
        if spare:
            x = pad(x, (0, 0) * (x.ndim - 2) + (0, spare))
        return x.unflatten(1, (ranks, -1))

    # [ranks, samples, tokens of a rank, heads of a rank, size], all in one message
    shares = [by_rank(x).permute(1, 0, 3, 2, 4) for x in inputs]
    received = AllToAll.apply(torch.cat([share.flatten(3) for share in shares], dim=3), group)
    parts = received.transpose(0, 1).flatten(1, 2).split([s.shape[3:].numel() for s in shares], 2)
    whole = [
        x.unflatten(2, s.shape[3:]).transpose(1, 2) for x, s in zip(parts, shares, strict=True)
    ]
    output = mix(*whole, *(by_rank(weight)[:, group.index] for weight in weights))
    returned = AllToAll.apply(output.unflatten(2, (ranks, -1)).permute(2, 0, 1, 3, 4), group)
    return returned.transpose(0, 1).flatten(1, 2)[:, :heads]
