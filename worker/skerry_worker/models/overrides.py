"""Applies `model.config` to stored settings. A config takes any key, and ignores what it doesn't
know, so each is checked here."""

import difflib
import importlib
import inspect
import re
from typing import Any

from transformers import LlamaConfig

from skerry_worker.errors import InputError

Settings = dict[str, Any]

# Older names, which transformers reads only where a config has no `rope_parameters` yet.
ROPE_NAMES = {
    "rope_theta": ("full_attention", "rope_theta"),
    "rotary_emb_base": ("full_attention", "rope_theta"),
    "rope_local_base_freq": ("sliding_attention", "rope_theta"),
    "rotary_pct": ("full_attention", "partial_rotary_factor"),
    "partial_rotary_factor": ("full_attention", "partial_rotary_factor"),
}
# Lists with an entry for each layer, and the settings from which a config makes them anew.
PER_LAYER = {
    "layer_types": {"use_sliding_window", "max_window_layers", "sliding_window_pattern"},
    "no_rope_layers": {"no_rope_layer_interval"},
}


def unused_keys(overrides: Settings, config_class: Any, stored: Settings) -> list[str]:
    """Those that are common in configs but mean nothing to this one. Others are refused."""
    declared = {"model_type", "torch_dtype", "tie_word_embeddings", *config_class.attribute_map}
    declared |= {*config_class.__dataclass_fields__, *stored}
    if "rope_parameters" in declared:
        declared |= {"rope_scaling", "rope_theta", "partial_rotary_factor"}
    unused = [key for key in overrides if key not in declared and not _is_read(key, config_class)]
    common = {*LlamaConfig.__dataclass_fields__, "rope_theta", "sliding_window"}
    if unknown := set(unused) - common:
        key = min(unknown)
        message = f"a {config_class.model_type} config has no such setting."
        raise InputError(f"model.config.{key}", message + did_you_mean(key, sorted(declared)))
    return unused


def overridden(stored: Settings, overrides: Settings, config_class: Any) -> Settings:
    overrides = {config_class.attribute_map.get(k, k): value for k, value in overrides.items()}
    stored = dict(stored)
    if isinstance(rope := stored.get("rope_parameters"), dict):
        stored["rope_parameters"] = _with_older_rope_names(rope, overrides)
    for name, inputs in PER_LAYER.items():
        layers = overrides.get("num_hidden_layers")
        if stored.get(name) and isinstance(layers, int) and layers <= len(stored[name]):
            stored[name] = stored[name][:layers]
        elif layers or inputs & overrides.keys():
            stored.pop(name, None)
    return _merged(stored, overrides)


def did_you_mean(word: str, choices: list[str]) -> str:
    near = difflib.get_close_matches(word, choices, n=1)
    return f" Did you mean {near[0]}?" if near else ""


def _is_read(key: str, config_class: Any) -> bool:
    """Models also look up settings that their config does not declare, such as `head_dim`."""
    modules = [config_class.__module__]
    modules.append(modules[0].replace(".configuration_", ".modeling_"))
    use = re.compile(rf"""(config\.|config, "|kwargs\.(get|pop)\("){re.escape(key)}\b""")
    return any(use.search(inspect.getsource(importlib.import_module(name))) for name in modules)


def _with_older_rope_names(rope: Settings, overrides: Settings) -> Settings:
    """Moves them out of `overrides`, into a copy of `rope`."""
    changes: dict[str, Settings] = {"full_attention": {}, "sliding_attention": {}}
    for older in overrides.keys() & ROPE_NAMES:
        layers, name = ROPE_NAMES[older]
        changes[layers][name] = overrides.pop(older)
    if "rope_scaling" in overrides and isinstance(overrides["rope_scaling"] or {}, dict):
        scaling = dict(overrides.pop("rope_scaling") or {})
        changes["full_attention"] |= {"rope_type": scaling.pop("type", "default"), **scaling}
    by_layer_type = "full_attention" in rope
    return _merged(rope, changes if by_layer_type else changes["full_attention"])


def _merged(base: Settings, changes: Settings) -> Settings:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if nested else value
    return merged
