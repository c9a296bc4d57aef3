"""What transformers and safetensors keep private, or do not export."""

import copy
import re
from typing import Any

import torch
from safetensors.torch import _TYPES
from torch import Tensor, nn
from transformers import PreTrainedModel, conversion_mapping, core_model_loading
from transformers.models.mixtral import modeling_mixtral

SAFETENSORS_TYPES = {dtype: spelling for spelling, dtype in _TYPES.items()}

natural_order = core_model_loading.dot_natural_key
conversion_rules = conversion_mapping.get_model_conversion_mapping
"""By which a model's stored tensors are renamed, fused and split when it is loaded."""


def loaded_as(key: str, rules: list[Any], prefix: str, state: Any) -> tuple[str, str | None]:
    """A stored key's name in the model, and the pattern of the rule that converts it, if any."""
    renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
    return core_model_loading.rename_source_key(key, renamings, converters, prefix, state)


def converter_of(pattern: str, rules: list[Any]) -> Any:
    converters = (rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter))
    return [rule for rule in converters if pattern in rule.source_patterns][-1]


def stacks_experts(rule: Any) -> bool:
    """Whether it converts each expert alone, as it stacks them."""
    first, *others = rule.operations
    is_stack = type(first) is core_model_loading.MergeModulelist and first.dim == 0
    return is_stack and all(type(o) is core_model_loading.Concatenate and o.dim for o in others)


def as_loaded(
    model: Any, name: str, rule: Any, tensors: dict[str, list[Tensor]]
) -> dict[str, Tensor]:
    """What `rule` makes of stored tensors, by its patterns. `name` is the first of the results."""
    rule = copy.deepcopy(rule)
    rule.collected_tensors.update(tensors)
    made = rule.convert(name, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}


def as_stored(model: Any, tensors: dict[str, Tensor], rules: list[Any] | None) -> dict[str, Tensor]:
    """As `save_pretrained` would store them. Without `rules`, as it does for a new model."""
    model = copy.copy(model)
    model._weight_conversions = rules
    return core_model_loading.revert_weight_conversion(model, tensors)


def is_ignored_on_load(model: Any, name: str) -> bool:
    """Such as the keys' projection of a layer that uses another layer's keys."""
    return any(re.search(known, name) for known in model._keys_to_ignore_on_load_unexpected or ())


def kept_in_fp32(model: Any, dtype: torch.dtype) -> list[str]:
    """Globs of the tensors that stay exact in a model of `dtype`."""
    return list(model._get_dtype_plan(dtype))


def initialize(model: Any, name: str, module: nn.Module) -> nn.Module:
    """Draw a module's weights as `model` would at `name`. A tower has its own way."""
    path = name.split(".")
    around = (model.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1))
    return module.apply(next(m for m in around if isinstance(m, PreTrainedModel))._init_weights)


def layer_classes(model: Any) -> list[str]:
    return list(model._no_split_modules or ())


def has_fused_attention(model: Any) -> bool:
    return bool(model._supports_sdpa)


def records_routers(model: Any) -> bool:
    """A mixture's class is also used for dense models, which have no router to record."""
    modules = list(model.modules())
    kinds = {
        recorder.target_class
        for module in modules
        if (recorder := (getattr(module, "_can_record_outputs", None) or {}).get("router_logits"))
        and hasattr(recorder, "target_class")
    }
    return any(isinstance(module, tuple(kinds)) for module in modules)


def balancing_loss(logits: Tensor, top_k: int) -> Any:
    """Of one router's [tokens, experts]. Every mixture model has a copy of this function."""
    return modeling_mixtral.load_balancing_loss_func((logits,), logits.shape[-1], top_k)


def config_from_json(config_class: Any, settings: Any) -> Any:
    """As from a file, in which infinities are spelled as maps."""
    return config_class.from_dict(config_class._decode_special_floats(settings))


def stored_like(model_type: str) -> str:
    """The model type whose rules of conversion this one follows."""
    return conversion_mapping._MODEL_TO_CONVERSION_PATTERN.get(model_type, model_type)
