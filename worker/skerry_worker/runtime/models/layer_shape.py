"""One decoder layer's sizes for the planner: how it is split, what trains, and what it keeps."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from skerry.messages.shape import NONE, LayerShape, Weights
from skerry_worker.runtime.lora.targets import Target
from skerry_worker.runtime.models.attention_kernels import LARGEST_FLASH_HEAD
from skerry_worker.runtime.models.blocks import Block, blocks_of, mlp_block, output_width
from skerry_worker.runtime.models.families import Axis, Family
from skerry_worker.runtime.models.fused import gate_of

UNFUSED_ACTIVATIONS = ("NewGELUActivation", "FastGELUActivation")
DELTA_RULE_BYTES = 100
"""For each value of its output, while its backward pass computes it again in fp32."""


class Tally:
    """Counts a skeleton's parameters, with the adapters that they get."""

    def __init__(self, model: nn.Module, trained: Collection[str], targets: list[Target]) -> None:
        def weights(name: str, count: int) -> Weights:
            return Weights(count, count * (name in trained))

        named = dict(model.named_parameters(remove_duplicate=False))
        self._own: dict[Tensor, Weights] = {
            p: weights(name, p.numel()) for name, p in model.named_parameters()
        }
        self._adapters: dict[Tensor, tuple[Weights, ...]] = {
            named[t.weight]: tuple(map(weights, t.names, (shape.numel() for shape in t.shapes)))
            for t in targets
        }
        self._ranks = {named[target.weight]: target.rank for target in targets}

    def of(self, *parts: nn.Module | Tensor) -> Weights:
        held = {p for x in parts for p in ([x] if isinstance(x, Tensor) else x.parameters())}
        return sum((sum(self.adapter(p), self._own[p]) for p in held), NONE)

    def adapter(self, weight: Tensor) -> tuple[Weights, ...]:
        """Its A and its B."""
        return self._adapters.get(weight, (NONE, NONE))

    def ranks(self, module: nn.Module) -> int:
        """Of the adapters of its linear layers, together."""
        return sum(self._ranks.get(p, 0) for p in module.parameters() if p.ndim == 2)


def layer_shape(layer: Any, holder: Any, family: Family, tally: Tally) -> LayerShape:
    """`holder` has its experts and their router, if there are any."""
    blocks = blocks_of(layer, family)
    if holder and family.mixture and family.mixture.shared:
        blocks.append(mlp_block(getattr(holder, family.mixture.shared), family))
    mixer, split = blocks[0], _split_weights(blocks, tally)
    experts = tally.of(holder.experts) if holder else NONE
    shape = LayerShape(
        heads=mixer.sizes["query"],
        kv_heads=mixer.sizes["kv"],
        head_dim=getattr(mixer.module, "qk_head_dim", mixer.inner_width // mixer.sizes["query"]),
        mlp=sum(block.inner_width for block in blocks[1:]),
        query_weights=split["query"],
        kv_weights=split["kv"],
        mlp_weights=split["mlp"],
        whole_weights=tally.of(layer) - experts - split["query"] - split["kv"] - split["mlp"],
        is_recurrent=mixer.kind == "delta_net",
    )
    hidden = _hidden(mixer)
    if holder:
        count, stack = len(holder.experts.down_proj), holder.experts.down_proj[0]
        width = stack.numel() // hidden
        shape = replace(shape, expert_weights=experts.times(1, count), expert_width=width)
    shape = _with_kept_heads(shape, mixer, family)
    kept = _kept_whole(layer, holder, family, blocks, tally) / hidden
    return replace(shape, kept_hidden=kept, kept_mlp=_kept_mlp(blocks[-1], tally))


def _split_weights(blocks: list[Block], tally: Tally) -> dict[Axis, Weights]:
    """By what divides them. Of an adapter, the matrix on the layer's undivided side stays whole."""
    split: dict[Axis, Weights] = defaultdict(Weights)
    for block in blocks:
        last = getattr(block.module, block.output).weight
        split[block.inner] += tally.of(last) - tally.adapter(last)[1]
        for name, axes in {**block.inputs, **block.from_latents, **block.others}.items():
            if name in block.others:
                whole = block.module.get_parameter(name)
                weights, total = tally.of(whole), len(whole)
            else:
                linear = getattr(block.module, name)
                weights = tally.of(linear) - tally.adapter(linear.weight)[0]
                total = output_width(linear)
            for axis, length in zip(axes, block.lengths(axes, total), strict=True):
                split[axis] += weights.times(length, total)
    return split


def _kept_whole(
    layer: Any, holder: Any, family: Family, blocks: list[Block], tally: Tally
) -> float:
    """The 16-bit values that each rank of a tensor group keeps for a token."""
    norms, hidden = _norms(layer), _hidden(blocks[0])
    dropouts = sum(isinstance(m, nn.Dropout) and m.p > 0 for m in layer.modules())
    # A block keeps its input only for the gradients of its first matrices.
    inputs = sum(
        any(tally.of(getattr(block.module, name)).trained for name in block.inputs)
        for block in (blocks[:1] if holder else blocks)
    )
    values = hidden * (norms + min(inputs + bool(holder), norms) + dropouts / 2)
    values += hidden * hasattr(layer, "per_layer_input_gate")
    for name, axes in blocks[0].inputs.items():  # before its norm, and after
        values += 2 * output_width(getattr(blocks[0].module, name)) * (axes == ("latent",))
    if holder and family.mixture:
        router = getattr(holder, family.mixture.router)
        # Some routers take their input in fp32, and some normalize it themselves.
        copies = 2 * hasattr(router, "e_score_correction_bias") + 4 * _norms(router)
        values += 4 * len(holder.experts.down_proj) + copies * hidden
    return values + tally.ranks(layer)


def _with_kept_heads(shape: LayerShape, mixer: Block, family: Family) -> LayerShape:
    if shape.is_recurrent:
        return replace(shape, kept_query=4, kept_kv=2, kept_in_recomputing=DELTA_RULE_BYTES)
    attention = mixer.module
    if family.from_latents:  # the output is kept with its padding too
        return replace(shape, kept_query=2 + attention.v_head_dim / shape.head_dim)
    # Queries and keys are kept once more before a norm, or as part of a fused projection.
    query = kv = 2 + bool(_norms(attention)) + (len(family.attention_in) == 1)
    # The output is kept again where sinks or a gate change it.
    has_gate = hasattr(attention, "q_proj") and output_width(attention.q_proj) > mixer.inner_width
    query += bool(family.per_head) + 3 * has_gate
    query += 2 * (shape.head_dim > LARGEST_FLASH_HEAD)  # keys and values, repeated for each query
    kv += 2 * hasattr(attention, "v_norm")
    return replace(shape, kept_query=query, kept_kv=kv)


def _kept_mlp(block: Block, tally: Tally) -> float:
    if block.kind != "mlp" or gate_of(block.module):
        return 2
    in_python = any(type(m).__name__ in UNFUSED_ACTIVATIONS for m in block.module.modules())
    is_frozen = not tally.of(getattr(block.module, block.output)).trained
    return 2 * sum(map(len, block.inputs.values())) + 3 * in_python - is_frozen


def _hidden(block: Block) -> int:
    return output_width(getattr(block.module, block.output))


def _norms(module: nn.Module) -> int:
    return sum("Norm" in type(child).__name__ for child in module.children())
