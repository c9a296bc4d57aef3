"""One checkpoint's files. docs/checkpoints.md describes the format."""

import json
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from skerry import storage
from skerry.events import EvalEvent, SampleEvent, StepEvent
from skerry.rules.checkpoints import COMMITTED, listed_in
from skerry.rules.ranges import overlap, shifted, width
from skerry_worker.errors import InputError

VERSION = 3
INDEX = "index.json"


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


class Stored(BaseModel):
    """Where a tensor is stored."""

    file: str
    key: str
    crc32: int
    step: int | None = None
    """Of the rescue that has the file, if that is another one. Such an index is never written."""


class Entry(Stored):
    """Of a record."""

    box: tuple[int, int, int, int]
    """Top, bottom, left and right."""
    cohort: int = 0

    @property
    def place(self) -> Box:
        return Box(slice(*self.box[:2]), slice(*self.box[2:]))


Tallies = list[tuple[int, list[float]]]
"""A cohort's own totals, by step."""


class Progress(BaseModel):
    """How far one cohort had come."""

    cohort: int
    ranks: int
    share: float
    step: int
    updates: int
    in_flight: list[int]
    """The steps after which merges left that it has not applied."""
    tallies: Tallies
    """Of the recent steps, since the others' may not have reached it."""


class Apart(BaseModel):
    """Of blocks that train apart."""

    every: int
    since: int
    """The step after which they last had the same weights."""
    count: int
    """Of the job's cohorts. A rescue may lack some."""
    cohorts: list[Progress]

    def progress_of(self, cohort: int) -> Progress:
        return next(progress for progress in self.cohorts if progress.cohort == cohort)


class Position(BaseModel):
    """How far the job had come."""

    step: int
    updates: int
    """Steps that were not skipped."""
    recent: list[StepEvent]
    evaluations: list[EvalEvent] = []
    samples: list[SampleEvent] = []
    apart: Apart | None = None

    @property
    def lost_cohorts(self) -> int:
        return self.apart.count - len(self.apart.cohorts) if self.apart else 0


class Index(Position):
    """Of one rank's part, or of all."""

    tensors: dict[str, list[Entry]]
    outer: dict[str, list[Entry]] = {}
    layout: int | None = None
    """A checksum of all that must be the same for `carried` to have a meaning."""
    carried: dict[str, Stored] = {}
    """By RANK/NAME, or by a name alone if any rank may need it."""

    def stored(self) -> Iterator[Stored]:
        for entries in (*self.tensors.values(), *self.outer.values()):
            yield from entries
        yield from self.carried.values()


Record = tuple[str, Box, Tensor]
"""A tensor's name, a place in it, and a stack of values there."""


@dataclass
class Part:
    """What one rank writes."""

    layout: int
    cohort: int = 0
    records: list[Record] = field(default_factory=list)
    """Of [master, first moment, second moment]."""
    outer: list[Record] = field(default_factory=list)
    """Of [outer weights, outer momentum]."""
    carried: dict[str, Tensor] = field(default_factory=dict)

    def clear(self) -> None:
        self.records, self.outer, self.carried = [], [], {}


Reader = Callable[[Stored], Tensor]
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
        return [cls(each.attempt, each.step, each.is_rescue, root) for each in listed_in(root)]

    @property
    def name(self) -> str:
        return f"attempt-{self.attempt:04}-step-{self.step:08}{'-rescue' * self.is_rescue}"

    def uri(self, *file: str) -> str:
        return storage.join(self.root, self.name, *file)

    def write_part(self, rank: int, part: Part, position: Position) -> None:
        file = f"rank-{rank:05}.safetensors"
        contents: dict[str, Tensor] = {}

        def stored(values: Tensor) -> Stored:
            contents[key := str(len(contents))] = values
            return Stored(file=file, key=key, crc32=_checksum(values))

        def listed(records: list[Record]) -> dict[str, list[Entry]]:
            found: dict[str, list[Entry]] = {}
            for name, box, values in records:
                place = box.rows.start, box.rows.stop, box.columns.start, box.columns.stop
                entry = Entry(
                    **stored(values).model_dump(exclude_unset=True), box=place, cohort=part.cohort
                )
                found.setdefault(name, []).append(entry)
            return found

        index = Index(
            **dict(position),
            tensors=listed(part.records),
            outer=listed(part.outer),
            layout=part.layout,
            carried={name: stored(values) for name, values in part.carried.items()},
        )
        with storage.publish(self.uri(file)) as path:
            save_file(contents, path)
        self._write_json(f"rank-{rank:05}.json", index)

    def merged_index(self, ranks: int | None = None) -> Index:
        """Of so many ranks' parts, or by default of those that are there."""
        if not (parts := self.read_parts(ranks)):
            raise IncompleteError("it holds no rank's part, or none of a whole block")
        whole, *others = parts
        if whole.apart and self.is_rescue:
            others += self._parts_behind()
        for part in others:
            for ours, theirs in (whole.tensors, part.tensors), (whole.outer, part.outer):
                for name, entries in theirs.items():
                    ours.setdefault(name, []).extend(entries)
            whole.carried.update(part.carried)
            if whole.apart and part.apart:
                known = {progress.cohort for progress in whole.apart.cohorts}
                whole.apart.cohorts += [p for p in part.apart.cohorts if p.cohort not in known]
        if whole.lost_cohorts and not self.is_rescue:
            raise IncompleteError("it lacks a block's part")
        return whole

    def read_index(self) -> Index:
        return self._read_json(INDEX)

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        with ExitStack() as borrowed:
            local = cache(lambda uri: borrowed.enter_context(storage.borrow(uri)))

            def read(entry: Stored) -> Tensor:
                folder = self if entry.step is None else replace(self, step=entry.step)
                try:
                    with safe_open(local(folder.uri(entry.file)), "pt") as file:
                        values = file.get_tensor(entry.key)
                except (FileNotFoundError, SafetensorError) as error:
                    raise DamageError(f"{entry.file} is missing or cut short") from error
                if _checksum(values) != entry.crc32:
                    raise DamageError(f"{entry.file} fails its checksum")
                return values

            yield read

    def is_committed(self) -> bool:
        return storage.exists(self.uri(COMMITTED))

    def commit(self, index: Index) -> None:
        self._write_json(INDEX, index)  # so that readers need only one list
        with storage.publish(self.uri(COMMITTED)) as path:
            path.write_text(f"{self.step}\n")

    def remove(self) -> None:
        storage.remove(self.uri(COMMITTED))  # first, or a crash here would look like damage
        storage.remove(self.uri())

    def read_parts(self, ranks: int | None = None) -> list[Index]:
        """Of cohorts that were apart, only those that are whole."""
        if ranks:  # by name, since a listing can lack what another host has just written
            names = [f"rank-{rank:05}.json" for rank in range(ranks)]
        else:
            names = [n for n in storage.names(self.uri()) if re.fullmatch(r"rank-\d+\.json", n)]
        parts = list(map(self._read_json, names))
        if not parts or not parts[0].apart:
            return parts
        cohorts = defaultdict(list)
        for part in parts:
            for own in part.apart.cohorts if part.apart else ():
                cohorts[own.ranks, own.cohort, *own.in_flight].append(part)
        return [part for key, alike in cohorts.items() if len(alike) == key[0] for part in alike]

    def _parts_behind(self) -> Iterator[Index]:
        """Of cohorts that the failure stopped at earlier steps than this rescue's."""
        for other in Folder.all_in(self.root):
            if other.is_rescue and other.attempt == self.attempt and other.step < self.step:
                for part in (part for part in other.read_parts() if part.apart):
                    for stored in part.stored():
                        stored.step = other.step
                    yield part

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
    return zlib.crc32(values.view(-1).view(torch.uint8).numpy().data)


def _digest(body: object) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())
