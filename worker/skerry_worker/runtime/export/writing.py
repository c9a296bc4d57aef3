"""Writes safetensors files from tensors that are made only as they are needed."""

import json
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from skerry_worker.corpus.files.model_folder import WEIGHTS, WEIGHTS_INDEX
from skerry_worker.runtime.comm.control import ControlGroup
from skerry_worker.runtime.devices import return_freed_memory
from skerry_worker.runtime.private.transformers_calls import SAFETENSORS_TYPES

LARGEST_FILE = 4 * 2**30

Publish = Callable[[str], AbstractContextManager[Path]]
"""A file's name in the export, to the local path at which to write it."""


class Entry(NamedTuple):
    dtype: str
    shape: list[int]
    size: int

    @property
    def itemsize(self) -> float:
        return self.size / (prod(self.shape) or 1)


class Part(NamedTuple):
    """Tensors that go into one file."""

    entries: dict[str, Entry]
    chunks: Iterable[tuple[str, Any]]
    """Keys with their bytes, which are made only as they are asked for."""


def entry_of(tensor: Tensor) -> Entry:
    return Entry(SAFETENSORS_TYPES[tensor.dtype], list(tensor.shape), tensor.nbytes)


def write_parts(parts: list[Part], pipeline: ControlGroup, publish: Publish) -> None:
    """Each stage's writer calls this, with its own."""
    files: list[list[Part]] = []
    room = 0
    for part in parts:
        size = sum(entry.size for entry in part.entries.values())
        if size > room or not files:
            files.append([])
            room = LARGEST_FILE
        files[-1].append(part)
        room -= size
    mine = [{key: entry for part in file for key, entry in part.entries.items()} for file in files]
    stages = pipeline.gather_objects(mine)
    every = [file for stage in stages for file in stage]
    names = [f"model-{n + 1:05}-of-{len(every):05}.safetensors" for n in range(len(every))]
    names = names if len(names) > 1 else [WEIGHTS]
    for number, file in enumerate(files, start=sum(map(len, stages[: pipeline.index]))):
        with publish(names[number]) as path:
            write_file(path, every[number], (chunk for part in file for chunk in part.chunks))
    if pipeline.index == 0 and len(names) > 1:
        index = {
            "metadata": {"total_size": sum(e.size for file in every for e in file.values())},
            "weight_map": {k: name for name, file in zip(names, every, strict=True) for k in file},
        }
        with publish(WEIGHTS_INDEX) as path:
            path.write_text(json.dumps(index, indent=2))


def write_file(path: Path, entries: dict[str, Entry], chunks: Iterable[tuple[str, Any]]) -> None:
    """safetensors' own writer wants a whole file in memory, and hides a full disk's `OSError`."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    places, end = {}, 0
    # The widest types go first, so that each tensor is aligned.
    for key, (dtype, shape, size) in sorted(entries.items(), key=lambda item: -item[1].itemsize):
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        places[key], end = end, end + size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        origin = file.write(len(text).to_bytes(8, "little") + text)
        for key, chunk in chunks:
            file.seek(origin + places[key])
            places[key] += (size := file.write(chunk))
            del chunk  # before the next is made
            return_freed_memory(size // 4)
