"""Settings with which a model's own files would make transformers load code or other files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from skerry_worker.errors import InputError

# Any other implementation is, or may fall back on, a kernel from the Hub.
_BUILT_IN = (None, "eager", "sdpa", "grouped_mm", "batched_mm")


def without_loaders(settings: Any) -> Any:
    """A stored config, less those settings. The model is the same without them."""
    if not isinstance(settings, dict):
        return settings
    return {k: without_loaders(value) for k, value in settings.items() if not _loads(k, value)}


def refuse_loaders(overrides: Mapping[str, object], field: str = "model.config") -> None:
    for key, value in overrides.items():
        if value is not None and _loads(key, value):
            message = "this would load code or weights from elsewhere. Remove it."
            raise InputError(f"{field}.{key}", message)
        if isinstance(value, dict):
            refuse_loaders(value, f"{field}.{key}")


def check_tokenizer_settings(folder: Path, name: str, field: str) -> None:
    """Refuse settings that a tokenizer's class would take for the path of a file to open."""
    for file in ("tokenizer_config.json", "special_tokens_map.json"):
        try:
            settings = dict(json.loads((folder / file).read_bytes()))
        except (OSError, ValueError, TypeError):
            continue  # loading it tells what is wrong
        named = [k for k in ("vocab", "merges", "gguf_file") if isinstance(settings.get(k), str)]
        named += [k for k in ("init_inputs", "fast_tokenizer_files") if "/" in str(settings.get(k))]
        if named:
            message = f"{file} of {name} names another file in {named[0]}. Remove that setting."
            raise InputError(field, message)


def _loads(key: str, value: Any) -> bool:
    if "attn_implementation" in key or "experts_implementation" in key:
        return value not in _BUILT_IN
    # transformers_weights may name a pickle, whatever `use_safetensors` says.
    return key in ("auto_map", "custom_pipelines", "transformers_weights")
