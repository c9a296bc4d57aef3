"""A job's model before it has weights: its config, and a skeleton on the meta device."""

import copy
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from skerry.spec.sections import ModelSpec
from skerry_worker.corpus.files.model_folder import model_folder
from skerry_worker.corpus.files.untrusted import refuse_loaders, without_loaders
from skerry_worker.corpus.tokens.tokenizer import load_tokenizer
from skerry_worker.errors import InputError
from skerry_worker.runtime.models.families import MULTIMODAL, Family, family_of
from skerry_worker.runtime.models.files import (
    check_tensors,
    refuse_adapter,
    refuse_dropped,
    refuse_unsupported,
)
from skerry_worker.runtime.models.overrides import Settings, did_you_mean, overridden
from skerry_worker.runtime.models.quantized import without_quantization
from skerry_worker.runtime.models.stored import StoredNames

CAUSAL_WITH: dict[str, Settings] = {
    "bert-generation": {"is_decoder": True},
    "doge": {"is_moe": False},  # its router mixes up the tokens of a batch
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
}


@dataclass(frozen=True)
class Blueprint:
    config: PreTrainedConfig
    spec: ModelSpec
    storage: str
    warnings: list[str]
    new_tokens: range = range(0)
    """The rows that `model.add_tokens` brings into use. `config` has room for them."""
    config_before: PreTrainedConfig | None = None
    """With new tokens, as it is without them."""

    @classmethod
    def read(cls, spec: ModelSpec, storage: str) -> "Blueprint":
        overrides: Settings = spec.config or {}
        refuse_loaders(overrides)
        field = "model.config" if overrides else "model.name"
        found = _stored_settings(spec, storage) if spec.name else {}
        stored = without_loaders(found)
        if "quantization_config" not in overrides:
            stored = without_quantization(stored)
        refuse_unsupported(
            {k: v for k, v in stored.items() if overrides.get(k, v) is not None}, "model.name"
        )
        refuse_unsupported(overrides, "model.config")
        config_class = _config_class({**stored, **overrides}.get("model_type"), field)
        warnings = [] if "auto_map" in overrides else _check_own_code(found, config_class)
        overrides = {key: value for key, value in overrides.items() if key != "auto_map"}
        if not spec.name:
            stored = _settings_from_tokenizer(spec, storage, config_class)
        settings = overridden(stored, overrides, config_class, warnings.append)
        try:
            config = config_class.from_dict(copy.deepcopy(settings))
        except Exception as error:  # configs validate with exceptions of many kinds
            raise InputError(field, " ".join(str(error).split())) from error
        _refuse_other_attention(config, field)
        blueprint = cls(config, spec, storage, warnings)
        return blueprint.with_new_tokens() if spec.add_tokens else blueprint

    def with_new_tokens(self) -> "Blueprint":
        tokenizer: Any = load_tokenizer(self.spec, self.storage)
        ids, rows = set(tokenizer.new_ids), self.config.get_text_config().vocab_size
        texts = self.spec.add_tokens
        if known := [text for text in texts if tokenizer.convert_tokens_to_ids(text) not in ids]:
            more = f" and {len(known) - 1} more" * (len(known) > 1)
            message = f"the tokenizer has {known[0]!r}{more} already, so no row is added for that."
            self.warnings.append(f"model.add_tokens: {message}")
        if not ids:
            return self
        new = range(min(rows, *ids), max(ids) + 1)
        config = _with_vocabulary(self.config, partial(max, new.stop))
        return replace(self, config=config, new_tokens=new, config_before=self.config)

    @cached_property
    def token_tables(self) -> dict[str, int]:
        """With new tokens, the tensors that the vocabulary sizes, and along which dimension. A
        tied matrix has its first name."""
        tied = self.outline.all_tied_weights_keys if self.new_tokens else {}
        return {name: dim for name, (dim, _) in self.stored_rows.items() if name not in tied}

    @cached_property
    def stored_rows(self) -> dict[str, tuple[int, int]]:
        """For each of those, under all its names: that dimension, and its size before."""
        if (before := self.config_before) is None:
            return {}
        configs = before, _with_vocabulary(before, lambda rows: rows + 1)
        own, larger = (replace(self, config=config).skeleton().state_dict() for config in configs)
        return {
            name: (dim, size)
            for name, tensor in own.items()
            for dim, size in enumerate(tensor.shape)
            if larger[name].shape[dim] != size
        }

    @property
    def field(self) -> str:
        """The field to blame for a fault in the model."""
        return "model.config" if self.spec.config else "model.name"

    @property
    def family(self) -> Family | None:
        return family_of(self.config)

    def folder(self, weights: bool) -> Path | None:
        return _folder(self.spec, self.storage, weights) if self.spec.name else None

    def check_files(self, skeleton: PreTrainedModel, weights: bool) -> None:
        """Without `weights`, as far as they are on this node already."""
        if folder := self.folder(weights):
            names = check_tensors(folder, skeleton)
            if self.family:  # of other models, only loading them tells
                refuse_dropped(StoredNames(skeleton, names).unexpected, skeleton, self.sets_layers)

    @property
    def sets_layers(self) -> bool:
        """Whether the spec gives the number of layers, and so may ask for the first few alone."""
        given: Settings = self.spec.config or {}
        names = {"num_hidden_layers", self.config.attribute_map.get("num_hidden_layers")}
        return bool(names & {*given, *(given.get("text_config") or {})})

    @cached_property
    def outline(self) -> PreTrainedModel:
        """One skeleton for all who only read it."""
        return self.skeleton()

    def skeleton(self, **options: Any) -> PreTrainedModel:
        try:
            with torch.device("meta"):
                return self.instantiate(**options)
        except Exception as error:
            message = f"transformers cannot build this model: {type(error).__name__}: {error}"
            raise InputError(self.field, message) from error

    def instantiate(self, dtype: torch.dtype = torch.float32, **options: Any) -> PreTrainedModel:
        config = copy.deepcopy(self.config)
        return auto_class(type(config)).from_config(
            config, dtype=dtype, trust_remote_code=False, **options
        )


def auto_class(config_class: Any) -> Any:
    """Transformers does not list every multimodal model among its causal ones."""
    is_causal = config_class in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForCausalLM if is_causal else AutoModelForImageTextToText


def _with_vocabulary(config: PreTrainedConfig, resized: Callable[[int], int]) -> PreTrainedConfig:
    """Some configs size a further table by a setting of its own, such as one for each layer."""
    changed, rows = copy.deepcopy(config), config.get_text_config().vocab_size
    for part in changed, changed.get_text_config():
        source = config if part is changed else config.get_text_config()
        for key, value in vars(source).items():
            if re.fullmatch(r"vocab_size\w*|(un)?padded_vocab_size", key) and (value or 0) >= rows:
                setattr(part, key, resized(value))
    changed.get_text_config().vocab_size = resized(rows)
    return changed


def _folder(spec: ModelSpec, storage: str, weights: bool) -> Path:
    assert spec.name
    return model_folder(
        spec.name, storage, field="model.name", weights=weights, revision=spec.revision
    )


def _stored_settings(spec: ModelSpec, storage: str) -> Settings:
    name, folder = spec.name, _folder(spec, storage, weights=False)
    refuse_adapter(folder)
    with suppress(OSError, ValueError, RecursionError):
        if isinstance(json.loads((folder / "config.json").read_bytes()), dict):
            return PreTrainedConfig.get_config_dict(folder)[0]
    raise InputError("model.name", f"{name} has no readable config.json.")


def _config_class(model_type: Any, field: str) -> Any:
    if isinstance(model_type, str) and model_type in CONFIG_MAPPING:
        if CONFIG_MAPPING[model_type] in MODEL_FOR_CAUSAL_LM_MAPPING or model_type in MULTIMODAL:
            return CONFIG_MAPPING[model_type]
        raise InputError(field, f"{model_type} is not a causal language model.")
    hint = did_you_mean(str(model_type), list(CONFIG_MAPPING.keys()))
    raise InputError(field, f"transformers knows no model_type {model_type!r}.{hint}")


def _check_own_code(stored: Settings, config_class: Any) -> list[str]:
    """The code that `auto_map` names never runs. A model that transformers has adopted keeps its
    class's name, so under another name it is another model. Returns the warnings."""
    auto_map = stored.get("auto_map")
    if not isinstance(auto_map, dict):
        return []
    if not (own := auto_map.get("AutoModelForCausalLM") or auto_map.get("AutoModel")):
        return []
    causal = MODEL_FOR_CAUSAL_LM_MAPPING.get(config_class, None)
    stock = (causal or MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[config_class]).__name__
    if _stem(str(own)) != _stem(stock):
        message = (
            f"its auto_map asks for {own}, and a model's own code is never run. "
            f"If transformers' {stock} computes the same, write model.config.auto_map: null."
        )
        raise InputError("model.name", message)
    return [f"The model's own code, {own}, is not run: transformers' {stock} takes its place."]


def _stem(class_name: str) -> str:
    bare = class_name.rpartition(".")[2].replace("_", "").lower()
    return re.sub("(forcausallm|forconditionalgeneration|lmheadmodel|model)$", "", bare)


def _refuse_other_attention(config: PreTrainedConfig, field: str) -> None:
    if getattr(config, "is_encoder_decoder", None):
        raise InputError(field, "this model cannot be trained: it is an encoder-decoder.")
    for part in (config, config.get_text_config()):
        # With "vision", only an image's tokens see each other.
        setting = getattr(part, "use_bidirectional_attention", None)
        both_ways = setting not in (None, False, "vision") or config.model_type == "cpmant"
        if both_ways or getattr(part, "is_causal", None) is False:
            raise InputError(field, "this model cannot be trained: its attention is not causal.")
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING
    needed = CAUSAL_WITH.get(config.model_type, {"is_decoder": True} if is_encoder else {})
    for name, value in needed.items():
        if getattr(config, name, value) != value:
            kind = "encoder" if is_encoder else "model"
            message = f"this {kind} would see its own targets. Set model.config.{name}: "
            raise InputError(field, f"{message}{str(value).lower()}.")


def _settings_from_tokenizer(spec: ModelSpec, storage: str, config_class: Any) -> Settings:
    """A new model's vocabulary and special ids. The config's defaults suit another tokenizer."""
    tokenizer = load_tokenizer(spec, storage)
    assert tokenizer is not None
    given: Settings = spec.config or {}
    text = given.get("text_config")
    given = given | (text if isinstance(text, dict) else {})
    size = given.get("vocab_size", len(tokenizer))
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id")}
    usable = {name: id for name, id in ids.items() if isinstance(size, int) and (id or 0) < size}
    # No pad id: its embedding would be frozen at zero, and it is often the end-of-text token.
    settings = {"vocab_size": size, "pad_token_id": None, **dict.fromkeys(ids), **usable}
    if "text_config" not in config_class.sub_configs:
        return settings
    needs_pad = config_class.model_type.startswith("gemma4")  # it takes the place of images
    return settings | {"text_config": settings | {"pad_token_id": 0 if needs_pad else None}}
