"""A decoder layer's blocks: the parts that a tensor group splits, each with one sum of its own."""

from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn
from transformers.pytorch_utils import Conv1D

from skerry_worker.runtime.models.families import Axis, Family, Linears

DELTA_NET_IN: Linears = {
    "in_proj_qkv": ("kv", "kv", "query"),
    "in_proj_z": ("query",),
    "in_proj_b": ("query",),
    "in_proj_a": ("query",),
}
"""Its value heads share key heads as attention's query heads do, so they are divided like those."""
DELTA_NET_OTHERS: Linears = {
    "conv1d.weight": DELTA_NET_IN["in_proj_qkv"],
    "A_log": ("query",),
    "dt_bias": ("query",),
}


@dataclass(frozen=True)
class Block:
    kind: Literal["attention", "delta_net", "mlp"]
    module: Any
    sizes: dict[Axis, int]
    """The numbers of its heads, or its width."""
    inputs: Linears
    output: str
    from_latents: Linears = field(default_factory=dict)
    others: Linears = field(default_factory=dict)
    """Parameters of no linear layer that are divided, along their first dimension."""

    @property
    def inner(self) -> Axis:
        """What the last layer's inputs are divided by."""
        return "mlp" if self.kind == "mlp" else "query"

    @property
    def inner_width(self) -> int:
        return input_width(getattr(self.module, self.output))

    def lengths(self, axes: tuple[Axis, ...], total: int) -> list[int]:
        """Of the runs that a tensor of length `total` fuses."""
        if len(set(axes)) == 1:
            return [total // len(axes)] * len(axes)
        rest = (total - self.inner_width) // (len(axes) - 1)
        return [self.inner_width if axis == self.inner else rest for axis in axes]


def blocks_of(layer: Any, family: Family) -> list[Block]:
    """Of a stock layer: what mixes its tokens, and then its MLP, unless that is a mixture."""
    delta_net = family.delta_net and getattr(layer, family.delta_net, None)
    first = _delta_net(delta_net) if delta_net else _attention(layer, family)
    return [first, mlp_block(layer.mlp, family)] if hasattr(layer.mlp, family.mlp_out) else [first]


def mlp_block(mlp: Any, family: Family) -> Block:
    width = input_width(getattr(mlp, family.mlp_out))
    return Block("mlp", mlp, {"mlp": width}, family.mlp_in, family.mlp_out)


def _attention(layer: Any, family: Family) -> Block:
    attention = getattr(layer, family.attention)
    heads = attention.config.num_attention_heads
    # Families without grouped queries may still carry a stray `num_key_value_heads`.
    per_kv = 1 if family.from_latents else getattr(attention, "num_key_value_groups", 1)

    def present(linears: Linears) -> Linears:
        return {name: axes for name, axes in linears.items() if getattr(attention, name, None)}

    return Block(
        "attention",
        attention,
        {"query": heads, "kv": heads // per_kv},
        present(family.attention_in),
        family.attention_out,
        present(family.from_latents),
        dict.fromkeys(family.per_head, ("query",)),
    )


def _delta_net(net: Any) -> Block:
    sizes: dict[Axis, int] = {"query": net.num_v_heads, "kv": net.num_k_heads}
    return Block("delta_net", net, sizes, DELTA_NET_IN, "out_proj", others=DELTA_NET_OTHERS)


def output_dim(linear: nn.Module) -> int:
    return 1 if isinstance(linear, Conv1D) else 0


def output_width(linear: Any) -> int:
    return linear.weight.shape[output_dim(linear)]


def input_width(linear: Any) -> int:
    return linear.weight.shape[1 - output_dim(linear)]
