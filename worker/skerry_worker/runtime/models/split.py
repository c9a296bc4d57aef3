"""Replaces a skeleton's layers with this rank's share of them."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from skerry.rules.heads import kv_heads_in_use, splits_kv
from skerry.rules.ranges import share, width
from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.models.families import Axis, Family, Outputs
from skerry_worker.runtime.models.pieces import Copies, Piece
from skerry_worker.runtime.mp.linear import (
    ColumnParallelLinear,
    Matrix,
    RowParallelLinear,
    SharedInput,
    SplitRMSNorm,
)


def axis_sizes(model: Any, family: Family) -> dict[Axis, int]:
    heads = model.config.num_attention_heads
    # Families without grouped queries may still carry a stray `num_key_value_heads`.
    attention = getattr(getattr(model.base_model, family.layers)[0], family.attention)
    last = getattr(getattr(model.base_model, family.layers)[0].mlp, family.mlp_out)
    return {
        "query": heads,
        "kv": heads // getattr(attention, "num_key_value_groups", 1),
        "mlp": last.weight.shape[1 - output_dim(last)],
    }


def output_dim(linear: nn.Module) -> int:
    return 1 if isinstance(linear, Conv1D) else 0


@dataclass(frozen=True)
class Division:
    """One rank's heads and MLP columns."""

    sizes: dict[Axis, int]
    index: int
    ranks: int

    @property
    def per_kv(self) -> int:
        return self.sizes["query"] // self.sizes["kv"]

    def is_whole(self, axis: Axis) -> bool:
        return axis == "kv" and not splits_kv(self.sizes["query"], self.sizes["kv"], self.ranks)

    def run(self, axis: Axis) -> slice:
        if self.is_whole(axis):
            return slice(0, self.sizes[axis])
        if axis == "kv":
            heads = self.run("query")
            return slice(heads.start // self.per_kv, heads.stop // self.per_kv)
        return share(self.sizes[axis], self.index, self.ranks)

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
        self.division = Division(axis_sizes(model, family), group.index, group.size)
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

    def split_layer(self, layer: Any) -> None:
        family, attention = self.family, getattr(layer, self.family.attention)
        self._split_pair(attention, family.attention_in, family.attention_out, "query")
        self._split_pair(layer.mlp, family.mlp_in, family.mlp_out, "mlp")
        for name, axis in family.norms_over_heads.items():
            if self.group.size > 1 and not self.division.is_whole(axis):
                norm = getattr(attention, name)
                weight = self.take(norm.weight, 0, self._run(axis, len(norm.weight)))
                split = SplitRMSNorm(weight, len(norm.weight), norm.variance_epsilon, self.group)
                setattr(attention, name, split)
        self.keep_whole(attention, "partial")  # such as a head's norm, which sees only local heads
        self.keep_whole(layer)
        self._tell_head_counts(attention)

    def _split_pair(self, block: nn.Module, inputs: Outputs, output: str, inner: Axis) -> None:
        """Split the first layers by columns and the last by rows: one all-reduce each way."""
        shared = SharedInput(self.group, self.async_allreduce)
        for name, axes in inputs.items():
            setattr(
                block,
                name,
                ColumnParallelLinear(self._matrices(getattr(block, name), axes), shared),
            )
        last = getattr(block, output)
        dim = 1 - output_dim(last)
        weight = self.take(last.weight, dim, self._run(inner, last.weight.shape[dim]))
        bias = None if last.bias is None else self.take(last.bias, copies="replicated")
        setattr(
            block, output, RowParallelLinear(Matrix(weight, transposed=dim == 0), bias, self.group)
        )

    def _matrices(self, linear: Any, axes: tuple[Axis, ...]) -> list[Matrix]:
        outputs, sizes = linear.weight.shape[output_dim(linear)], self.division.sizes
        if self.group.size == 1:
            return [self.columns(linear, slice(0, outputs))]
        unit = outputs // sum(sizes[axis] for axis in axes)
        matrices, start = [], 0
        for axis in axes:
            run = self._run(axis, unit * sizes[axis], start)
            whole = self.division.is_whole(axis)
            matrices.append(self.columns(linear, run, "partial" if whole else "none"))
            start += unit * sizes[axis]
        return matrices

    def _run(self, axis: Axis, length: int, start: int = 0) -> slice:
        run, unit = self.division.run(axis), length // self.division.sizes[axis]
        return slice(start + run.start * unit, start + run.stop * unit)

    def _tell_head_counts(self, attention: Any) -> None:
        """Most attention layers infer them from shapes. Those with a fused input look them up."""
        heads, kv_heads = (width(self.division.run(axis)) for axis in ("query", "kv"))
        attention.num_key_value_heads = kv_heads
        if hasattr(attention, "split_size"):
            attention.split_size = heads * attention.head_dim
        attention.config = copy.copy(attention.config)
        vars(attention.config)["num_attention_heads"] = heads
