"""Sequence parallelism: around attention, ranks trade their tokens for a share of the heads."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from skerry.rules.heads import traded_heads
from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.mp.collectives import AllToAll

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Query, key and value to the output, each [samples, heads, tokens, head size]."""


def over_whole_samples(attend: Attention, q: Tensor, k: Tensor, v: Tensor, group: Group) -> Tensor:
    if group.size == 1:
        return attend(q, k, v)
    ranks, heads, kv_heads = group.size, q.shape[1], k.shape[1]
    repeats, spare = traded_heads(heads, kv_heads, ranks)
    if repeats > 1:
        k, v = (x.repeat_interleave(repeats, dim=1) for x in (k, v))
    if spare:
        q, k, v = (pad(x, (0, 0, 0, 0, 0, spare)) for x in (q, k, v))

    # [ranks, samples, heads of a rank, tokens of a rank, head size], all three in one message
    shares = [x.unflatten(1, (ranks, -1)).transpose(0, 1) for x in (q, k, v)]
    received = AllToAll.apply(torch.cat(shares, dim=2), group)
    whole = received.permute(1, 2, 0, 3, 4).flatten(2, 3)
    output = attend(*whole.split([share.shape[2] for share in shares], dim=1))
    returned = AllToAll.apply(output.unflatten(2, (ranks, -1)).permute(2, 0, 1, 3, 4), group)
    return returned.transpose(0, 1).flatten(1, 2)[:, :heads]
