"""Puts a model where another may be, so that only the new one loads and no other file is lost."""

import re
from itertools import count

from skerry.rules.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from skerry.sdk.places import Place

CONFIG = "config.json"
TEMPLATES = "additional_chat_templates"
WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json")
SETTINGS = re.compile(
    r"(generation_|tokenizer_|(video_|audio_)?(pre)?processor_)?config\.json"
    r"|(tokenizer|vocab|tekken|added_tokens|special_tokens_map|chat_template)\.json"
    r"|(tokenizer|spiece|sentencepiece\.bpe|tiktoken)\.model|(vocab|merges)\.txt"
    rf"|(chat_template|{TEMPLATES}/.+)\.jinja"
)
"""With `WEIGHTS`, what transformers loads from a folder."""
ADAPTER = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
"""It would be applied to a new model beside it."""
INNER = ("adapter/", "base/")
"""An export's subfolders that load by themselves."""
COMPARED_BYTES = 2**25


def replace_model(place: Place, draft: str, names: list[str]) -> None:
    """Moves the files `names` up from the folder `draft`."""
    for folder in INNER:
        if inside := [name.removeprefix(folder) for name in names if name.startswith(folder)]:
            _replace(place, draft, folder, inside)
    if not any(name.startswith("adapter/") for name in names):  # it would pass for the new model's
        there = set(place.files("adapter"))
        for name in there & {f"adapter/{name}" for name in ADAPTER}:
            place.move(name, _aside(name, there))
    _replace(place, draft, "", [name for name in names if not name.startswith(INNER)])


def _replace(place: Place, draft: str, at: str, names: list[str]) -> None:
    folders = {"", TEMPLATES, *(name.rpartition("/")[0] for name in names)}
    found = (name for folder in folders for name in place.files((at + folder).rstrip("/")))
    there = {name.removeprefix(at) for name in found}
    # Only like replaces like: a model beside a new adapter may be the one that the adapter needs.
    holds_a_model = any(map(WEIGHTS.fullmatch, there))
    is_adapter = ADAPTER_CONFIG in names
    replaces = (ADAPTER_CONFIG in there and not holds_a_model) if is_adapter else holds_a_model
    own = ADAPTER if is_adapter else ()
    # Without a config nothing loads, so it goes first and comes last.
    for name in sorted(there, key=lambda name: name not in (CONFIG, ADAPTER_CONFIG)):
        is_loaded = WEIGHTS.fullmatch(name) or SETTINGS.fullmatch(name) or name in own
        is_new, path = name in names, at + name
        if (is_loaded and replaces) or (is_new and _is_same(place, path, f"{draft}/{path}")):
            place.remove(path)
        elif is_loaded or is_new or name == ADAPTER_CONFIG:
            place.move(path, at + _aside(name, there))
    for name in sorted(names, key=lambda name: name in (CONFIG, ADAPTER_CONFIG)):
        place.move(f"{draft}/{at}{name}", at + name)


def _aside(name: str, there: set[str]) -> str:
    choices = (f"{name}.earlier{number or ''}" for number in count())
    return next(aside for aside in choices if aside not in there)


def _is_same(place: Place, name: str, other: str) -> bool:
    content = place.read(name, COMPARED_BYTES)
    return len(content) < COMPARED_BYTES and content == place.read(other, COMPARED_BYTES)
