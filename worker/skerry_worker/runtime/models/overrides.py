"""Applies `model.config` to stored settings. A config takes any key, and ignores what it doesn't
know, so each is checked here."""

import difflib
import importlib
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, LlamaConfig

from skerry_worker.errors import InputError

Settings = dict[str, Any]
"""As in one of transformers' JSON files, where any key may stand."""

COMMON = {*LlamaConfig.__dataclass_fields__, "rope_theta", "sliding_window"}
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


def overridden(
    stored: Settings,
    overrides: Settings,
    config_class: Any,
    warn: Callable[[str], None],
    field: str = "model.config",
) -> Settings:
    """Keys that are common in configs but mean nothing to this one get a warning. Others that it
    does not know are refused."""
    stored, overrides = dict(stored), dict(overrides)
    for name in config_class.sub_configs:
        base, changes = stored.get(name), overrides.pop(name, {})
        if not isinstance(changes, dict):  # null leaves out a tower; the config judges the rest
            stored[name] = changes
            continue
        base = base if isinstance(base, dict) else {}
        inner = _nested_class(config_class, name, base | changes)
        if inner and base and name == "text_config":
            # A size at the top is meant for the language model, as it would be in any other config.
            shared = {k: v for k, v in overrides.items() if k != "model_type" and _knows(inner, k)}
            changes = shared | changes
            stored |= {key: value for key, value in shared.items() if key in stored}
            overrides = {
                k: v for k, v in overrides.items() if k not in shared or _declares(config_class, k)
            }
        if changes:
            path = f"{field}.{name}"
            stored[name] = overridden(base, changes, inner, warn, path) if inner else changes
    for key in sorted(k for k in overrides if k not in stored and not _knows(config_class, k)):
        kind = config_class.model_type or config_class.__name__
        if key not in COMMON:
            known = [*config_class.__dataclass_fields__, *config_class.attribute_map, *stored]
            message = f"a {kind} config has no such setting.{did_you_mean(key, known)}"
            raise InputError(f"{field}.{key}", message)
        warn(f"{field}.{key} means nothing to a {kind} model.")
        del overrides[key]
    return _applied(stored, overrides, config_class)


def _nested_class(config_class: Any, name: str, settings: Settings) -> Any:
    """None where the config would have to be told a `model_type`."""
    if (declared := config_class.sub_configs[name]) is not AutoConfig:
        return declared
    if (model_type := str(settings.get("model_type"))) in CONFIG_MAPPING:
        return CONFIG_MAPPING[model_type]
    with suppress(Exception):  # not every config has defaults
        return (default := getattr(config_class(), name)) and type(default)
    return None


def _declares(config_class: Any, key: str) -> bool:
    declared = {"model_type", "torch_dtype", "tie_word_embeddings", *config_class.attribute_map}
    declared |= config_class.__dataclass_fields__.keys()
    if "rope_parameters" in declared:
        declared |= {"rope_scaling", "rope_theta", "partial_rotary_factor"}
    return key in declared


def _knows(config_class: Any, key: str) -> bool:
    return _declares(config_class, key) or _is_read(key, config_class)


def _applied(stored: Settings, overrides: Settings, config_class: Any) -> Settings:
    overrides = {config_class.attribute_map.get(k, k): value for k, value in overrides.items()}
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
