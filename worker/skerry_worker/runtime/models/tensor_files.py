"""Reads a safetensors file a tensor, or a part of one, at a time."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from skerry.rules.ranges import width
from skerry_worker.errors import InputError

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

    def exported_in(self, dtype: torch.dtype) -> "Stored":
        """As it goes, untrained, into the export of a job in `dtype`."""
        return self

    def chunks(self) -> Iterator[Any]:
        """Its bytes."""
        with self.file.open("rb") as file:
            file.seek(self.start)
            for done in range(0, self.size, CHUNK_BYTES):
                yield file.read(min(CHUNK_BYTES, self.size - done))


def raw(tensor: Tensor) -> Any:
    """Its bytes, as a file holds them."""
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def in_full(index: Index, shape: list[int]) -> Index:
    """With both ends, for each dimension."""
    runs = (*index, *[slice(None)] * (len(shape) - len(index)))
    return tuple(slice(*run.indices(size)[:2]) for run, size in zip(runs, shape, strict=True))


def by_expert(one: Callable[[int], Tensor], index: Index, shape: list[int]) -> Tensor:
    """A part of a stack of experts, in fp32, with only `one` of them whole at a time."""
    experts, *inside = index = in_full(index, shape)
    part = torch.empty([width(run) for run in index])
    for place, number in enumerate(range(experts.start, experts.stop)):
        part[place] = one(number)[*inside]
    return part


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
