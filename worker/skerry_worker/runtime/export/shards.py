"""Writes a model's weights as safetensors files, with a tensor or a layer in memory at a time."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skerry.rules.ranges import width
from skerry_worker.corpus.files.model_folder import WEIGHTS, WEIGHTS_INDEX
from skerry_worker.runtime.comm.control import ControlGroup
from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.export.tensors import Contents, Unit, contents
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.pieces import Piece
from skerry_worker.runtime.models.stored import Stored
from skerry_worker.runtime.private.transformers_calls import SAFETENSORS_TYPES, as_stored
from skerry_worker.runtime.training.trainer import Trainer

LARGEST_FILE = 4 * 2**30
CHUNK_BYTES = 2**24

Publish = Callable[[str], AbstractContextManager[Path]]
"""A file's name in the export, to the local path at which to write it."""


class Entry(NamedTuple):
    dtype: str
    shape: list[int]
    size: int


class Part(NamedTuple):
    """Tensors that go into one file."""

    entries: dict[str, Entry]
    chunks: Iterable[tuple[str, Any]]
    """Keys with their bytes, which are made only as they are asked for."""


def write_weights(trainer: Trainer, blueprint: Blueprint, publish: Publish) -> None:
    """Every rank calls this. In one copy of the model, each stage's first rank writes its files."""
    mesh, dtype = trainer.mesh, trainer.parameters.dtype
    pieces: dict[str, list[Piece]] = defaultdict(list)
    for piece in trainer.parameters.trained:
        if piece.copies != "tied" or mesh.pipeline.index == 0:
            pieces[piece.name].append(piece)
    trained = {name for stage in mesh.pipeline.gather_objects(list(pieces)) for name in stage}
    # Rank 0 alone needs the source's files. It also holds every model that is not split.
    planned = contents(blueprint, trained, dtype) if mesh.rank == 0 else Contents()
    units = [
        unit
        for unit in mesh.world.from_first(lambda: planned.units)
        if unit.names[0] in pieces or (unit.names[0] not in trained and mesh.pipeline.index == 0)
    ]
    in_fp32 = {name for unit in units if unit.is_fp32 for name in unit.names if name in pieces}
    value = trainer.parameters.whole_values(in_fp32)
    if mesh.place.data or mesh.place.sequence:
        return

    runs = mesh.tensor.gather_objects({n: [p.run for p in same] for n, same in pieces.items()})
    if mesh.tensor.index > 0:
        for name in (name for unit in units for name in unit.names):
            for piece in filter(_is_split, pieces.get(name, ())):
                mesh.tensor.exchange([(0, value(piece).contiguous())], [], "export").wait()
        return

    untrained = trainer.model.module.state_dict() if mesh.rank == 0 else {}
    skeleton = blueprint.skeleton() if any(unit.is_converted for unit in units) else None

    def whole(name: str) -> Tensor:
        if name not in pieces:
            return untrained[name].cpu()
        return _assemble(pieces[name], value, [rank[name] for rank in runs], mesh.tensor)

    def chunks(unit: Unit) -> Iterator[tuple[str, Any]]:
        made = {name: whole(name) for name in unit.names}
        made = as_stored(skeleton, made, planned.rules) if unit.is_converted else made
        for key, name in unit.keys.items():
            flat = made[name].to(unit.tensors[key].dtype).contiguous().view(-1)
            yield key, flat.view(torch.uint8).numpy().data

    parts = [Part({k: _entry(t) for k, t in unit.tensors.items()}, chunks(unit)) for unit in units]
    copies = [
        Part({key: Entry(stored.dtype, stored.shape, stored.size)}, _copy(key, stored))
        for key, stored in planned.copied.items()
    ]
    try:
        _write_files(parts + copies, mesh.pipeline, publish)
    except OSError:
        for part in parts if mesh.tensor.size > 1 else ():
            deque(part.chunks, maxlen=0)  # the others of the group are still sending theirs
        raise


def _assemble(
    pieces: list[Piece],
    value: Callable[[Piece], Tensor],
    runs_by_rank: list[list[slice]],
    group: Group,
) -> Tensor:
    whole = torch.empty(pieces[0].whole_shape, dtype=value(pieces[0]).dtype)
    for number, piece in enumerate(pieces):
        whole[piece.index] = value(piece)
        for peer in range(1, group.size if _is_split(piece) else 0):
            run = runs_by_rank[peer][number]
            place = whole.narrow(piece.dim, run.start, width(run))
            received = value(piece).new_empty(place.shape)
            group.exchange([], [(peer, received)], "export").wait()
            place.copy_(received)
    return whole


def _is_split(piece: Piece) -> bool:
    return piece.copies in ("none", "tied")


def _entry(tensor: Tensor) -> Entry:
    return Entry(SAFETENSORS_TYPES[tensor.dtype], list(tensor.shape), tensor.nbytes)


def _copy(key: str, stored: Stored) -> Iterator[tuple[str, Any]]:
    with stored.file.open("rb") as file:
        file.seek(stored.start)
        for done in range(0, stored.size, CHUNK_BYTES):
            yield key, file.read(min(CHUNK_BYTES, stored.size - done))


def _write_files(parts: list[Part], pipeline: ControlGroup, publish: Publish) -> None:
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
            _write_file(path, every[number], (chunk for part in file for chunk in part.chunks))
    if pipeline.index == 0 and len(names) > 1:
        index = {
            "metadata": {"total_size": sum(e.size for file in every for e in file.values())},
            "weight_map": {k: name for name, file in zip(names, every, strict=True) for k in file},
        }
        with publish(WEIGHTS_INDEX) as path:
            path.write_text(json.dumps(index, indent=2))


def _write_file(path: Path, entries: dict[str, Entry], chunks: Iterable[tuple[str, Any]]) -> None:
    """safetensors' own writer wants a whole file in memory, and hides a full disk's `OSError`."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    places, end = {}, 0
    # The widest types go first, so that each tensor is aligned.
    for key in sorted(
        entries, key=lambda key: -entries[key].size / (prod(entries[key].shape) or 1)
    ):
        dtype, shape, size = entries[key]
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        places[key], end = end, end + size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        origin = file.write(len(text).to_bytes(8, "little") + text)
        for key, chunk in chunks:
            file.seek(origin + places[key])
            places[key] += file.write(chunk)
            del chunk  # before the next is made
