"""Laying a part of a spec over a whole one. Neither need be valid yet."""

from collections.abc import Mapping
from typing import Any

from skerry.faults import SpecError
from skerry.spec.rules import ALL_AUTO
from skerry.spec.values import MAX_DEPTH


def nested(changes: Any) -> Any:
    """With keys such as `optimizer.lr` written out as maps. Raises `SpecError`."""
    if not isinstance(changes, Mapping):
        return changes
    whole: Any = {}
    for field, value in changes.items():
        path = str(field).split(".")
        if not all(path) or len(path) > MAX_DEPTH:
            raise SpecError.at(str(field), "expected a field's name, such as optimizer.lr.")
        for key in reversed(path):
            value = {key: value}
        whole = _joined(whole, value)
    return whole


def _joined(one: Any, other: Any, path: tuple[str, ...] = ()) -> Any:
    if not (isinstance(one, Mapping) and isinstance(other, Mapping)):
        raise SpecError.at(".".join(path), "this key is given twice. Keep one.")
    both = {key: _joined(one[key], other[key], (*path, key)) for key in other if key in one}
    return {**one, **other, **both}


def spelt_out(spec: Any, changes: Any) -> Any:
    """With a map for `parallel: auto` and for an objective's name, if the changes go there."""
    if value_at(spec, "parallel") == "auto" and gives(changes, "parallel"):
        spec = {**spec, "parallel": dict(ALL_AUTO)}
    if isinstance(name := value_at(spec, "objective"), str) and gives(changes, "objective"):
        spec = {**spec, "objective": {"name": name}}
    return spec


def merge(spec: Any, changes: Any) -> Any:
    """Maps are merged key by key. A length in steps replaces one in epochs, and the reverse."""
    result = _overlaid(spelt_out(spec, changes), changes)
    for given, other in ("steps", "epochs"), ("epochs", "steps"):
        if value_at(changes, f"train.{given}") and not gives(changes, f"train.{other}"):
            result = _overlaid(result, {"train": {other: None}})
    return result


def _overlaid(old: Any, new: Any) -> Any:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {**old, **{key: _overlaid(old.get(key), value) for key, value in new.items()}}
    return new


def value_at(document: Any, field: str) -> Any:
    for key in field.split("."):
        document = document.get(key) if isinstance(document, Mapping) else None
    return document


def gives(document: Any, field: str) -> bool:
    """Whether it names the field, if only as null."""
    section, _, key = field.rpartition(".")
    holder = value_at(document, section) if section else document
    return isinstance(holder, Mapping) and key in holder
