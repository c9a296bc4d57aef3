"""A model's sizes for the planner, from its skeleton."""

from dataclasses import replace
from typing import Any

from torch import nn

from skerry.messages.shape import NONE, LayerShape, ModelShape, Weights
from skerry.spec import JobSpec
from skerry.spec.sections import LoraSpec
from skerry_worker.errors import InputError
from skerry_worker.runtime.lora.selection import select
from skerry_worker.runtime.lora.targets import candidates, named_by
from skerry_worker.runtime.models import side_inputs
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.families import Family, decoder_of
from skerry_worker.runtime.models.layer_shape import Tally, layer_shape
from skerry_worker.runtime.models.mixture import mixtures_of
from skerry_worker.runtime.objectives.loading import load_definition
from skerry_worker.runtime.objectives.plugin import PairObjective
from skerry_worker.runtime.objectives.router_loss import RouterLoss
from skerry_worker.runtime.private.transformers_calls import has_fused_attention

MOST_PARAMETERS = 10**13
ATTENTION_DROPOUT = ("attention_dropout", "attn_pdrop")


def measure(spec: JobSpec, blueprint: Blueprint) -> ModelShape:
    """Whatever is wrong with the model, or with what is to train, is refused here."""
    shape = _measure(spec, blueprint)
    return _on_pairs(shape) if isinstance(load_definition(spec.objective), PairObjective) else shape


def _on_pairs(shape: ModelShape) -> ModelShape:
    with_lora = shape.with_lora and _on_pairs(shape.with_lora)
    return replace(shape, pairs=True, attention_dropout=False, with_lora=with_lora)


def _measure(spec: JobSpec, blueprint: Blueprint) -> ModelShape:
    model = blueprint.outline
    _check(model, blueprint)
    names = {name for name, _ in model.named_parameters()}
    if spec.has_frozen_weights:
        chosen = select(spec, blueprint)
        shape = _shape(model, blueprint, Tally(model, chosen.trained, chosen.targets))
        rows = sum(rows.shape.numel() for rows in chosen.new_rows)
        shape = replace(shape, first_weights=shape.first_weights + Weights(rows, rows))
    else:
        shape = _shape(model, blueprint, Tally(model, names, []))
    shape = _with_backward(shape)
    if spec.lora or not (targets := named_by(LoraSpec(), model, candidates(model, names))):
        return shape
    adapters = Tally(model, {name for target in targets for name in target.names}, targets)
    return replace(shape, with_lora=_shape(model, blueprint, adapters))


def _check(model: Any, blueprint: Blueprint) -> None:
    config, table = _text_config(blueprint), model.get_input_embeddings().weight
    if min(getattr(config, "num_hidden_layers", 1), *table.shape) < 1:
        raise InputError(blueprint.field, "a model needs a layer, a width and a vocabulary.")
    if (total := sum(parameter.numel() for parameter in model.parameters())) > MOST_PARAMETERS:
        message = f"{total:,} parameters are more than any model has. Check its sizes."
        raise InputError(blueprint.field, message)
    blueprint.check_files(model, weights=False)
    RouterLoss.of(model)
    heads = getattr(config, "num_attention_heads", None) or 1
    if blueprint.family and heads % (getattr(config, "num_key_value_heads", None) or heads):
        message = f"{heads} heads cannot share {config.num_key_value_heads} key-value heads."
        raise InputError(blueprint.field, message)


def _text_config(blueprint: Blueprint) -> Any:
    """The first layer's, where they differ."""
    config = blueprint.config.get_text_config()
    return config.per_layer_config[0] if config.is_heterogeneous else config


def _shape(model: Any, blueprint: Blueprint, tally: Tally) -> ModelShape:
    config = _text_config(blueprint)
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings()
    outer = ModelShape(
        model_type=blueprint.config.model_type,
        splittable=blueprint.family is not None,
        kinds=(),
        order=(),
        hidden=table.shape[1],
        vocab=table.shape[0],
        tied=head is not None and head.weight is table,
        embedding=tally.of(table),
        head=NONE if head is None else tally.of(head.weight),
        max_positions=_longest_sample(model, config),
        caps_scores=bool(getattr(config, "attn_logit_softcapping", None)),
        caps_logits=bool(getattr(config, "final_logit_softcapping", None)),
        attention_dropout=any(getattr(config, name, None) for name in ATTENTION_DROPOUT),
        eager_attention=not (blueprint.family or has_fused_attention(model)),
    )
    if family := blueprint.family:
        return _of_family(outer, model, family, tally)
    return _guessed(outer, model, config, tally)


def _of_family(outer: ModelShape, model: Any, family: Family, tally: Tally) -> ModelShape:
    decoder, holders = decoder_of(model), mixtures_of(model, family)
    layers = getattr(decoder, family.layers)
    first = [family.position_table, *(side_inputs.PROJECTION if family.has_side_inputs else ())]

    def of_decoder(*names: str | None) -> Weights:
        return tally.of(*(part for name, part in decoder.named_children() if name in names))

    shape = replace(
        _with_layers(outer, [layer_shape(x, holders.get(x), family, tally) for x in layers]),
        side_table=of_decoder(side_inputs.TABLE),
        first_weights=of_decoder(*first),
        side_width=side_inputs.stage_width(decoder.config, family) - outer.hidden,
        experts=next((len(holder.experts.down_proj) for holder in holders.values()), 0),
        top_k=_top_k(decoder.config) if holders else 0,
    )
    everything = tally.of(decoder, model.get_output_embeddings())
    return replace(shape, last_weights=everything - shape.weights)


def _guessed(outer: ModelShape, model: Any, config: Any, tally: Tally) -> ModelShape:
    """All layers are taken for alike: two norms in fp32, and a gated MLP or experts."""
    layers, everything = getattr(config, "num_hidden_layers", 1), tally.of(model)
    stacks = [p for name, p in model.named_parameters() if p.ndim == 3 and ".experts." in name]
    experts, routed = (len(stacks[0]), tally.of(*stacks)) if stacks else (0, NONE)
    heads, top_k = getattr(config, "num_attention_heads", None) or 1, _top_k(config)
    width = getattr(config, "moe_intermediate_size", getattr(config, "intermediate_size", None))
    layer = LayerShape(
        heads=heads,
        kv_heads=heads,
        head_dim=getattr(config, "head_dim", None) or outer.hidden // heads,
        mlp=(isinstance(width, int) and width * top_k) or 4 * outer.hidden,
        query_weights=NONE,
        kv_weights=NONE,
        mlp_weights=(everything - outer.weights - routed).times(1, layers),
        whole_weights=NONE,
        expert_weights=routed.times(1, layers * experts),
        kept_hidden=8,
        kept_mlp=4,
        # As rehearsals show: the merged stacks, and once more for the grouped product.
        kept_weights=2 * routed.held // layers * (0 < routed.trained < routed.held),
    )
    shape = replace(_with_layers(outer, [layer] * layers), experts=experts, top_k=top_k)
    return replace(shape, last_weights=everything - shape.weights)


def _with_layers(shape: ModelShape, layers: list[LayerShape]) -> ModelShape:
    kinds = {layer: index for index, layer in enumerate(dict.fromkeys(layers))}
    return replace(shape, kinds=tuple(kinds), order=tuple(kinds[layer] for layer in layers))


def _with_backward(shape: ModelShape) -> ModelShape:
    """The backward pass ends at the first thing that trains."""
    layers, trained = [], (shape.embedding + shape.side_table + shape.first_weights).trained
    for layer in (shape.kinds[kind] for kind in shape.order):
        trained += (layer.dense_weights + layer.expert_weights).trained
        layers.append(replace(layer, has_backward=trained > 0))
    return _with_layers(shape, layers)


def _top_k(config: Any) -> int:
    found = (getattr(config, name, None) for name in ("num_experts_per_tok", "top_k_experts"))
    return next((count for count in found if isinstance(count, int)), 1)


def _longest_sample(model: Any, config: Any) -> int | None:
    limit = getattr(config, "max_position_embeddings", None)
    words = model.get_input_embeddings()
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding) and m is not words]
    return limit if limit and any(0 <= t.num_embeddings - limit <= 2 for t in tables) else None
