"""A job's model before it has weights: its config, and a skeleton on the meta device."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from skerry_worker.data.tokenizer import load_tokenizer
from skerry_worker.errors import InputError
from skerry_worker.inputs import model_folder
from skerry_worker.models.families import FAMILIES, Family
from skerry_worker.models.overrides import did_you_mean, overridden, unused_keys
from skerry_worker.untrusted import refuse_loaders, without_loaders

# These change what a config's other settings mean, or what its files hold.
UNSUPPORTED = {
    "quantization_config": "its weights are quantized",
    "use_bidirectional_attention": "its attention is not causal",
    "is_encoder_decoder": "it is an encoder-decoder",
}


@dataclass(frozen=True)
class Blueprint:
    config: PreTrainedConfig
    spec: dict[str, Any]
    """The job spec's `model` section."""
    storage: str
    warnings: list[str]

    @classmethod
    def read(cls, spec: dict[str, Any], storage: str) -> "Blueprint":
        overrides = spec["config"] or {}
        refuse_loaders(overrides)
        field = "model.config" if overrides else "model.name"
        stored = _stored_settings(spec, storage) if spec["name"] else {}
        config_class = _config_class({**stored, **overrides}.get("model_type"), field)
        unused = unused_keys(overrides, config_class, stored)
        if not spec["name"]:
            stored = _settings_from_tokenizer(spec, storage)
        used = {key: value for key, value in overrides.items() if key not in unused}
        try:
            config = config_class.from_dict(copy.deepcopy(overridden(stored, used, config_class)))
        except Exception as error:  # configs validate with exceptions of many kinds
            raise InputError(field, " ".join(str(error).split())) from error
        for setting, reason in UNSUPPORTED.items():
            if getattr(config, setting, None):
                raise InputError(field, f"this model cannot be trained: {reason}.")
        if config_class in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", True):
            message = "this encoder would see its own targets. Set model.config.is_decoder: true."
            raise InputError(field, message)
        warnings = [
            f"model.config.{k} means nothing to a {config.model_type} model." for k in unused
        ]
        return cls(config, spec, storage, warnings)

    @property
    def field(self) -> str:
        """The field to blame for a fault in the model."""
        return "model.config" if self.spec["config"] else "model.name"

    @property
    def family(self) -> Family | None:
        return FAMILIES.get(self.config.model_type)

    def folder(self, weights: bool) -> Path | None:
        return self.spec["name"] and _folder(self.spec, self.storage, weights)

    def skeleton(self, **options: Any) -> PreTrainedModel:
        try:
            with torch.device("meta"):
                return self.instantiate(**options)
        except Exception as error:
            message = f"transformers cannot build this model: {type(error).__name__}: {error}"
            raise InputError(self.field, message) from error

    def instantiate(self, dtype: torch.dtype = torch.float32, **options: Any) -> PreTrainedModel:
        config = copy.deepcopy(self.config)
        return AutoModelForCausalLM.from_config(
            config, dtype=dtype, trust_remote_code=False, **options
        )


def _folder(spec: dict[str, Any], storage: str, weights: bool) -> Path:
    revision = spec.get("revision")
    return model_folder(
        spec["name"], storage, field="model.name", weights=weights, revision=revision
    )


def _stored_settings(spec: dict[str, Any], storage: str) -> dict[str, Any]:
    name, folder = spec["name"], _folder(spec, storage, weights=False)
    try:
        if isinstance(json.loads((folder / "config.json").read_bytes()), dict):
            return without_loaders(PreTrainedConfig.get_config_dict(folder)[0])
    except (OSError, ValueError):
        pass
    raise InputError("model.name", f"{name} has no readable config.json.")


def _config_class(model_type: Any, field: str) -> Any:
    if isinstance(model_type, str) and model_type in CONFIG_MAPPING:
        if CONFIG_MAPPING[model_type] in MODEL_FOR_CAUSAL_LM_MAPPING:
            return CONFIG_MAPPING[model_type]
        raise InputError(field, f"{model_type} is not a causal language model.")
    hint = did_you_mean(str(model_type), list(CONFIG_MAPPING.keys()))
    raise InputError(field, f"transformers knows no model_type {model_type!r}.{hint}")


def _settings_from_tokenizer(spec: dict[str, Any], storage: str) -> dict[str, Any]:
    """A new model's vocabulary and special ids. The config's defaults suit another tokenizer."""
    tokenizer = load_tokenizer(spec, storage)
    assert tokenizer is not None
    size = spec["config"].get("vocab_size", len(tokenizer))
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id")}
    usable = {name: id for name, id in ids.items() if isinstance(size, int) and (id or 0) < size}
    # No pad id: its embedding would be frozen at zero, and it is often the end-of-text token.
    return {"vocab_size": size, "pad_token_id": None, **dict.fromkeys(ids), **usable}
