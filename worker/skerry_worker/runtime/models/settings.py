"""Refuses settings, at any depth, before transformers makes a config of them."""

import re
from typing import Any

from skerry_worker.errors import InputError
from skerry_worker.runtime.models.files import DEQUANTIZE

# Far above any real model's. A config makes a list of its layers and labels, and a model a module
# of each layer, so a billion of them would take the node's memory before anything could object.
LIMITS = {
    r"(num|n)_(\w+_)?(layers?|blocks)(_per_stack)?|(en|de)coder_layers|depth": 2**10,
    r"(\w+_)?(heads?|experts|labels)": 2**16,
    r"hidden_size|d_model|n_embe?d|head_dim": 2**17,
    r"(\w+_)?(vocab|hidden|intermediate|embedding)_size|\w+_dim|n_inner": 2**24,
}
QUANTIZED = ("quantization_config", "quantization", "quant_config", "compression_config")


def refuse_unsupported(settings: dict[str, Any], field: str, path: str = "") -> None:
    """`path` leads to `settings` from the top of the config."""
    for key, value in settings.items():
        if reason := _objection(str(key), value):
            if field == "model.config":
                raise InputError(f"{field}.{path}{key}", reason)
            raise InputError(field, f"{path}{key} in its config.json: {reason}")
        if isinstance(value, dict):
            refuse_unsupported(value, field, f"{path}{key}.")


def _objection(key: str, value: Any) -> str | None:
    if key in QUANTIZED and value:
        return f"the weights are quantized. {DEQUANTIZE}"
    if isinstance(value, int | float):
        for pattern, limit in LIMITS.items():
            if re.fullmatch(pattern, key) and value > limit:
                return f"{value:,} is more than any model has. The most is {limit:,}."
    return None
