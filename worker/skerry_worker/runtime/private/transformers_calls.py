"""What transformers and safetensors keep private, or do not export."""

from typing import Any

import torch
from safetensors.torch import _TYPES
from torch import Tensor, nn
from transformers import conversion_mapping, core_model_loading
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


def as_stored(model: Any, tensors: dict[str, Tensor], rules: list[Any] | None) -> dict[str, Tensor]:
    """As `save_pretrained` would store them. Without `rules`, as it does for a new model."""
    model._weight_conversions = rules
    return core_model_loading.revert_weight_conversion(model, tensors)


def kept_in_fp32(model: Any, dtype: torch.dtype) -> list[str]:
    """Globs of the tensors that stay exact in a model of `dtype`."""
    return list(model._get_dtype_plan(dtype))


def initialize(model: Any, module: nn.Module) -> nn.Module:
    """Draw a module's weights as `model` would."""
    return module.apply(model._init_weights)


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
    return any(type(module) in kinds for module in modules)


def balancing_loss(logits: Tensor, top_k: int) -> Any:
    """Of one router's [tokens, experts]. Every mixture model has a copy of this function."""
    return modeling_mixtral.load_balancing_loss_func((logits,), logits.shape[-1], top_k)


def config_from_json(config_class: Any, settings: Any) -> Any:
    """As from a file, in which infinities are spelled as maps."""
    return config_class.from_dict(config_class._decode_special_floats(settings))


def stored_like(model_type: str) -> str:
    """The model type whose rules of conversion this one follows."""
    return conversion_mapping._MODEL_TO_CONVERSION_PATTERN.get(model_type, model_type)
