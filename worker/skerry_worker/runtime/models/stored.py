"""The tensors in a model's files, and which of the model's own each one becomes."""

import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from skerry_worker.corpus.files.model_folder import WEIGHTS, weight_files
from skerry_worker.errors import InputError
from skerry_worker.runtime.private.transformers_calls import (
    conversion_rules,
    loaded_as,
    natural_order,
)


class Stored(NamedTuple):
    dtype: str
    """As safetensors spells it, such as `BF16`."""
    shape: list[int]
    file: Path
    start: int
    size: int
    """In bytes, like `start`."""


class Target(NamedTuple):
    name: str
    """In the model. Of several that one stored tensor is split into, the first."""
    pattern: str | None
    """What made transformers fuse, split or transpose it. None if it is loaded as it is."""


def stored_tensors(folder: Path) -> dict[str, Stored]:
    """From the files' headers. Like transformers, it takes a single file before an index."""
    is_single = (folder / WEIGHTS).is_file()
    names = [WEIGHTS] if is_single else weight_files(folder, str(folder), "model.name")
    return {key: stored for name in names for key, stored in _header(folder / name).items()}


def _header(path: Path) -> dict[str, Stored]:
    try:
        with safe_open(path, "pt"), path.open("rb") as file:  # the first checks what is read here
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            origin = file.tell()
    except (OSError, SafetensorError) as error:
        raise InputError("model.name", f"{path.name} cannot be read: {error}") from error
    header.pop("__metadata__", None)
    return {
        key: Stored(entry["dtype"], entry["shape"], path, origin + start, stop - start)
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
        for key, target in self.targets.items():
            if target.pattern is None:
                self._keys[id(self._state[target.name])].append(key)

    def keys_of(self, name: str) -> list[str]:
        """Those that hold it as it is. A tied matrix may be under either of its names, or both."""
        return self._keys[id(self._state[name])]

    def target(self, key: str) -> Target:
        name, pattern = loaded_as(key, self._rules, self._prefix, self._state)
        is_misnamed = name not in self._state and key in self._state
        return Target(key, None) if is_misnamed else Target(name, pattern)
