"""A job's data as streams of samples: one to evaluate on, and one for each weight to train on."""

import os
import re
from dataclasses import dataclass, replace
from itertools import chain, compress, takewhile
from typing import Self

from skerry.spec.sections import DataSpec
from skerry.spec.sources import SourceSpec
from skerry_worker.corpus.files.find import NO_COLUMNS, find_sources, listed, name_of
from skerry_worker.corpus.rows.source import Notes, Source, first_of
from skerry_worker.corpus.samples.packing import Counts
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
    def of(cls, entries: list[SourceSpec], files: list[list[Source]], field: str) -> Self:
        """`files` has those of each entry."""
        sources = [replace(source, number=at) for at, source in enumerate(chain(*files))]
        cautions = [caution for own in files for caution in _mixed_splits(own)]
        name = name_of(entries, [source.name for source in sources])
        return cls(field, name, entries[0].weight or 1.0, sources, cautions)

    def warnings(self, counts: Counts, notes: Notes) -> list[str]:
        """Raises `InputError` if there is nothing to learn from."""
        noted = notes.warnings(self.sources)
        if not counts.targets:
            advice = " Raise data.seq_len." * bool(counts.cut)
            why = "".join(f" {warning.partition(': ')[2]}" for warning in noted)
            problem = f"there is nothing to learn from in {self.name}.{advice}{why}"
            raise InputError(self.field, problem)
        return self.cautions + noted


def find_streams(data: DataSpec, storage: str, *, apart: bool = False) -> list[Stream]:
    """With `apart`, or if any has a weight, each source to train on is a stream of its own."""
    train = listed(data.train)
    held = [] if isinstance(data.eval, float | None) else listed(data.eval)
    files = [find_sources(entry, data, storage, "data.train") for entry in train]
    held_files = [find_sources(entry, data, storage, "data.eval") for entry in held]
    files, left_out = _without(files, held_files)
    if not (all(files) if is_mixed(data) else any(files)):
        problem = f"{left_out[0].name} is in data.train too, which leaves a source no file"
        raise InputError("data.eval", f"{problem} to train on. Remove it from either.")
    if apart or is_mixed(data):
        pairs = zip(train, files, strict=True)
        streams = [Stream.of([entry], [own], "data.train") for entry, own in pairs if own]
    else:
        streams = [Stream.of(list(compress(train, files)), files, "data.train")]
    if held:
        streams.append(Stream.of(held, held_files, "data.eval"))
    if left_out:
        caution = f"data.train: {left_out[0].name} is in data.eval, so it is not trained on."
        streams[-1].cautions.append(caution + first_of(len(left_out)))
    formats = {source.format for stream in streams for source in stream.sources}
    if data.columns and formats == {"text"}:
        raise InputError("data.columns", NO_COLUMNS)
    return streams


def is_mixed(data: DataSpec) -> bool:
    return any(entry.weight for entry in listed(data.train))


def _without(
    train: list[list[Source]], held: list[list[Source]]
) -> tuple[list[list[Source]], list[Source]]:
    """Each entry's files less those to evaluate on, which a folder often holds too; and those."""
    unseen = set(map(_identity, chain(*held)))
    if not unseen or unseen == set(map(_identity, chain(*train))):  # the very same files: meant
        return train, []
    kept = [[source for source in own if _identity(source) not in unseen] for own in train]
    return kept, [source for source in chain(*train) if _identity(source) in unseen]


def _identity(source: Source) -> tuple[str, frozenset[tuple[str, str]]]:
    """Other columns of one file are other documents."""
    return source.content or os.path.realpath(source.uri), frozenset(source.columns.items())


def _mixed_splits(sources: list[Source]) -> list[str]:
    """A data set's folder often holds all of its splits. A text's name may be just its title."""
    folders = [source.name.lower().split("/") for source in sources]
    levels = zip(*folders, strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    names = {s.name: "/".join(own[shared:]) for s, own in zip(sources, folders, strict=True)}
    held = [name for name, own in names.items() if HELD_OUT.search(own)]
    if not held or not any(map(TRAINING.search, names.values())):
        return []
    rows = [s.name for s in sources if s.format != "text" and HELD_OUT.search(names[s.name])]
    if rows or all(TRAINING.search(own) or HELD_OUT.search(own) for own in names.values()):
        problem = (
            f"{(rows or held)[0]} is held-out data by its name, but stands among training files."
        )
        advice = "Name one split by a glob, or list each split as a source to read them all."
        raise InputError(sources[0].field, f"{problem} {advice}")
    problem = f"{held[0]} looks like held-out data, but is read with the training files."
    return [f"{sources[0].field}: {problem} Name one split by a glob."]
