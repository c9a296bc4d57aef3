"""Collectives that autograd can pass through."""

from typing import Any

from torch import Tensor
from torch.autograd import Function

from skerry_worker.runtime.comm.group import Group


class ReduceFromGroup(Function):
    """Forward: all-reduce, in place. Backward: identity. What follows is the same on all ranks."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group) -> Tensor:
        ctx.mark_dirty(part)
        group.all_reduce(part.detach())
        return part

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class CopyToGroup(Function):
    """Forward: identity. Backward: all-reduce. Each rank computes a part of what follows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return AllReduce.apply(grad.contiguous(), ctx.group), None


class AllReduce(Function):
    """Forward: all-reduce. Backward: all-reduce. Each rank goes on to use the sum its own way."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group) -> Tensor:
        ctx.group = group
        total = part.clone()
        group.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return AllReduce.apply(grad.contiguous(), ctx.group), None


class AllToAll(Function):
    """Forward: all-to-all along the first dimension. Backward: the same, which undoes it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.all_to_all(rows.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.all_to_all(grad.contiguous()), None


class AllToAllUneven(Function):
    """With so many rows to and from each member."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], got: list[int], group: Group) -> Tensor:
        ctx.back = got, sent, group
        return group.all_to_all_uneven(rows.contiguous(), sent, got)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return AllToAllUneven.apply(grad, *ctx.back), None, None, None


def reduce_from_group(part: Tensor, group: Group) -> Tensor:
    return part if group.size == 1 else ReduceFromGroup.apply(part, group)
