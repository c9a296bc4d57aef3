"""The fields of a spec that may name local files."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from skerry.spec.values import MAX_VALUES

DATA_FIELDS = ("data.train", "data.eval")
REVISIONS = {
    "model.name": "model.revision",
    "model.tokenizer": "model.tokenizer_revision",
    "lora.adapter": "lora.adapter_revision",
}
"""Each field that names a model, with the one that holds its revision."""
MODEL_FIELDS = tuple(REVISIONS)
JOB_SCHEME = "job://"


def is_hub_id(name: str | None) -> bool:
    """Whether one of `MODEL_FIELDS`, once anchored, names a Hugging Face repository."""
    return name != "bytes" and bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name or "", re.ASCII))


def is_job_model(name: str | None) -> bool:
    """Whether one of `MODEL_FIELDS` names another job's model, which only a server can find."""
    return (name or "").startswith(JOB_SCHEME)


def names_a_job(spec: Any) -> bool:
    """Whether one of the paths in `spec` is another job's model."""
    return any(
        field in MODEL_FIELDS and is_job_model(holder[key])
        for field, holder, key in path_fields(spec)
    )


def path_fields(spec: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each path in `spec`: its field's dotted name, the map or list that holds it, and its key."""
    for field in DATA_FIELDS + MODEL_FIELDS:
        name, key = field.split(".")
        section = spec.get(name) if isinstance(spec, dict) else None
        if not isinstance(section, dict) or key not in section:
            continue
        places: list[tuple[Any, Any]] = [(section, key)]
        if isinstance(section[key], list):
            # A longer list is refused, and would take long to look for.
            places = [(section[key], at) for at in range(min(len(section[key]), MAX_VALUES))]
        for holder, at in places:
            is_map = isinstance(holder[at], dict) and "path" in holder[at]
            yield (field, holder[at], "path") if is_map else (field, holder, at)


def anchor(spec: Any, folder: Path) -> None:
    """Make the relative paths in `spec` absolute, from `folder`. It need not be valid yet."""
    for field, holder, key in path_fields(spec):
        holder[key] = _anchored(field, holder[key], folder)


def _anchored(field: str, value: Any, folder: Path) -> Any:
    if isinstance(value, os.PathLike):
        return os.path.normpath(folder / value)
    if not isinstance(value, str) or not value or re.match(r"[\w+.-]+://", value):
        return value
    if (field, value) == ("model.tokenizer", "bytes") or Path(value).is_absolute():
        return value
    # Unlike Path's methods, these functions take any text without raising.
    relative = os.path.expanduser(value)  # noqa: PTH111
    exists = os.path.exists(folder / relative)  # noqa: PTH110
    if field == "data.eval" and not exists and re.fullmatch(r"0?\.[0-9]+", value):
        return float(value)  # a fraction in quotes, as the other fields take numbers
    if field in MODEL_FIELDS:
        is_folder = exists and (folder / relative).is_dir()
        if not is_folder and not value.startswith((".", "~")) and value.count("/") < 2:
            return value  # a Hugging Face id
    elif not exists and glob.has_magic(value):
        folder = Path(glob.escape(str(folder)))
    return os.path.normpath(folder / relative)
