"""Where a model's first values come from: its files, or a seeded draw."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from skerry.rules.ranges import overlap, shifted, width
from skerry_worker.errors import InputError
from skerry_worker.runtime.devices import return_freed_memory
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.pieces import Piece
from skerry_worker.runtime.models.stored import StoredNames, layer_of, stored_tensors
from skerry_worker.runtime.models.tensor_files import Index, by_expert, in_full
from skerry_worker.runtime.private import torch_calls
from skerry_worker.runtime.private.transformers_calls import as_loaded, initialize, stacks_experts

ROWS_AT_ONCE = 2**10


def derive_seed(*parts: object) -> int:
    """32 bits, which is all of a seed that the CPU's generator uses."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def first_weights(blueprint: Blueprint, seed: int) -> "WeightSource":
    skeleton = blueprint.outline
    if folder := blueprint.folder(weights=True):
        blueprint.check_files(skeleton, weights=True)
        return StoredWeights(folder, skeleton, blueprint)
    return DrawnWeights(skeleton, seed) if blueprint.family else BuiltWeights(blueprint, seed)


class WeightSource:
    """Parameters and stored buffers, by their names in the model. Floats come in fp32."""

    def read(self, piece: Piece) -> Tensor:
        return_freed_memory(piece.whole_shape.numel())
        return self.part(piece.name, piece.index)

    def whole(self, name: str) -> Tensor:
        return self.part(name, ())

    def part(self, name: str, index: Index) -> Tensor:
        raise NotImplementedError


class StoredWeights(WeightSource):
    """Reads only what is asked for. A tensor that transformers converts is read whole, unless
    that only stacks experts."""

    def __init__(self, folder: Path, skeleton: Any, blueprint: Blueprint) -> None:
        self.skeleton, self.blueprint = skeleton, blueprint
        self.stored = stored_tensors(folder)
        self.names = StoredNames(skeleton, self.stored)
        self._shapes = {name: list(t.shape) for name, t in skeleton.state_dict().items()}

    def part(self, name: str, index: Index) -> Tensor:
        shape = self._shapes[name]
        index = in_full(index, shape)
        is_table = name in self.blueprint.stored_rows
        value = self._grown(name, index) if is_table else self._read(name, shape, index)
        return value.float() if value.is_floating_point() else value

    def _grown(self, name: str, index: Index) -> Tensor:
        """New tokens start from the mean of the others, so at first the model gives each of them
        no more than an ordinary token's chance."""
        (dim, count), new = self.blueprint.stored_rows[name], self.blueprint.new_tokens
        shape = self._shapes[name].copy()
        shape[dim] = count

        def rows(run: slice) -> Tensor:
            return self._read(name, shape, (*index[:dim], run, *index[dim + 1 :])).movedim(dim, 0)

        asked = index[dim]
        old = rows(overlap(slice(min(asked.start, shape[dim]), asked.stop), slice(0, shape[dim])))
        value = old.new_empty(width(asked), *old.shape[1:])
        value[: len(old)] = old
        if width(fresh := overlap(asked, slice(new.start, new.stop))):
            starts = range(0, new.start, ROWS_AT_ONCE)
            runs = (slice(at, min(at + ROWS_AT_ONCE, new.start)) for at in starts)
            total = sum(rows(run).double().sum(0) for run in runs)
            value[shifted(fresh, -asked.start)] = total / new.start
        return value.movedim(0, dim)

    def _read(self, name: str, shape: list[int], index: Index) -> Tensor:
        if not (keys := self.names.keys_of(name)):
            return self._converted(name, shape, index)
        for key in keys:
            _check_shape(key, self.stored[key].shape, shape)
        first, *others = (self.stored[key].read(index) for key in keys)
        if not all(map(first.equal, others)):
            message = "the model's files hold an output layer of its own. Write false."
            raise InputError("model.config.tie_word_embeddings", message)
        return first

    def _converted(self, name: str, shape: list[int], index: Index) -> Tensor:
        for first, (rule, _) in self.names.conversions.items():
            if first == name and stacks_experts(rule):
                return self._experts(name, shape, index)
            if self.names.unit_of(first) == self.names.unit_of(name):
                made = self._convert(first, slice(None))
                if name in made:
                    _check_shape(name, list(made[name].shape), shape)
                    return made[name][index]
        raise InputError("model.name", f"the model's files have no {name}.")

    def _experts(self, name: str, shape: list[int], index: Index) -> Tensor:
        for keys in self.names.conversions[name].keys.values():
            _check_shape(name, [len(keys), *shape[1:]], shape)

        def expert(number: int) -> Tensor:
            stack = self._convert(name, slice(number, number + 1))[name]
            _check_shape(name, [shape[0], *stack.shape[1:]], shape)
            return stack[0]

        return by_expert(expert, index, shape)

    def _convert(self, name: str, some: slice) -> dict[str, Tensor]:
        rule, keys = self.names.conversions[name]
        read = {pattern: [self.stored[k].read() for k in keys[pattern][some]] for pattern in keys}
        return as_loaded(self.skeleton, name, rule, read)


def _check_shape(key: str, found: list[int], wanted: list[int]) -> None:
    if found != wanted:
        message = (
            f"{key} is {found} in the model's files, but the config makes it {wanted}. "
            "Keep the sizes, or remove model.name."
        )
        raise InputError("model.config", message)


class DrawnWeights(WeightSource):
    """The model's own initialization, seeded module by module and expert by expert, so that no
    layout changes it."""

    def __init__(self, skeleton: Any, seed: int) -> None:
        self.skeleton, self.seed = skeleton, seed
        self._held: tuple[str, dict[str, Tensor]] | None = None

    def part(self, name: str, index: Index) -> Tensor:
        owner, _, last = name.rpartition(".")
        if _is_experts(module := self.skeleton.get_submodule(owner)):
            shape = list(getattr(module, last).shape)
            return by_expert(lambda number: self._draw(owner, number)[last][0], index, shape)
        if layer := layer_of(name):  # a layer's attention or MLP may set its children anew
            owner = ".".join(owner.split(".")[: layer.count(".") + 1])
        if self._held is None or self._held[0] != owner:
            self._held = None
            self._held = owner, self._draw(owner)
        return self._held[1][name.removeprefix(f"{owner}.")][index]

    def _draw(self, owner: str, *expert: int) -> dict[str, Tensor]:
        module = _with_memory(self.skeleton.get_submodule(owner))
        torch.default_generator.manual_seed(derive_seed(self.seed, owner, *expert))
        with torch.no_grad():
            return dict(initialize(self.skeleton, owner, module).state_dict())


def _with_memory(module: nn.Module) -> nn.Module:
    """A copy on the CPU, without values. Of a layer's experts it holds one."""
    copy, is_experts = torch_calls.shallow_copy(module), _is_experts(module)
    for name, child in module.named_children():
        setattr(copy, name, _with_memory(child))
    for name, parameter in module.named_parameters(recurse=False):
        shape = (1, *parameter.shape[1:]) if is_experts else parameter.shape
        setattr(copy, name, nn.Parameter(torch.empty(shape, dtype=parameter.dtype)))
    for name, buffer in module.named_buffers(recurse=False):
        setattr(copy, name, torch.empty(buffer.shape, dtype=buffer.dtype))
    return copy


def _is_experts(module: nn.Module) -> bool:
    own = list(module.parameters(recurse=False))
    return type(module).__name__.endswith("Experts") and any(p.ndim == 3 for p in own)


class BuiltWeights(WeightSource):
    """An unlisted family may set any weight anywhere, so only building it whole tells them."""

    def __init__(self, blueprint: Blueprint, seed: int) -> None:
        self.blueprint, self.seed = blueprint, seed

    @cached_property
    def model(self) -> Any:
        torch.default_generator.manual_seed(derive_seed(self.seed))
        return self.blueprint.instantiate()

    def part(self, name: str, index: Index) -> Tensor:
        return self.model.get_parameter_or_buffer(name).detach()[index]
