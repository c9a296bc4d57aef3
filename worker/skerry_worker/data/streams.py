"""A job's data as streams of samples: one to evaluate on, and one for each weight to train on."""

import re
from dataclasses import asdict, dataclass, replace
from itertools import takewhile
from typing import Any, Self

from skerry_worker.data.packing import Counts
from skerry_worker.data.reading import Notes, Source
from skerry_worker.data.sources import NO_COLUMNS, Entry, entries_of, find_sources, name_of
from skerry_worker.errors import InputError

TRAINING = re.compile(r"(?<![a-z])train(?![a-z])")
HELD_OUT = re.compile(r"(?<![a-z])(test|validation|valid)(?![a-z])")


@dataclass
class Stream:
    """Files that are packed together."""

    field: str
    name: str
    weight: float
    sources: list[Source]
    cautions: list[str]

    @classmethod
    def of(cls, entries: list[Entry], storage: str, field: str) -> Self:
        sources = find_sources(entries, storage, field)
        cautions = _mixed_splits(sources) if len(entries) == 1 else []
        name = name_of(entries, [source.name for source in sources])
        return cls(field, name, entries[0]["weight"] or 1.0, sources, cautions)

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        return replace(cls(**plain), sources=[Source(**source) for source in plain["sources"]])

    def plain(self) -> dict[str, Any]:
        return asdict(self)

    def warnings(self, counts: Counts, notes: Notes) -> list[str]:
        """Raises `InputError` if there is nothing to learn from."""
        noted = notes.warnings(self.sources)
        if not counts.targets:
            advice = " Raise data.seq_len." * bool(counts.cut)
            why = "".join(f" {warning.partition(': ')[2]}" for warning in noted)
            problem = f"there is nothing to learn from in {self.name}.{advice}{why}"
            raise InputError(self.field, problem)
        return self.cautions + noted


def find_streams(data: dict[str, Any], storage: str, *, apart: bool = False) -> list[Stream]:
    """With `apart`, or if any has a weight, each source to train on is a stream of its own."""
    train = entries_of(data, "train")
    groups = [[entry] for entry in train] if apart or is_mixed(data) else [train]
    streams = [Stream.of(group, storage, "data.train") for group in groups]
    if not isinstance(data["eval"], float | None):
        streams.append(Stream.of(entries_of(data, "eval"), storage, "data.eval"))
        streams[-1].cautions += _trained_on(streams[:-1], streams[-1].sources)
    formats = {source.format for stream in streams for source in stream.sources}
    if data["columns"] and formats == {"text"}:
        raise InputError("data.columns", NO_COLUMNS)
    return streams


def is_mixed(data: dict[str, Any]) -> bool:
    return any(entry["weight"] for entry in entries_of(data, "train"))


def _trained_on(train: list[Stream], held: list[Source]) -> list[str]:
    """As when a folder to train on holds the file to evaluate on."""
    trained = {source.uri for stream in train for source in stream.sources}
    both = [source.name for source in held if source.uri in trained]
    if not both or trained == {source.uri for source in held}:  # the very same files: meant
        return []
    return [f"data.eval: {both[0]} is also among the files of data.train, so it is not held out."]


def _mixed_splits(sources: list[Source]) -> list[str]:
    """A data set's folder often holds all of its splits."""
    folders = [source.name.lower().split("/") for source in sources]
    levels = zip(*folders, strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    names = {s.name: "/".join(own[shared:]) for s, own in zip(sources, folders, strict=True)}
    held = [name for name, own in names.items() if HELD_OUT.search(own)]
    if not held or not any(map(TRAINING.search, names.values())):
        return []
    problem = f"{held[0]} looks like held-out data, but is read with the training files."
    return [f"{sources[0].field}: {problem} Name one split by a glob."]
