"""Refuses a model whose files or settings say more than transformers' stock class would read."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import nn

from skerry_worker.corpus.files.model_folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    WEIGHTS,
    WEIGHTS_INDEX,
)
from skerry_worker.errors import InputError
from skerry_worker.runtime.models.overrides import Settings
from skerry_worker.runtime.models.quantized import quantization_of, quantized_keys

FIELD = "model.name"
MERGE = (
    "Merge it into its base with peft's merge_and_unload, and name a folder with only the result. "
    "Or give it as lora.adapter, and its base here."
)
DEQUANTIZE = "Name the model that it was made from, or dequantize it and save it in bf16."

PLAIN_TYPES = ("F64", "F32", "F16", "BF16", "I64", "BOOL")
OF_QUANTIZERS = re.compile(
    r"\.(weight_(scale\w*|packed|zero_point)|input_scale|scale_inv|scales|qweight|qzeros|SCB"
    r"|absmax|quant_state\.\w+|\w+_proj_(blocks|scales?|scale_inv))$"
)
OF_ADAPTERS = re.compile(r"\.(lora_[AB]|lora_embedding_[AB]|base_layer|modules_to_save)\b")
# Older versions of transformers saved these, and now compute them.
COMPUTED = re.compile(
    r"(inv_freq|masked_bias|\b(attn|attention)\.bias|position_ids|causal_mask|_float_tensor)$"
)
# Parts beside the language model, which the export keeps as they are.
NOT_FOR_TEXT = re.compile(r"vis(ion|ual)|image|video|audio|modal|\bmm_|projector|mtp|nextn|pooler")
# Far above any real model's. A config makes a list of its layers and labels, and a model a module
# of each layer, so a billion of them would take the node's memory before anything could object.
LIMITS = {
    r"(num|n)_(\w+_)?(layers?|blocks)(_per_stack)?|(en|de)coder_layers|depth": 2**10,
    r"(\w+_)?(heads?|experts|labels)": 2**16,
    r"hidden_size|d_model|n_embe?d|head_dim": 2**17,
    r"(\w+_)?(vocab|hidden|intermediate|embedding)_size|\w+_dim|n_inner": 2**24,
}
QUANTIZED = ("quantization_config", "quantization", "quant_config", "compression_config")


def refuse_adapter(folder: Path) -> None:
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        if (folder / name).exists():
            message = f"{name} belongs to an adapter, such as LoRA's, which is no whole model."
            raise InputError(FIELD, f"{message} {MERGE}")


def check_tensors(folder: Path, skeleton: Any) -> list[str]:
    """Those that the index or a local file names, so it needs no download. Returns their names."""
    refuse_adapter(folder)
    types = _types(folder)
    for name, keys in quantized_keys(types, quantization_of(folder)).items():
        for key in keys:
            del types[key]
        types[name] = None
    own = {name.rpartition(".")[2] for name in skeleton.state_dict()} - {"weight", "bias"}
    buffers = {name.rpartition(".")[2] for name, _ in skeleton.named_buffers()} - {"weight"}
    for name, dtype in types.items():
        last = name.rpartition(".")[2]
        if dtype and dtype not in PLAIN_TYPES and last not in buffers and not COMPUTED.search(name):
            raise InputError(FIELD, f"its weights are quantized: {name} is {dtype}. {DEQUANTIZE}")
        if OF_QUANTIZERS.search(name) and last not in own:
            raise InputError(FIELD, f"its weights are quantized: it has {name}. {DEQUANTIZE}")
        if OF_ADAPTERS.search(name) and last not in own and not _has(skeleton, name):
            raise InputError(FIELD, f"{name} belongs to an adapter, such as LoRA's. {MERGE}")
    return list(types)


def refuse_dropped(names: Iterable[str], skeleton: Any, may_cut_layers: bool) -> None:
    """Each tensor must have a place in the model, or belong to a part that text never reaches."""
    config = skeleton.config.get_text_config()
    # A head that predicts further tokens is often stored as one more layer.
    may_cut_layers |= bool(getattr(config, "num_nextn_predict_layers", None))
    for name in sorted(names):
        is_aside = COMPUTED.search(name) or NOT_FOR_TEXT.search(name)
        if not is_aside and _is_dropped(name, skeleton, may_cut_layers):
            message = (
                f"the model's files have {name}, which a {skeleton.config.model_type} model of "
                "this config would leave out. Correct the config, or remove the tensor."
            )
            raise InputError(FIELD, message)


def _is_dropped(name: str, skeleton: Any, may_cut_layers: bool) -> bool:
    parts = name.split(".")
    # Files of a base model lack its prefix.
    module = next((m for m in (skeleton, skeleton.base_model) if hasattr(m, parts[0])), None)
    if module is None:  # another head, such as a classifier's
        return False
    for part in parts:
        if isinstance(module, nn.ModuleList) and part.isdigit() and not hasattr(module, part):
            return not may_cut_layers
        if (module := getattr(module, part, None)) is None:
            return True
    return False


def _has(skeleton: Any, name: str) -> bool:
    return any(name.endswith(own) or own.endswith(name) for own in skeleton.state_dict())


def _types(folder: Path) -> dict[str, str | None]:
    """None where the file is not here yet. Loading tells what is wrong with one that is broken."""
    types: dict[str, str | None] = {}
    files = {WEIGHTS}
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        index = json.loads((folder / WEIGHTS_INDEX).read_bytes())["weight_map"]
        types, files = dict.fromkeys(index.keys()), set(index.values())
    if WEIGHTS not in files and (folder / WEIGHTS).exists():
        message = f"it has two sets of weights: {WEIGHTS}, and those of {WEIGHTS_INDEX}."
        raise InputError(FIELD, f"{message} Remove the older.")
    for path in sorted(folder.rglob("*.safetensors")):
        if path.relative_to(folder).as_posix() in files:
            with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
                types |= {key: file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
    return types


def refuse_unsupported(settings: Settings, field: str, path: str = "") -> None:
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
