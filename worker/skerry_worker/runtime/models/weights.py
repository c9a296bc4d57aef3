"""Where a split model's first values come from. Neither source holds more than one module."""

import copy
import hashlib
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from skerry_worker.errors import InputError
from skerry_worker.runtime.models.families import Family
from skerry_worker.runtime.models.pieces import Piece
from skerry_worker.runtime.models.stored import StoredNames, stored_tensors
from skerry_worker.runtime.private.transformers_calls import initialize


def derive_seed(*parts: object) -> int:
    """32 bits, which is all of a seed that the CPU's generator uses."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def is_stored_in_bf16(folder: Path) -> bool:
    """By the files themselves, since a config's `dtype` is often not theirs."""
    return {t.dtype for t in stored_tensors(folder).values() if "F" in t.dtype} == {"BF16"}


class StoredWeights:
    """Reads only the piece's own run from safetensors files."""

    def __init__(self, folder: Path, skeleton: Any) -> None:
        self.stored = stored_tensors(folder)
        self.names = StoredNames(skeleton, self.stored)

    def read(self, piece: Piece) -> Tensor:
        if not (keys := self.names.keys_of(piece.name)):
            raise InputError("model.name", f"the model's files have no {piece.name}.")
        first, *others = (self._read(key, piece) for key in keys)
        if not all(map(first.equal, others)):
            message = "the model's files hold an output layer of its own. Write false."
            raise InputError("model.config.tie_word_embeddings", message)
        return first

    def _read(self, key: str, piece: Piece) -> Tensor:
        stored = self.stored[key]
        if stored.shape != list(piece.whole_shape):
            message = (
                f"{key} is {stored.shape} in the model's files, but the config makes it "
                f"{list(piece.whole_shape)}. Keep the sizes, or remove model.name."
            )
            raise InputError("model.config", message)
        with safe_open(stored.file, "pt") as file:  # anew, so that its pages are let go
            return file.get_slice(key)[piece.index].float()


class DrawnWeights:
    """The model's own initialization, seeded module by module so that no layout changes it."""

    def __init__(self, skeleton: Any, family: Family, seed: int) -> None:
        self.skeleton, self.seed = skeleton, seed
        self._layers = f"{skeleton.base_model_prefix}.{family.layers}."
        self._held: tuple[str, Any] | None = None

    def read(self, piece: Piece) -> Tensor:
        return self.whole(piece.name)[piece.index]

    def whole(self, name: str) -> Tensor:
        owner = name.rpartition(".")[0]
        if name.startswith(self._layers):  # a layer's attention or MLP may set its children anew
            owner = ".".join(owner.split(".")[:4])
        if self._held is None or self._held[0] != owner:
            self._held = None
            module = copy.deepcopy(self.skeleton.get_submodule(owner)).to_empty(device="cpu")
            torch.default_generator.manual_seed(derive_seed(self.seed, owner))
            with torch.no_grad():
                self._held = owner, initialize(self.skeleton, module)
        return self._held[1].get_parameter(name.removeprefix(f"{owner}.")).detach()
