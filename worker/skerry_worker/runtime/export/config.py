"""An export's `config.json`: the source's own, with what the job changed."""

import copy
import json
from contextlib import suppress
from typing import Any

import torch

from skerry_worker.corpus.files.untrusted import without_loaders
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.overrides import Settings
from skerry_worker.runtime.models.quantized import without_quantization
from skerry_worker.runtime.private.transformers_calls import config_from_json

TYPE_NAMES = ("dtype", "torch_dtype")
INCIDENTAL = {"_name_or_path", "transformers_version", "architectures", *TYPE_NAMES}
"""Settings that say nothing of what the model computes."""


def exported_config(blueprint: Blueprint, architecture: str, dtype: torch.dtype) -> Settings:
    config, written = blueprint.config, _as_written(blueprint)
    wanted, whole = config.to_dict(), config.to_diff_dict()
    choices = [_with_older_rope_names(whole, {})]
    if source := source_config(blueprint):
        changed = _with_changes(written, source.to_dict(), wanted, config.attribute_map)
        asked = whole.keys() & (blueprint.spec.config or {})
        changed = changed | {key: whole[key] for key in asked - changed.keys()}
        choices[:0] = _with_older_rope_names(changed, written), changed
    # A config's class may read a name in a way of its own, so each spelling is tried on it.
    settings = next((c for c in choices if _means(blueprint, c, wanted)), whole)
    if written.get("model_type") != config.model_type or not written.get("architectures"):
        settings["architectures"] = [architecture]
    if not written:
        settings |= dict.fromkeys(TYPE_NAMES)
    elif not settings.keys() & TYPE_NAMES:
        settings["torch_dtype"] = None
    return _with_type(settings, str(dtype).removeprefix("torch."))


def source_config(blueprint: Blueprint) -> Any:
    """As it is without `model.config`. None for a new model, or if it cannot be read so."""
    return (written := _as_written(blueprint)) and _read(blueprint, written)


def _as_written(blueprint: Blueprint) -> Settings:
    folder = blueprint.folder(weights=False)
    written = json.loads((folder / "config.json").read_bytes()) if folder else {}
    return without_quantization(without_loaders(written))


def _read(blueprint: Blueprint, settings: Settings) -> Any:
    with suppress(Exception):  # configs validate with exceptions of many kinds
        return config_from_json(type(blueprint.config), copy.deepcopy(settings))
    return None


def _means(blueprint: Blueprint, settings: Settings, wanted: Settings) -> bool:
    return bool(config := _read(blueprint, settings)) and _says(config.to_dict(), wanted)


def _says(found: Any, wanted: Any) -> bool:
    if isinstance(found, dict) and isinstance(wanted, dict):
        return all(_says(found.get(key), wanted[key]) for key in wanted.keys() - INCIDENTAL)
    return json.dumps(found) == json.dumps(wanted) or found == wanted  # a tuple is a list there


def _with_changes(
    written: Settings, before: Settings, after: Settings, aliases: dict[str, str]
) -> Settings:
    """`before` is what transformers makes of `written`, defaults included."""
    changed = dict(written)
    for key, value in after.items():
        if key in INCIDENTAL or (key in before and before[key] == value):
            continue
        nested = all(isinstance(part, dict) for part in (written.get(key), before.get(key), value))
        if nested and key != "rope_parameters":
            value = _with_changes(written[key], before[key], value, {})
        for name in [key, *(old for old in written if aliases.get(old) == key)]:
            changed[name] = value
    return changed


def _with_older_rope_names(settings: Settings, written: Settings) -> Settings:
    """transformers 4 passes over `rope_parameters`. One that is as `written` stays so."""
    spelled = {
        key: _with_older_rope_names(value, written.get(key) or {})
        if key.endswith("_config") and isinstance(value, dict)
        else value
        for key, value in settings.items()
    }
    rope = settings.get("rope_parameters")
    if not rope or rope == written.get("rope_parameters"):
        return spelled
    kind, scaling = settings.get("model_type", ""), dict(rope.get("full_attention") or rope)
    if "rope_theta" not in scaling:
        return spelled
    spelled["rope_theta"] = scaling.pop("rope_theta")
    if (share := scaling.pop("partial_rotary_factor", None)) is not None:
        spelled["partial_rotary_factor"] = share
    if kind.startswith("gpt_neox"):
        spelled |= {"rotary_emb_base": spelled["rope_theta"], "rotary_pct": share or 1.0}
    if kind.startswith("gemma3"):
        spelled["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    if scaling.get("rope_type", "default") == "default" and scaling.keys() <= {"rope_type", "type"}:
        return spelled | {"rope_scaling": None}
    if kind == "phi3":  # it takes these three and no other
        factors = {name: scaling[name] for name in ("short_factor", "long_factor")}
        scaling = {"type": scaling["rope_type"], **factors}
    return spelled | {"rope_scaling": scaling}


def _with_type(settings: Settings, dtype: str) -> Settings:
    """Wherever a type is named, in the parts of a multimodal model too."""
    parts = {
        key: _with_type(value, dtype)
        for key, value in settings.items()
        if key.endswith("_config") and isinstance(value, dict)
    }
    return settings | parts | dict.fromkeys(settings.keys() & TYPE_NAMES, dtype)
