"""Replaces a skeleton's layers with this rank's share of them."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from skerry.rules.heads import kv_heads_in_use, splits_kv
from skerry.rules.ranges import share, width
from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.models.blocks import Block, blocks_of, output_dim, output_width
from skerry_worker.runtime.models.delta_net import GatedDeltaNet
from skerry_worker.runtime.models.families import Axis, Family, Linears
from skerry_worker.runtime.models.pieces import Copies, Piece
from skerry_worker.runtime.mp.linear import (
    ColumnParallelLinear,
    Matrix,
    RowParallelLinear,
    SharedInput,
    SplitRMSNorm,
)


@dataclass(frozen=True)
class Division:
    """One rank's heads or MLP columns."""

    sizes: dict[Axis, int]
    index: int
    ranks: int

    @property
    def per_kv(self) -> int:
        return self.sizes["query"] // self.sizes["kv"]

    def is_whole(self, axis: Axis) -> bool:
        if axis == "kv":
            return not splits_kv(self.sizes["query"], self.sizes["kv"], self.ranks)
        return axis == "latent"

    def heads(self, axis: Axis) -> slice:
        if self.is_whole(axis):
            return slice(0, self.sizes[axis])
        if axis == "kv":
            heads = self.heads("query")
            return slice(heads.start // self.per_kv, heads.stop // self.per_kv)
        return share(self.sizes[axis], self.index, self.ranks)

    def run(self, axis: Axis, length: int, start: int = 0) -> slice:
        """This rank's part of `length` entries from `start`, which belong to all heads in turn."""
        if self.is_whole(axis):
            return slice(start, start + length)
        heads, unit = self.heads(axis), length // max(1, self.sizes[axis])
        return slice(start + heads.start * unit, start + heads.stop * unit)

    def kv_heads_in_use(self) -> list[int] | None:
        """Where keys and values are whole: the heads that this rank's queries attend to."""
        if not self.is_whole("kv"):
            return None
        return kv_heads_in_use(self.sizes["query"], self.sizes["kv"], self.index, self.ranks)


class Splitter:
    def __init__(
        self, model: Any, family: Family, group: Group, async_allreduce: bool, device: torch.device
    ) -> None:
        self.family, self.group, self.device = family, group, device
        self.async_allreduce = async_allreduce
        self.names = {parameter: name for name, parameter in model.named_parameters()}
        self.pieces: dict[nn.Parameter, Piece] = {}

    def take(
        self, whole: Tensor, dim: int = 0, run: slice | None = None, copies: Copies = "none"
    ) -> nn.Parameter:
        """A parameter for a run of `whole`. It takes no memory: the optimizer gives it that."""
        run = run or slice(0, whole.shape[dim])
        shape = whole.narrow(dim, run.start, width(run)).shape
        parameter = nn.Parameter(torch.zeros((), device=self.device).expand(shape))
        self.pieces[parameter] = Piece(parameter, self.names[whole], whole.shape, dim, run, copies)
        return parameter

    def keep_whole(self, module: nn.Module, copies: Copies = "replicated") -> None:
        """Take every parameter of `module` that has not been split."""
        for part in module.modules():
            for name, parameter in list(part.named_parameters(recurse=False)):
                if parameter in self.names:
                    setattr(part, name, self.take(parameter, copies=copies))

    def columns(self, linear: Any, run: slice, copies: Copies = "none") -> Matrix:
        dim = output_dim(linear)
        weight = self.take(linear.weight, dim, run, copies)
        bias = None if linear.bias is None else self.take(linear.bias, 0, run, copies)
        return Matrix(weight, bias, transposed=dim == 1)

    def division(self, block: Block) -> Division:
        return Division(block.sizes, self.group.index, self.group.size)

    def split_layer(self, layer: Any) -> None:
        for block in blocks_of(layer, self.family):
            if block.kind == "attention":
                self._split_attention(block)
            elif block.kind == "delta_net":
                setattr(layer, str(self.family.delta_net), self._split_delta_net(block))
            else:
                self.split_linears(block, self.group)
        self.keep_whole(layer)

    def split_linears(self, block: Block, group: Group) -> None:
        """The first layers by columns and the last by rows: one all-reduce each way, in `group`."""
        self._split_columns(block, block.inputs, group)
        for name, axes in block.from_latents.items():
            # A latent's gradient stays a term of the whole, up to the block's input.
            self._split_columns(block, {name: axes}, None)
        last = getattr(block.module, block.output)
        dim = 1 - output_dim(last)
        run = self.division(block).run(block.inner, block.inner_width)
        weight = self.take(last.weight, dim, run)
        bias = None if last.bias is None else self.take(last.bias, copies="replicated")
        split = RowParallelLinear(Matrix(weight, transposed=dim == 0), bias, group)
        setattr(block.module, block.output, split)

    def _split_attention(self, block: Block) -> None:
        attention, division = block.module, self.division(block)
        for name, (parameter,) in self._take_others(block).items():
            setattr(attention, name, parameter)
        self.split_linears(block, self.group)
        for name, axis in self.family.norms_over_heads.items():
            if self.group.size > 1 and not division.is_whole(axis):
                norm = getattr(attention, name)
                weight = self.take(norm.weight, 0, division.run(axis, len(norm.weight)))
                split = SplitRMSNorm(weight, len(norm.weight), norm.variance_epsilon, self.group)
                setattr(attention, name, split)
        self.keep_whole(attention, "partial")  # such as a head's norm, which sees only local heads
        _tell_head_counts(attention, division)

    def _split_delta_net(self, block: Block) -> GatedDeltaNet:
        others = self._take_others(block)
        self.split_linears(block, self.group)
        self.keep_whole(block.module.norm, "partial")
        return GatedDeltaNet(block.module, others, self.division(block).kv_heads_in_use())

    def _take_others(self, block: Block) -> dict[str, list[nn.Parameter]]:
        return {
            name: [self.take(whole, 0, *run) for run in self._runs(block, axes, len(whole))]
            for name, axes in block.others.items()
            for whole in [block.module.get_parameter(name)]
        }

    def _split_columns(self, block: Block, linears: Linears, group: Group | None) -> None:
        shared = SharedInput(group, self.async_allreduce)
        for name, axes in linears.items():
            linear = getattr(block.module, name)
            runs = self._runs(block, axes, output_width(linear))
            matrices = [self.columns(linear, *run) for run in runs]
            setattr(block.module, name, ColumnParallelLinear(matrices, shared))

    def _runs(
        self, block: Block, axes: tuple[Axis, ...], total: int
    ) -> Iterator[tuple[slice, Copies]]:
        if self.group.size == 1:
            yield slice(0, total), "none"
            return
        division, start = self.division(block), 0
        for axis, length in zip(axes, block.lengths(axes, total), strict=True):
            copies: Copies = "partial" if division.is_whole(axis) else "none"
            yield division.run(axis, length, start), copies
            start += length


def _tell_head_counts(attention: Any, division: Division) -> None:
    """Most attention layers infer them from shapes. Those with a fused input look them up."""
    heads, kv_heads = (width(division.heads(axis)) for axis in ("query", "kv"))
    attention.num_key_value_heads = kv_heads
    attention.kv_heads_in_use = division.kv_heads_in_use()
    if hasattr(attention, "split_size"):
        attention.split_size = heads * attention.head_dim
    attention.config = copy.copy(attention.config)
    vars(attention.config)["num_attention_heads"] = heads
