"""Which tensors an export holds: the source's own, under its names and in its layouts."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from skerry_worker.errors import InputError
from skerry_worker.runtime.export.config import source_config
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.stored import Destination, StoredNames, layer_of, stored_tensors
from skerry_worker.runtime.models.tensor_files import Stored
from skerry_worker.runtime.private.transformers_calls import as_stored, kept_in_fp32, natural_order


@dataclass
class Unit:
    """Tensors of the model that are turned into tensors of the files together."""

    names: list[str]
    keys: dict[str, str]
    """For each key in the files: one of `names`, or what `as_stored` makes of them."""
    tensors: dict[str, Tensor]
    """By key, on the meta device."""
    is_converted: bool = False

    @property
    def is_fp32(self) -> bool:
        return any(tensor.dtype == torch.float32 for tensor in self.tensors.values())


@dataclass
class Contents:
    units: list[Unit] = field(default_factory=list)
    copied: dict[str, Stored] = field(default_factory=dict)
    """What no training touched, which goes from file to file."""
    rules: list[Any] | None = None
    """Those by which transformers renamed and converted the source's tensors."""


def contents(
    blueprint: Blueprint, trained: set[str], merged: set[str], dtype: torch.dtype
) -> Contents:
    """Of a job in `dtype`, which `trained` some parameters, or has `merged` an adapter in."""
    skeleton = blueprint.outline if dtype == torch.float32 else blueprint.skeleton(dtype=dtype)
    state = _typed_state(skeleton, dtype)
    if (folder := blueprint.folder(weights=True)) is None:
        names = [n for n in state if n in trained or n not in skeleton.all_tied_weights_keys]
        return Contents(_converted(skeleton, state, names, None, layer_of))

    stored = stored_tensors(folder)
    source = StoredNames(skeleton, stored)
    found = Contents(rules=source.rules_used)
    changed = trained | merged | blueprint.token_tables.keys()
    for name in sorted(changed):
        # transformers unties a matrix that the files hold twice with different values.
        owners = {key: source.targets[key].name for key in source.keys_of(name)}
        if keys := [key for key, owner in owners.items() if owner == name or owner not in changed]:
            tensors = dict.fromkeys(keys, state[name])
            found.units.append(Unit([name], dict.fromkeys(keys, name), tensors))
    written = {key for unit in found.units for key in unit.keys}

    remade = {source.unit_of(name) for name in changed if not source.keys_of(name)}
    waiting: dict[Destination, list[str]] = defaultdict(list)
    for key, target in source.targets.items():
        if target.pattern and source.unit_of(target.name) in remade:
            waiting[target].append(key)
            written.add(key)
    names = [name for name in state if source.unit_of(name) in remade and not source.keys_of(name)]
    for unit in _converted(skeleton, state, names, found.rules, source.unit_of):
        # The way back through the rules may end at another spelling, such as one with a prefix.
        keys = [(waiting[source.target(made)] or [made]).pop(0) for made in unit.keys]
        unit.tensors = dict(zip(keys, unit.tensors.values(), strict=True))
        unit.keys = dict(zip(keys, unit.keys.values(), strict=True))
        found.units.append(unit)

    exact = _stored_in_fp32(stored)
    wide = {key for key, tensor in stored.items() if tensor.dtype == "F32"}
    for unit in found.units:
        kept = wide if trained.isdisjoint(unit.names) else exact  # what was frozen loses no bit
        unit.tensors |= {key: unit.tensors[key].float() for key in kept & unit.keys.keys()}
    left_out = written | _cut_off(blueprint, stored.keys() - source.targets.keys())
    found.copied = {key: t.exported_in(dtype) for key, t in stored.items() if key not in left_out}
    return found


def _converted(
    skeleton: Any,
    state: dict[str, Tensor],
    names: list[str],
    rules: list[Any] | None,
    unit_of: Callable[[str], str],
) -> list[Unit]:
    """A tensor that is only renamed is a unit. The others are grouped by `unit_of`."""
    made = as_stored(skeleton, {name: state[name] for name in names}, rules)
    same = {id(tensor): key for key, tensor in made.items()}
    units, layers = [], defaultdict(list)
    for name in names:
        if key := same.get(id(state[name])):
            units.append(Unit([name], {key: name}, {key: state[name]}))
        else:
            layers[unit_of(name)].append(name)
    for together in layers.values():
        made = as_stored(skeleton, {name: state[name] for name in together}, rules)
        keys = sorted(made, key=natural_order)
        units.append(Unit(together, {k: k for k in keys}, {k: made[k] for k in keys}, True))
    return units


def _typed_state(skeleton: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    """In the types that transformers gives a model of `dtype`: a router, say, may stay fp32."""
    exact = [re.compile(glob.replace("*", ".*")) for glob in kept_in_fp32(skeleton, dtype)]
    return {
        name: tensor.float() if any(pattern.search(name) for pattern in exact) else tensor
        for name, tensor in skeleton.state_dict().items()
    }


def _stored_in_fp32(stored: dict[str, Stored]) -> set[str]:
    """The tensors that a narrower source holds in fp32, which its makers did for a reason."""
    elements: Counter[str] = Counter()
    for tensor in stored.values():
        elements[tensor.dtype] += prod(tensor.shape)
    if elements["F32"] > elements["BF16"] + elements["F16"]:
        return set()
    return {key for key, tensor in stored.items() if tensor.dtype == "F32"}


def _cut_off(blueprint: Blueprint, unused: set[str]) -> set[str]:
    """Those that the model would use but for `model.config`, such as its former last layers."""
    if unused and blueprint.spec.config and (config := source_config(blueprint)):
        with suppress(InputError):  # the overrides may be what makes it a model
            return set(StoredNames(replace(blueprint, config=config).skeleton(), unused).targets)
    return set()
