"""Which files on this machine a spec names."""

import glob
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from skerry.faults import Fault
from skerry.rules.model_files import ADAPTER_FILES, OTHER_FILES
from skerry.spec import JobSpec
from skerry.spec.merging import nested
from skerry.spec.paths import DATA_FIELDS, anchor, path_fields
from skerry.spec.sections import Section
from skerry.spec.sources import SourceSpec
from skerry.walk import root_of, visible_files

SpecLike = JobSpec | Mapping[str, Any] | str | os.PathLike[str]
"""A spec, its fields, or its file."""

MODEL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "additional_chat_templates/*.jinja")


def given_fields(spec: SpecLike) -> dict[str, Any]:
    """The fields that were set, checked, with absolute paths. Raises `SpecError`.

    Defaults stay out, so that a service that is older or newer than this client uses its own.
    """
    if isinstance(spec, str | os.PathLike):
        spec = JobSpec.from_file(spec)
    return JobSpec.parse(_anchored(spec)).model_dump(mode="json", exclude_unset=True)


def given_part(part: SpecLike | None) -> Any:
    """The same for a part of a spec, which cannot be checked alone. Its keys may be dotted."""
    if isinstance(part, str | os.PathLike):
        from skerry.spec.files import read_changes  # late, since it imports YAML

        part = read_changes((), part)
    # What JSON lacks goes as text, for the check to read or to refuse by its field.
    return from_json(to_json(_anchored(nested(part or {})), inf_nan_mode="strings", fallback=str))


def _anchored(spec: JobSpec | Mapping[str, Any]) -> Any:
    data = _copy(_set_fields(spec) if isinstance(spec, JobSpec) else spec, depth=4)
    anchor(data, Path.cwd())
    return data


def _set_fields(spec: JobSpec) -> dict[str, object]:
    # By section, since `spec.optimizer.lr = ...` does not mark `optimizer` itself as set.
    return {
        name: {key: value for key, value in part if key in part.model_fields_set}
        if isinstance(part, Section)
        else part
        for name, part in spec
        if name in spec.model_fields_set or (isinstance(part, Section) and part.model_fields_set)
    }


def _copy(value: Any, depth: int) -> Any:
    """As plain data down to a source's own keys, so that the caller's spec stays as it is."""
    if isinstance(value, SourceSpec | Section):
        return value.model_dump(exclude_unset=True)
    if depth and isinstance(value, Mapping):
        return {key: _copy(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [_copy(item, depth - 1) for item in value]
    return value


def is_path(source: Any) -> bool:
    """Whether a value from `given_fields` is a path, and not an id, a URI or a fraction."""
    return isinstance(source, str) and Path(source).is_absolute()


def matches(field: str, source: str) -> list[Path]:
    """The file or folder that a path names here, or the files of a glob."""
    path = Path(source)
    if os.path.exists(path):  # noqa: PTH110
        return [path] if field in DATA_FIELDS or path.is_dir() else []
    if field not in DATA_FIELDS or not glob.has_magic(source):
        return []
    root = root_of(path)
    return sorted(visible_files(root, path.relative_to(root), field), key=str)


def absent_paths(spec: dict[str, Any]) -> Iterator[Fault]:
    """The paths that name nothing here. They may still name something on the cluster."""
    for field, holder, key in path_fields(spec):
        if is_path(source := holder[key]) and not matches(field, source):
            what = "nothing" if field in DATA_FIELDS else "no folder"
            yield Fault(field=field, message=f"there is {what} at {source} on this machine.")


def folder_files(field: str, folder: Path, *, weights: bool) -> list[Path]:
    """The files of `folder` that a job would read."""
    if field in DATA_FIELDS:
        return sorted(visible_files(folder, Path(), field), key=str)
    patterns: tuple[str, ...] = MODEL_FILES
    if field == "lora.adapter":  # even a plan reads its weights, to see that they suit the model
        patterns = (*ADAPTER_FILES, *(f"adapter/{name}" for name in ADAPTER_FILES))
    elif field == "model.name" and weights:
        patterns += ("*.safetensors", *OTHER_FILES)
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
