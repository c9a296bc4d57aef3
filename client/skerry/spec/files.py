"""Reading a spec file, and overrides of its fields, into plain data."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from skerry.faults import Fault, SpecError
from skerry.spec.merging import nested, spelt_out
from skerry.spec.paths import anchor
from skerry.spec.syntax import bare_value, parse
from skerry.spec.values import MAX_BYTES, MAX_DEPTH


def read_spec(
    path: str | os.PathLike[str], overrides: Iterable[str], *, dotted: bool = False
) -> tuple[Any, list[Fault]]:
    """The spec's data, with absolute paths, and the faults that still left something to check."""
    file = Path(path)
    spec, faults = parse(_read_text(file), str(file))
    if not isinstance(spec, dict):
        found = "is empty" if spec is None else "holds no map of settings"
        raise SpecError.at(str(file), f"the file {found}. A spec has model, data and train.")
    spec.pop("$schema", None)  # how a JSON file names its schema to an editor
    spec = nested(spec) if dotted else spec
    anchor(spec, file.parent.resolve() if file.is_file() else Path.cwd())  # a pipe has no folder
    return spec, faults + _apply_all(overrides, spec)


def read_changes(
    overrides: Iterable[str], path: str | os.PathLike[str] | None = None
) -> dict[str, Any]:
    """The part of a spec that they make, with a file's fields under them. Raises `SpecError`."""
    changes, faults = ({}, []) if path is None else read_spec(path, (), dotted=True)
    if faults := faults + _apply_all(overrides, changes):
        raise SpecError(faults)
    return changes


def read_sweep(options: Iterable[str]) -> dict[str, list[object]]:
    """Each field's values, from texts such as `optimizer.lr=1e-4,3e-4`. Raises `SpecError`."""
    values = {}
    for option in options:
        field, _, text = (part.strip() for part in option.partition("="))
        if not (field and text):
            advice = "write key.path=a,b,c, such as optimizer.lr=1e-4,3e-4."
            raise SpecError.at(f"--sweep {option}", advice)
        if field in values:
            raise SpecError.at(f"--sweep {field}", "this key is given twice. Keep one.")
        values[field], faults = parse(f"[{text}]", f"--sweep {field}", tuple(field.split(".")))
        if faults:
            raise SpecError(faults)
    return values


def _apply_all(overrides: Iterable[str], spec: dict[str, Any]) -> list[Fault]:
    faults = []
    for override in overrides:
        try:
            _apply(override, spec)
        except SpecError as error:
            faults += error.errors
    return faults


def _read_text(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise SpecError.at(str(file), f"cannot read the spec: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise SpecError.at(str(file), "a spec is at most 1 MiB. Is this a data file?")
    encoding = json.detect_encoding(content)  # UTF-8, 16 or 32, with or without a byte-order mark
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        message = "this line is not UTF-8 or UTF-16 text. Save the file as UTF-8."
        raise SpecError.at(f"{file}:{line}", message) from None


def _apply(override: str, spec: dict[str, Any]) -> None:
    field, equals, text = (part.strip() for part in override.partition("="))
    path = tuple(field.split("."))
    if not equals or not all(path) or len(path) > MAX_DEPTH:
        raise SpecError.at(f"--set {override}", "write key.path=value, such as train.steps=10.")
    if text.startswith(("[", "{", '"', "'")):
        value, faults = parse(text, f"--set {field}", path)
        if faults:
            raise SpecError(faults)
    else:
        value = bare_value(text, path)

    # Anchored apart from the file's fields, since its paths start from the working folder.
    value = nested({field: value})
    anchor(value, Path.cwd())

    spec.update(spelt_out(spec, value))
    for depth, key in enumerate(path[:-1], 1):
        if spec.get(key) is None:
            spec[key] = {}
        if not isinstance(spec[key], dict):
            raise SpecError.at(field, f"{'.'.join(path[:depth])} is not a map. Set it as a whole.")
        spec, value = spec[key], value[key]
    spec.update(value)
