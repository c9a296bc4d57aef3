"""Specs that are made from another: a copy of a job with changes, and the runs of a sweep."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple, TypeVar

from pydantic_core import to_json

from skerry.faults import Fault, SpecError
from skerry.redaction import redact
from skerry.spec.job import MAX_NAME, MAX_TAGS, JobSpec
from skerry.spec.merging import gives, merge, nested, value_at
from skerry.spec.objective import BUILT_IN

T = TypeVar("T")
R = TypeVar("R")

MAX_RUNS = 100
SWEEP_TAG = re.compile(r"sweep-[0-9a-f]{8}")
_SHOWN = 40
"""The characters of a value that a run's name takes."""
_FOLLOWERS = {
    "model.name": ("revision",),
    "model.tokenizer": ("tokenizer_revision",),
    "lora.adapter": ("adapter_revision", "r", "alpha", "targets"),
}
"""The keys beside a field that hold only for its old value."""


class Run(NamedTuple):
    label: str
    """Such as `lr=0.001 r=8`."""
    document: Any


def sweep_of(tags: Iterable[str]) -> str | None:
    return next(filter(SWEEP_TAG.fullmatch, tags), None)


def copied(spec: Mapping[str, Any], changes: Any, *, is_own: bool) -> Any:
    """A job's spec for a new job, which belongs to no sweep.

    Who sees another owner's job, and how urgent it is, was that owner's choice alone.
    """
    if not isinstance(changes, Mapping):
        raise SpecError.at("spec", 'expected a map of changes, such as {"optimizer.lr": 1e-4}.')
    copy = JobSpec.parse(spec, admitted=True)
    if tag := sweep_of(copy.tags):
        copy.tags.remove(tag)
        words = (copy.name or "").split(" ")
        while words and "=" in words[-1]:
            words.pop()
        copy.name = " ".join(words) or None
    if not is_own:
        copy.visibility, copy.report_to, copy.resources.priority = "private", [], 0
    document, changes = copy.model_dump(mode="json"), nested(changes)
    # A default rate follows `objective` and `lora`. A plugin's default is not known here.
    lr = document["optimizer"].pop("lr")
    usual = JobSpec.parse(document, admitted=True).optimizer.lr
    if lr != usual or copy.objective.name not in BUILT_IN:
        document["optimizer"]["lr"] = lr
    if gives(changes, "objective.name") and changes["objective"]["name"] != copy.objective.name:
        del document["objective"]
    return _changed(document, changes)


def _changed(document: Any, changes: Any) -> Any:
    for field, followers in _FOLLOWERS.items():
        name, old = field.partition(".")[0], value_at(document, field)
        if gives(changes, field) and value_at(changes, field) != old and gives(document, field):
            # Without a name, the config was the whole of the old model.
            stale = (*followers, "config") if (field, old) == ("model.name", None) else followers
            kept = {key: value for key, value in document[name].items() if key not in stale}
            document = {**document, name: kept}
    return merge(document, changes)


def runs(document: Any, values: Any) -> list[Run]:
    """One for each combination of the fields' values, the last field changing fastest."""
    if not isinstance(document, Mapping):
        raise SpecError.at("spec", "expected a map of settings.")
    _check(values)
    ends = [field.rpartition(".")[2] for field in values]
    names = ends if len(set(ends)) == len(ends) else list(values)
    labels = product(*map(_words, names, values.values()))
    return [
        Run(" ".join(words), _changed(document, nested(dict(zip(values, chosen, strict=True)))))
        for words, chosen in zip(labels, product(*values.values()), strict=True)
    ]


def _words(name: str, listed: Sequence[Any]) -> list[str]:
    """Values that would look alike, as two files of one name do, get their place in the list."""
    shown = list(map(_shown, listed))
    return [
        f"{name}={text}#{place}" if shown.count(text) > 1 else f"{name}={text}"
        for place, text in enumerate(shown, 1)
    ]


def _check(values: Any) -> None:
    if not (isinstance(values, Mapping) and values):
        wanted = 'fields with their values, such as {"optimizer.lr": [1e-4, 3e-4]}'
        raise SpecError.at("sweep", f"expected {wanted}.")
    for field, listed in values.items():
        if not (isinstance(listed, list) and listed):
            raise SpecError.at(field, "expected a list of the values to try.")
    if (count := math.prod(map(len, values.values()))) > MAX_RUNS:
        over = f"{count:,} runs are" if count < 10**9 else "the runs are"
        raise SpecError.at("sweep", f"{over} over the limit of {MAX_RUNS}. Try fewer values.")
    for field, listed in values.items():
        for at, value in enumerate(listed):
            if value in listed[:at]:
                raise SpecError.at(field, f"{_shown(value)} is given twice. Keep one.")


def _shown(value: Any) -> str:
    text = redact(value if isinstance(value, str) else to_json(value).decode())
    text = re.sub(r"upload://\w+/", "", re.sub(r'upload://\w+/(?="|$)', "folder", text))
    return re.sub(r"[\s\x00-\x1f\x7f]", "_", text[-_SHOWN:])


def for_each_run(labels: Sequence[str], items: Sequence[T], check: Callable[[T], R]) -> list[R]:
    """Raises one `SpecError` for all. A fault that only some runs have names the first of them."""
    results: list[R] = []
    having: dict[Fault, list[str]] = {}
    for label, item in zip(labels, items, strict=True):
        try:
            results.append(check(item))
        except SpecError as error:
            for fault in dict.fromkeys(error.errors):
                having.setdefault(fault, []).append(label)
    if having:
        raise SpecError(
            fault
            if len(found) == len(items)
            else Fault(field=fault.field, message=f"{fault.message} (In the run {found[0]}.)")
            for fault, found in having.items()
        )
    return results


def in_sweep(spec: JobSpec, label: str, tag: str) -> JobSpec:
    """Named after its values, and tagged as its fellows are."""
    tags = [each for each in spec.tags if not SWEEP_TAG.fullmatch(each)]
    if len(tags) >= MAX_TAGS:
        raise SpecError.at("tags", f"a sweep adds a tag, so give at most {MAX_TAGS - 1}.")
    name = f"{(spec.name or '')[: max(0, MAX_NAME - len(label) - 1)]} {label}".strip()
    return spec.model_copy(update={"name": name[:MAX_NAME], "tags": [*tags, tag]})
