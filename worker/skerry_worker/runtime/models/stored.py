"""The tensors in a model's files, and which of the model's own each one becomes."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from skerry_worker.corpus.files.model_folder import WEIGHTS, weight_files
from skerry_worker.runtime.models.quantized import dequantized, quantization_of
from skerry_worker.runtime.models.tensor_files import Stored, read_header
from skerry_worker.runtime.private.transformers_calls import (
    conversion_rules,
    converter_of,
    is_ignored_on_load,
    loaded_as,
    natural_order,
)


class Destination(NamedTuple):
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
    found = {key: stored for name in names for key, stored in read_header(folder / name).items()}
    return dequantized(found, quantization_of(folder))


class StoredNames:
    """Follows the renaming and fusing that transformers does when it loads these keys."""

    def __init__(self, skeleton: Any, keys: Iterable[str]) -> None:
        self._prefix, self._state = skeleton.base_model_prefix, skeleton.state_dict(keep_vars=True)
        self._rules = conversion_rules(skeleton)
        targets = {key: self.target(key) for key in sorted(keys, key=natural_order)}
        self.targets = {key: to for key, to in targets.items() if to.name in self._state}
        """Of the keys that the model has a use for."""
        left = (to.name for key, to in targets.items() if key not in self.targets)
        self.unexpected = [name for name in left if not is_ignored_on_load(skeleton, name)]
        """The other keys, as renamed, but for those that the model knows to be needless."""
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

    def target(self, key: str) -> Destination:
        name, pattern = loaded_as(key, self._rules, self._prefix, self._state)
        is_misnamed = name not in self._state and key in self._state
        return Destination(key, None) if is_misnamed else Destination(name, pattern)
