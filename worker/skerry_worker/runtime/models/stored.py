"""The tensors in a model's files, and which of the model's own each one becomes."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from skerry_worker.corpus.files.model_folder import WEIGHTS, weight_files
from skerry_worker.errors import InputError
from skerry_worker.runtime.private.transformers_calls import (
    conversion_rules,
    converter_of,
    loaded_as,
    natural_order,
)

CHUNK_BYTES = 2**24

Index = tuple[slice, ...]


@dataclass(frozen=True)
class Stored:
    key: str
    dtype: str
    """As safetensors spells it, such as `BF16`."""
    shape: list[int]
    file: Path
    start: int
    size: int
    """In bytes, like `start`."""

    def read(self, index: Index = ()) -> Tensor:
        with safe_open(self.file, "pt") as file:  # anew, so that its pages are let go
            return file.get_slice(self.key)[index] if index else file.get_tensor(self.key)

    def chunks(self) -> Iterator[Any]:
        """Its bytes."""
        with self.file.open("rb") as file:
            file.seek(self.start)
            for done in range(0, self.size, CHUNK_BYTES):
                yield file.read(min(CHUNK_BYTES, self.size - done))


class Target(NamedTuple):
    name: str
    """In the model. Of several that one stored tensor is split into, the first."""
    pattern: str | None
    """What made transformers fuse, split or transpose it. None if it is loaded as it is."""


class Conversion(NamedTuple):
    rule: Any
    keys: dict[str, list[str]]
    """Those that go into it, by the rule's pattern that they match."""


def layer_of(name: str) -> str:
    return layer[0] if (layer := re.match(r".*?\.\d+\.", name)) else ""


def stored_tensors(folder: Path) -> dict[str, Stored]:
    """From the files' headers. Like transformers, it takes a single file before an index."""
    is_single = (folder / WEIGHTS).is_file()
    names = [WEIGHTS] if is_single else weight_files(folder, str(folder), "model.name")
    return {key: stored for name in names for key, stored in read_header(folder / name).items()}


def read_header(path: Path, field: str = "model.name") -> dict[str, Stored]:
    try:
        with safe_open(path, "pt"), path.open("rb") as file:  # the first checks what is read here
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            origin = file.tell()
    except (OSError, SafetensorError) as error:
        raise InputError(field, f"{path.name} cannot be read: {error}") from error
    header.pop("__metadata__", None)
    return {
        key: Stored(key, entry["dtype"], entry["shape"], path, origin + start, stop - start)
        for key, entry in header.items()
        for start, stop in [entry["data_offsets"]]
    }


class StoredNames:
    """Follows the renaming and fusing that transformers does when it loads these keys."""

    def __init__(self, skeleton: Any, keys: Iterable[str]) -> None:
        self._prefix, self._state = skeleton.base_model_prefix, skeleton.state_dict(keep_vars=True)
        self._rules = conversion_rules(skeleton)
        targets = {key: self.target(key) for key in sorted(keys, key=natural_order)}
        self.targets = {key: to for key, to in targets.items() if to.name in self._state}
        """Of the keys that the model has a use for."""
        self.rules_used = [rule for rule in self._rules if rule.was_used()]
        self._keys: dict[int, list[str]] = defaultdict(list)
        self.conversions: dict[str, Conversion] = {}
        """By their targets' names."""
        for key, (name, pattern) in self.targets.items():
            if pattern is None:
                self._keys[id(self._state[name])].append(key)
            else:
                new = Conversion(converter_of(pattern, self._rules), {})
                self.conversions.setdefault(name, new).keys.setdefault(pattern, []).append(key)

    def unit_of(self, name: str) -> str:
        """The same for converted tensors that may come from one rule."""
        made = self.conversions[name].rule.target_patterns if name in self.conversions else []
        return name if len(made) == 1 and "*" not in made[0] else layer_of(name)

    def keys_of(self, name: str) -> list[str]:
        """Those that hold it as it is. A tied matrix may be under either of its names, or both."""
        return self._keys[id(self._state[name])]

    def target(self, key: str) -> Target:
        name, pattern = loaded_as(key, self._rules, self._prefix, self._state)
        is_misnamed = name not in self._state and key in self._state
        return Target(key, None) if is_misnamed else Target(name, pattern)
