"""A peft adapter's files: their names, and those of `lora.adapter`, checked against the model."""

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from skerry.spec.paths import is_hub_id
from skerry.spec.sections import LoraSpec
from skerry_worker.corpus.files.model_folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    adapter_folder,
)
from skerry_worker.corpus.tokens.tokenizer import load_tokenizer
from skerry_worker.errors import InputError
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.overrides import Settings
from skerry_worker.runtime.models.stored import StoredNames
from skerry_worker.runtime.models.tensor_files import read_header

FIELD = "lora.adapter"
PREFIX = "base_model.model."
"""Of a key in the file, before the name in the model."""
MATRIX = re.compile(r"(\.base_layer)*\.(lora_[AB]\.weight|lora_embedding_[AB])$")
ROWS = ".token_adapter.trainable_tokens_delta"
"""Despite its name, it replaces the new tokens' rows."""
BIAS = ".token_adapter.base_layer.bias"
"""An output layer's, with the new tokens' entries. It does not train."""

VARIANTS = re.compile(
    r"use_(?!rslora)\w+|(?!eva_|runtime_)\w+_config|lora_bias|modules_to_save"
    r"|layer_replication|alora_invocation_tokens"
)
"""Settings with which an adapter is more than two matrices beside each target."""
CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
MERGE = "Merge it into its base with peft's merge_and_unload, and give the result as model.name."


@dataclass(frozen=True)
class StoredAdapter:
    settings: Settings
    tensors: dict[str, Tensor]
    """By their keys without `PREFIX`, with the names that the model's modules have now."""

    @classmethod
    def read(cls, lora: LoraSpec, blueprint: Blueprint) -> "StoredAdapter":
        folder, model = adapter_folder(lora, blueprint.storage), blueprint.outline
        settings = {"r": 8, "lora_alpha": 8} | _settings(folder)  # peft's defaults
        _refuse_variants(settings)
        _check_numbers(settings, lora)
        _check_base(settings, blueprint)
        adapter = cls(settings, _tensors(folder, model))
        adapter.check_nothing_lacks(model)
        if any(key.endswith(ROWS) for key in adapter.tensors):
            _check_tokens(settings, folder, blueprint)
        return adapter

    def alpha(self, name: str, rank: int) -> float:
        """Of the target that peft calls `name`, so that its scale is alpha / rank."""
        patterns = (self.settings.get("alpha_pattern") or {}).items()
        found = (alpha for key, alpha in patterns if re.match(rf"(.*\.)?({key})$", name))
        alpha = next(found, self.settings["lora_alpha"])
        return alpha * math.sqrt(rank) if self.settings.get("use_rslora") else alpha

    def without(self, unreached: set[str]) -> dict[str, Tensor]:
        """Less those beside weights that text never reaches, where training leaves B at zero."""
        idle = {key for key in self.tensors if f"{MATRIX.sub('', key)}.weight" in unreached}
        for key in sorted(idle):
            if key.endswith(".lora_B.weight") and self.tensors[key].any():
                message = f"it has trained {MATRIX.sub('', key)}, which text does not reach."
                raise InputError(FIELD, f"{message} {MERGE}")
        return {key: tensor for key, tensor in self.tensors.items() if key not in idle}

    def check_nothing_lacks(self, model: Any) -> None:
        """An adapter for fewer layers of the same width would fit."""
        settings, named = self.settings, self.settings.get("target_modules")
        if not any(map(MATRIX.search, self.tensors)):
            raise InputError(FIELD, f"{ADAPTER_WEIGHTS} holds none of LoRA's matrices.")
        has_layers = settings.get("layers_to_transform") is not None
        if has_layers or settings.get("exclude_modules") or not isinstance(named, list):
            return
        ends, held = tuple(f".{end}" for end in named), {MATRIX.sub("", k) for k in self.tensors}
        for name, _ in model.named_modules():
            if f".{name}".endswith(ends) and name not in held:
                raise other_model(f"it has nothing for {name}")


def other_model(sign: str) -> InputError:
    return InputError(FIELD, f"it is for another model: {sign}. Give its base as model.name.")


def _settings(folder: Path) -> Settings:
    with suppress(OSError, ValueError, RecursionError):
        if isinstance(settings := json.loads((folder / ADAPTER_CONFIG).read_bytes()), dict):
            return settings
    raise InputError(FIELD, f"its {ADAPTER_CONFIG} holds no settings that can be read.")


def _check_numbers(settings: Settings, lora: LoraSpec) -> None:
    try:
        patterns = dict(settings.get("alpha_pattern") or {})
        list(map(re.compile, patterns))
        is_sound = all(
            0 < n < 1e9 for n in (settings["r"], settings["lora_alpha"], *patterns.values())
        )
    except (TypeError, ValueError, re.error):
        is_sound = False
    if not is_sound:
        names = "r, lora_alpha and alpha_pattern"
        raise InputError(FIELD, f"{names} in its {ADAPTER_CONFIG} must give numbers above 0.")
    for field, own in ("r", settings["r"]), ("alpha", settings["lora_alpha"]):
        if field in lora.model_fields_set and getattr(lora, field) != own:
            raise InputError(f"lora.{field}", f"lora.adapter sets it, to {own}. Remove this.")


def _refuse_variants(settings: Settings) -> None:
    used = [key for key, value in settings.items() if value and VARIANTS.fullmatch(key)]
    used += ["peft_type"] * (settings.get("peft_type") != "LORA")
    used += ["bias"] * (settings.get("bias", "none") != "none")
    if str(settings.get("init_lora_weights")).lower().startswith(CHANGES_THE_BASE):
        used.append("init_lora_weights")
    if used:
        setting = f"{used[0]}: {json.dumps(settings.get(used[0]))[:80]}"
        message = f"its {ADAPTER_CONFIG} has {setting}, and Skerry trains only plain LoRA."
        raise InputError(FIELD, f"{message} {MERGE}")


def _check_base(settings: Settings, blueprint: Blueprint) -> None:
    """A base model and its chat model have the same shapes. A copy keeps the name, but not the
    owner, and a folder's name says nothing."""
    names = str(settings.get("base_model_name_or_path")), str(blueprint.spec.name)
    are_ids = all(is_hub_id(name) and "/" in name for name in names)
    if are_ids and len({name.partition("/")[2].lower() for name in names}) > 1:
        raise InputError(
            FIELD,
            f"it is for another model: {names[0]}. Write that as model.name or, if the two are "
            f"the same, correct base_model_name_or_path in its {ADAPTER_CONFIG}.",
        )


def _tensors(folder: Path, model: Any) -> dict[str, Tensor]:
    """An adapter may be older than the names that transformers now gives its base's modules."""
    names, file, found = StoredNames(model, []), folder / ADAPTER_WEIGHTS, {}
    header, values = read_header(file, FIELD), load_file(file)
    for key, stored in header.items():
        if (name := key.removeprefix(PREFIX)).endswith(BIAS):
            continue
        module = MATRIX.sub("", name).removesuffix(ROWS)
        target = names.target(f"{module}.weight")
        if module == name or target.pattern or stored.dtype not in ("F64", "F32", "F16", "BF16"):
            raise InputError(FIELD, f"it holds {name}, which Skerry's LoRA does not train. {MERGE}")
        found[target.name.removesuffix(".weight") + name.removeprefix(module)] = values[key]
    return found


def _check_tokens(settings: Settings, folder: Path, blueprint: Blueprint) -> None:
    given, new = settings.get("trainable_token_indices"), list(blueprint.new_tokens)
    is_same = all(ids == new for ids in (given.values() if isinstance(given, dict) else [given]))
    if is_same and new:
        tokenizer: Any = load_tokenizer(blueprint.spec, blueprint.storage)
        theirs, ours = _added_tokens(folder), tokenizer.convert_ids_to_tokens(new)
        is_same = all(theirs.get(id, text) == text for id, text in zip(new, ours, strict=True))
    if not is_same:
        message = "it trained other tokens than those that model.add_tokens adds."
        raise InputError(FIELD, f"{message} List the same ones, in the same order.")


def _added_tokens(folder: Path) -> dict[int, str]:
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        tokens = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
        return {token["id"]: token["content"] for token in tokens}
    return {}
