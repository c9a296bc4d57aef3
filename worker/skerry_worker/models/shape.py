"""A model's sizes for the planner, from its skeleton."""

from typing import Any

from torch import nn

from skerry_worker.errors import InputError
from skerry_worker.models.blueprint import Blueprint
from skerry_worker.models.families import Axis, Family
from skerry_worker.models.split import axis_sizes


def measure(blueprint: Blueprint) -> dict[str, Any]:
    model, config = blueprint.skeleton(), blueprint.config.get_text_config()
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings()
    hidden, heads = table.shape[1], getattr(config, "num_attention_heads", None) or 1
    layers = getattr(config, "num_hidden_layers", 1)
    if min(layers, *table.shape) < 1:
        raise InputError(blueprint.field, "a model needs a layer, a width and a vocabulary.")
    tied = head is not None and head.weight is table
    total = _count(model)
    shape = {
        "model_type": blueprint.config.model_type,
        "splittable": blueprint.family is not None,
        "layers": layers,
        "hidden": hidden,
        "heads": heads,
        "kv_heads": heads,
        "head_dim": getattr(config, "head_dim", None) or hidden // heads,
        "mlp": 4 * hidden,
        "vocab": table.shape[0],
        "tied": tied,
        "max_positions": _longest_sample(model, config),
        "parameters": total,
        "layer_query_parameters": 0,
        "layer_kv_parameters": 0,
        "layer_mlp_parameters": max(0, total - table.numel() * (1 if tied else 2)) // layers,
        "layer_replicated_parameters": 0,
        "position_parameters": 0,
    }
    if family := blueprint.family:
        if heads % (getattr(config, "num_key_value_heads", None) or heads):
            message = f"{heads} heads cannot share {config.num_key_value_heads} key-value heads."
            raise InputError(blueprint.field, message)
        shape |= _of_family(model, family)
    return shape


def _of_family(model: Any, family: Family) -> dict[str, int]:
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
    return {
        "kv_heads": sizes["kv"],
        "mlp": sizes["mlp"],
        **{f"layer_{axis}_parameters": count for axis, count in counts.items()},
        "layer_replicated_parameters": _count(layer) - sum(counts.values()),
        "position_parameters": _count(getattr(model.base_model, table)) if table else 0,
    }


def _longest_sample(model: Any, config: Any) -> int | None:
    limit = getattr(config, "max_position_embeddings", None)
    words = model.get_input_embeddings()
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding) and m is not words]
    return limit if limit and any(0 <= t.num_embeddings - limit <= 2 for t in tables) else None


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
