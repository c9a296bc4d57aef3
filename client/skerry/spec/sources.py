"""A source of data: a path, or a map that also says how to read it."""

import codecs
import difflib
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, ValidationError

from skerry.described import Described
from skerry.spec.values import MAX_VALUES, Amount, Text, expects, fault, one_of

SHAPES = (
    ("text",),
    ("prompt", "completion", "tools"),
    ("messages", "system", "tools"),
    ("instruction", "input", "output", "system", "history"),
    ("input_ids", "labels", "attention_mask", "loss_mask", "completion_mask", "assistant_masks"),
    (
        "chosen",
        "rejected",
        "prompt",
        "messages",
        "instruction",
        "input",
        "system",
        "history",
        "tools",
    ),
    ("prompt_ids", "chosen_ids", "rejected_ids"),
)
"""The columns that go together."""
Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet"]
FORMATS = get_args(Format)
MAX_NAMES = 64
"""Each adds a figure to every evaluation, and a file to every rank."""
NOT_FOR_FILES = ("idna", "punycode", "unicode-escape", "raw-unicode-escape")


def _of_one_shape(columns: dict[str, str] | None) -> dict[str, str] | None:
    if columns and not any(columns.keys() <= set(shape) for shape in SHAPES):
        shapes = "; ".join(map(", ".join, SHAPES))
        raise fault(
            f"got the keys {', '.join(columns)}. Each value is a column of yours, and the keys "
            f"are from one of: {shapes}."
        )
    return columns


def _known_encoding(name: str) -> str:
    with suppress(LookupError):
        if "a".encode(name) and codecs.lookup(name).name not in NOT_FOR_FILES:
            return name
    raise ValueError(name)


Columns = Annotated[
    dict[Text, Text] | None,
    expects("a map such as {prompt: question, completion: answer}, or null"),
    AfterValidator(_of_one_shape),
]


class SourceSpec(Described):
    model_config = ConfigDict(extra="forbid")

    path: Annotated[Text, expects("a file, folder, glob or URI")]
    """A file, a folder, a glob or a URI."""
    weight: Annotated[Amount | None, expects("a number above 0 (1e-9 to 1e9), or null")] = None
    """Its share of the samples, against the other sources'. Those without one count as 1."""
    format: Annotated[Format | None, one_of(*FORMATS, "null")] = None
    """Default: by each file's extension."""
    encoding: Annotated[
        Annotated[Text, AfterValidator(_known_encoding)] | None,
        expects("an encoding such as cp1251 or shift_jis, or null"),
    ] = None
    """For files without a byte-order mark. Default: UTF-8."""
    columns: Columns = None
    """Replaces `data.columns` for this source."""
    name: Annotated[
        Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")] | None,
        expects("up to 64 letters, digits, _ and -, the first a letter or a digit, or null"),
    ] = None
    """In `data.eval`: the source gets a loss of its own, under this name."""


Sources = Text | SourceSpec | Annotated[list[Text | SourceSpec], Field(min_length=1)]


def explains_maps(*, weights: bool) -> BeforeValidator:
    """Names the source and the key at fault, where `expects` would blame the whole field."""

    def check(value: Any) -> Any:
        is_list = isinstance(value, list | tuple)
        if is_list and len(value) > MAX_VALUES:
            raise fault(
                f"{len(value):,} sources are over the limit of {MAX_VALUES:,}. "
                "Name many files by a folder or a glob."
            )
        names: set[str] = set()
        for number, source in enumerate(value if is_list else [value], 1):
            is_map = isinstance(source, Mapping | SourceSpec)
            if is_map and (problem := _problem(source, weights, names)):
                raise fault(f"source {number}, " * is_list + problem)
        return value

    return BeforeValidator(check)


def _problem(source: Mapping[str, Any] | SourceSpec, weights: bool, names: set[str]) -> str | None:
    """Adds its name to `names`, which has those of the sources before it."""
    try:
        parsed = SourceSpec.model_validate(source)
    except ValidationError as error:
        first = min(error.errors(), key=lambda each: each["type"] == "missing")
        key, keys = str(first["loc"][0]), list(SourceSpec.model_fields)
        near = difflib.get_close_matches(key.lower(), keys, n=1)
        hint = f"Did you mean {near[0]}?" if near else f"The keys here are {', '.join(keys)}."
        known = {"extra_forbidden": f"unknown key. {hint}", "missing": "this key is required."}
        return f"{key}: {known.get(first['type'], first['msg'])}"
    if parsed.weight is not None and not weights:
        return "weight: each held-out sample counts once. Remove it."
    if parsed.name is None:
        return None
    if weights:
        return "name: only a source in data.eval gets a loss of its own. Remove it."
    # Some trackers' databases ignore the case of a metric's key.
    if (name := parsed.name.lower()) in names:
        return f"name: an earlier source is named {parsed.name} too. Give each its own name."
    if len(names) == MAX_NAMES:
        return f"name: at most {MAX_NAMES} sources may have one."
    names.add(name)
    return None
