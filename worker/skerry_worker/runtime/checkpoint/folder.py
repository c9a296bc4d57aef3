"""One checkpoint's files. docs/checkpoints.md describes the format."""

import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from skerry import storage
from skerry.events import StepEvent
from skerry.rules.ranges import overlap, shifted, width
from skerry_worker.errors import InputError

VERSION = 1
INDEX = "index.json"
COMMITTED = "COMMITTED"
NAME = re.compile(r"attempt-(\d+)-step-(\d+)(-rescue)?")


class Box(NamedTuple):
    """A place in a whole tensor, seen as a matrix: its first dimension by all the others."""

    rows: slice
    columns: slice

    @property
    def shape(self) -> tuple[int, int]:
        return width(self.rows), width(self.columns)

    def meet(self, other: "Box") -> "Box | None":
        common = Box(overlap(self.rows, other.rows), overlap(self.columns, other.columns))
        return common if all(common.shape) else None

    def within(self, outer: "Box") -> tuple[slice, slice]:
        """As an index into a tensor that holds `outer`."""
        return shifted(self.rows, -outer.rows.start), shifted(self.columns, -outer.columns.start)


class Entry(BaseModel):
    """Where a record is stored."""

    file: str
    key: str
    box: tuple[int, int, int, int]
    """Top, bottom, left and right."""
    crc32: int

    @property
    def place(self) -> Box:
        return Box(slice(*self.box[:2]), slice(*self.box[2:]))


class Position(BaseModel):
    """How far the job had come."""

    step: int
    updates: int
    """Steps that were not skipped."""
    recent: list[StepEvent]


class Index(Position):
    """Of one rank's part, or of all."""

    tensors: dict[str, list[Entry]]


Record = tuple[str, Box, Tensor]
"""A tensor's name, a place in it, and [master, first moment, second moment] there."""
Reader = Callable[[Entry], Tensor]
"""An entry of the index to its record's values, checked."""


class DamageError(Exception):
    """What was stored cannot be read back. Storage that does not answer is not that."""


class IncompleteError(DamageError):
    """Some rank never wrote its part."""


@dataclass(frozen=True, order=True)
class Folder:
    """Named by attempt too, so that what a failed save left is never mixed with a new one."""

    attempt: int
    step: int
    is_rescue: bool
    root: str

    @classmethod
    def all_in(cls, root: str) -> list["Folder"]:
        """The last written first."""
        matches = filter(None, map(NAME.fullmatch, storage.names(root)))
        return sorted((cls(int(m[1]), int(m[2]), bool(m[3]), root) for m in matches), reverse=True)

    @property
    def name(self) -> str:
        return f"attempt-{self.attempt:04}-step-{self.step:08}{'-rescue' * self.is_rescue}"

    def uri(self, *file: str) -> str:
        return storage.join(self.root, self.name, *file)

    def write_part(self, rank: int, records: list[Record], position: Position) -> None:
        file = f"rank-{rank:05}.safetensors"
        tensors: dict[str, list[Entry]] = {}
        for key, (name, box, values) in enumerate(records):
            place = box.rows.start, box.rows.stop, box.columns.start, box.columns.stop
            entry = Entry(file=file, key=str(key), box=place, crc32=_checksum(values))
            tensors.setdefault(name, []).append(entry)
        with storage.publish(self.uri(file)) as path:
            save_file({str(key): record[2] for key, record in enumerate(records)}, path)
        self._write_json(f"rank-{rank:05}.json", Index(**dict(position), tensors=tensors))

    def merged_index(self) -> Index:
        """Of the parts that are there."""
        names = [
            name for name in storage.names(self.uri()) if re.fullmatch(r"rank-\d+\.json", name)
        ]
        if not names:
            raise IncompleteError("it holds no rank's part")
        parts = [self._read_json(name) for name in names]
        tensors: dict[str, list[Entry]] = {}
        for part in parts:
            for name, entries in part.tensors.items():
                tensors.setdefault(name, []).extend(entries)
        return parts[0].model_copy(update={"tensors": tensors})

    def read_index(self) -> Index:
        return self._read_json(INDEX)

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        with ExitStack() as borrowed:
            local = cache(lambda name: borrowed.enter_context(storage.borrow(self.uri(name))))

            def read(entry: Entry) -> Tensor:
                try:
                    with safe_open(local(entry.file), "pt") as file:
                        values = file.get_tensor(entry.key)
                except (FileNotFoundError, SafetensorError) as error:
                    raise DamageError(f"{entry.file} is missing or cut short") from error
                if _checksum(values) != entry.crc32:
                    raise DamageError(f"{entry.file} fails its checksum")
                return values

            yield read

    def is_committed(self) -> bool:
        return storage.exists(self.uri(COMMITTED))

    def commit(self) -> None:
        self._write_json(INDEX, self.merged_index())  # so that readers need only one list
        with storage.publish(self.uri(COMMITTED)) as path:
            path.write_text(f"{self.step}\n")

    def remove(self) -> None:
        storage.remove(self.uri(COMMITTED))  # first, or a crash here would look like damage
        storage.remove(self.uri())

    def _write_json(self, file: str, index: Index) -> None:
        body = index.model_dump(exclude_unset=True)
        with storage.publish(self.uri(file)) as path:
            path.write_text(json.dumps({"version": VERSION, "crc32": _digest(body), "body": body}))

    def _read_json(self, file: str) -> Index:
        try:
            with storage.borrow(self.uri(file)) as path:
                stored = json.loads(path.read_bytes())
            version, checksum, body = int(stored["version"]), stored["crc32"], stored["body"]
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise DamageError(f"{file} is missing or unreadable") from error
        if version > VERSION:
            message = (
                f"{self.uri()} has format {version}, from a newer Skerry. Upgrade the workers."
            )
            raise InputError("checkpoint", message)
        if checksum != _digest(body):
            raise DamageError(f"{file} fails its checksum")
        return Index.model_validate(body)


def _checksum(values: Tensor) -> int:
    return zlib.crc32(values.numpy().data)


def _digest(body: object) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())
