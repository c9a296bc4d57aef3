"""A model's sizes for the planner, from its skeleton."""

from dataclasses import replace
from typing import Any

from torch import nn

from skerry.messages.shape import ModelShape
from skerry_worker.errors import InputError
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.families import Axis, Family
from skerry_worker.runtime.models.fused import gate_of
from skerry_worker.runtime.models.split import axis_sizes
from skerry_worker.runtime.objectives.router_loss import RouterLoss
from skerry_worker.runtime.private.transformers_calls import has_fused_attention

MOST_PARAMETERS = 10**13
ATTENTION_DROPOUT = ("attention_dropout", "attn_pdrop")
UNFUSED_ACTIVATIONS = ("NewGELUActivation", "FastGELUActivation")


def measure(blueprint: Blueprint) -> ModelShape:
    model, config = blueprint.skeleton(), blueprint.config.get_text_config()
    if config.is_heterogeneous:  # the planner takes all layers for alike
        config = config.per_layer_config[0]
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings()
    hidden, heads = table.shape[1], getattr(config, "num_attention_heads", None) or 1
    layers = getattr(config, "num_hidden_layers", 1)
    if min(layers, *table.shape) < 1:
        raise InputError(blueprint.field, "a model needs a layer, a width and a vocabulary.")
    tied = head is not None and head.weight is table
    if (total := _count(model)) > MOST_PARAMETERS:
        message = f"{total:,} parameters are more than any model has. Check its sizes."
        raise InputError(blueprint.field, message)
    blueprint.check_files(model, weights=False)
    RouterLoss.of(model)  # so that its refusal comes at submission
    shape = ModelShape(
        model_type=blueprint.config.model_type,
        splittable=blueprint.family is not None,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        head_dim=getattr(config, "head_dim", None) or hidden // heads,
        mlp=_active_mlp(config) or 4 * hidden,
        vocab=table.shape[0],
        tied=tied,
        max_positions=_longest_sample(model, config),
        parameters=total,
        layer_query_parameters=0,
        layer_kv_parameters=0,
        layer_mlp_parameters=max(0, total - table.numel() * (1 if tied else 2)) // layers,
        layer_replicated_parameters=0,
        position_parameters=0,
        caps_scores=bool(getattr(config, "attn_logit_softcapping", None)),
        caps_logits=bool(getattr(config, "final_logit_softcapping", None)),
        attention_dropout=any(getattr(config, name, None) for name in ATTENTION_DROPOUT),
        eager_attention=not (blueprint.family or has_fused_attention(model)),
        # A guess for a layer of which nothing is known: two norms in fp32, and a gated MLP.
        kept_hidden=8,
        kept_mlp=4,
    )
    if family := blueprint.family:
        if heads % (getattr(config, "num_key_value_heads", None) or heads):
            message = f"{heads} heads cannot share {config.num_key_value_heads} key-value heads."
            raise InputError(blueprint.field, message)
        return _of_family(shape, model, family)
    return shape


def _of_family(shape: ModelShape, model: Any, family: Family) -> ModelShape:
    sizes, layer = axis_sizes(model, family), getattr(model.base_model, family.layers)[0]
    attention = getattr(layer, family.attention)
    counts: dict[Axis, int] = {
        "query": getattr(attention, family.attention_out).weight.numel(),
        "kv": 0,
        "mlp": getattr(layer.mlp, family.mlp_out).weight.numel(),
    }
    for block, inputs in ((attention, family.attention_in), (layer.mlp, family.mlp_in)):
        for name, axes in inputs.items():
            for axis in axes:
                counts[axis] += (
                    _count(getattr(block, name)) * sizes[axis] // sum(sizes[a] for a in axes)
                )
    table = family.position_table
    return replace(
        _with_kept(shape, layer, family),
        kv_heads=sizes["kv"],
        mlp=sizes["mlp"],
        layer_query_parameters=counts["query"],
        layer_kv_parameters=counts["kv"],
        layer_mlp_parameters=counts["mlp"],
        layer_replicated_parameters=_count(layer) - sum(counts.values()),
        position_parameters=_count(getattr(model.base_model, table)) if table else 0,
    )


def _with_kept(shape: ModelShape, layer: Any, family: Family) -> ModelShape:
    """How many tensors of each width the layer keeps for its backward pass."""
    attention = getattr(layer, family.attention)
    norms, head_norms = (
        sum("Norm" in type(m).__name__ for m in part.children()) for part in (layer, attention)
    )
    dropouts = sum(isinstance(m, nn.Dropout) and m.p > 0 for m in layer.modules())
    # Queries and keys are kept once more before a norm, or as part of a fused projection.
    twice = bool(head_norms) + (len(family.attention_in) == 1)
    mlp = 2
    if not gate_of(layer.mlp):
        in_python = any(type(m).__name__ in UNFUSED_ACTIVATIONS for m in layer.mlp.modules())
        mlp = 2 * sum(map(len, family.mlp_in.values())) + 3 * in_python
    hidden = norms + min(2, norms) + dropouts / 2
    return replace(shape, kept_hidden=hidden, kept_query=2 + twice, kept_kv=2 + twice, kept_mlp=mlp)


def _active_mlp(config: Any) -> int | None:
    """The width that a token passes through, in all its experts together."""
    width = getattr(config, "moe_intermediate_size", getattr(config, "intermediate_size", None))
    experts = getattr(config, "num_experts_per_tok", 1)
    return width * experts if isinstance(width, int) and isinstance(experts, int) else None


def _longest_sample(model: Any, config: Any) -> int | None:
    limit = getattr(config, "max_position_embeddings", None)
    words = model.get_input_embeddings()
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding) and m is not words]
    return limit if limit and any(0 <= t.num_embeddings - limit <= 2 for t in tables) else None


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
