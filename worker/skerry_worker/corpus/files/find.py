"""The files that a spec names, as streams: one for each weight, and for each held-out name."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain, compress, takewhile
from pathlib import Path, PurePosixPath
from typing import Self

from skerry.faults import SpecError
from skerry.spec import JobSpec
from skerry.spec.sections import DataSpec
from skerry.spec.sources import Format, Sources, SourceSpec
from skerry.storage import join, size_of
from skerry.walk import root_of, visible_files
from skerry_worker.corpus.files import remote
from skerry_worker.corpus.files.data_file import NEEDS_PAIRS, DataFile, Notes, disk_stamp, first_of
from skerry_worker.corpus.files.remote import Found, Listing
from skerry_worker.corpus.files.roots import open_within
from skerry_worker.corpus.files.uploads import SCHEME, folder_map, not_uploaded, parse_upload
from skerry_worker.errors import InputError

TRAINING = re.compile(r"(?<![a-z])train(?![a-z])")
HELD_OUT = re.compile(r"(?<![a-z])(test|validation|valid)(?![a-z])")
FORMATS: dict[str, Format] = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}
COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd)$")
LITTER = re.compile(
    r"(^|/)(\.|__MACOSX/|(_SUCCESS|_(common_)?metadata|Thumbs\.db|desktop\.ini)$)", re.IGNORECASE
)
"""What systems and tools leave in a folder."""
ABOUT_THE_DATA = re.compile(
    r"(^|/)((readme|licen[cs]e)(\.(md|txt|rst))?|dataset_infos?\.json)$", re.IGNORECASE
)

NO_COLUMNS = "text files have no columns. Remove the setting, or give the source a format."


@dataclass
class Stream:
    """Files that are packed together."""

    field: str
    name: str
    weight: float
    files: list[DataFile]
    cautions: list[str]
    label: str | None = None
    """The name that `data.eval` gives it."""

    @classmethod
    def of(cls, sources: list[SourceSpec], found: list[list[DataFile]], field: str) -> Self:
        """`found` has those of each source."""
        files = [replace(file, number=at) for at, file in enumerate(chain(*found))]
        cautions = [caution for own in found for caution in _mixed_splits(own)]
        name = name_of(sources, [file.name for file in files])
        return cls(field, name, sources[0].weight or 1.0, files, cautions, sources[0].name)

    def warnings(self, notes: Notes, targets: int, cut: int) -> list[str]:
        """Raises `InputError` if there is nothing to learn from."""
        noted = notes.warnings(self.files)
        if not targets:
            advice = " Raise data.seq_len." * bool(cut)
            why = "".join(f" {warning.partition(': ')[2]}" for warning in noted)
            problem = f"there is nothing to learn from in {self.name}.{advice}{why}"
            raise InputError(self.field, problem)
        return self.cautions + noted


def find_streams(spec: JobSpec, storage: str, *, apart: bool = False) -> list[Stream]:
    """With `apart`, or if any has a weight, each source to train on is a stream of its own."""
    data = spec.data
    train = listed(data.train)
    held = [] if isinstance(data.eval, float | None) else listed(data.eval)
    found = [find_files(source, data, storage, "data.train") for source in train]
    held_found = [find_files(source, data, storage, "data.eval") for source in held]
    found, left_out = _without(found, held_found)
    if not (all(found) if is_mixed(data) else any(found)):
        problem = f"{left_out[0].name} is in data.train too, which leaves a source no file"
        raise InputError("data.eval", f"{problem} to train on. Remove it from either.")
    if apart or is_mixed(data):
        each = zip(train, found, strict=True)
        streams = [Stream.of([source], [own], "data.train") for source, own in each if own]
    else:
        streams = [Stream.of(list(compress(train, found)), found, "data.train")]
    if any(unnamed := [source.name is None for source in held]):
        together = list(compress(held, unnamed)), list(compress(held_found, unnamed))
        streams.append(Stream.of(*together, "data.eval"))
    for source, own in zip(held, held_found, strict=True):
        streams += [Stream.of([source], [own], "data.eval")] if source.name else []
    if left_out:
        caution = f"data.train: {left_out[0].name} is in data.eval, so it is not trained on."
        streams[-1].cautions.append(caution + first_of(len(left_out)))
    formats = {file.format for stream in streams for file in stream.files}
    if data.columns and formats == {"text"}:
        raise InputError("data.columns", NO_COLUMNS)
    for stream in streams if spec.objective.reads_pairs else ():
        stream.files = list(map(_of_pairs, stream.files))
    return streams


def _of_pairs(file: DataFile) -> DataFile:
    if file.format == "text":
        raise file.error(f"this is plain text, but {NEEDS_PAIRS}.")
    return replace(file, pairs=True)


def is_mixed(data: DataSpec) -> bool:
    return any(source.weight for source in listed(data.train))


def _without(
    train: list[list[DataFile]], held: list[list[DataFile]]
) -> tuple[list[list[DataFile]], list[DataFile]]:
    """Each source's files less those to evaluate on, which a folder often holds too; and those."""
    unseen = set(map(_identity, chain(*held)))
    if not unseen or unseen == set(map(_identity, chain(*train))):  # the very same files: meant
        return train, []
    kept = [[file for file in own if _identity(file) not in unseen] for own in train]
    return kept, [file for file in chain(*train) if _identity(file) in unseen]


def _identity(file: DataFile) -> tuple[str, frozenset[tuple[str, str]]]:
    """Other columns of one file are other documents."""
    return file.content or os.path.realpath(file.uri), frozenset(file.columns.items())


def _mixed_splits(files: list[DataFile]) -> list[str]:
    """A data set's folder often holds all of its splits. A text's name may be just its title."""
    folders = [file.name.lower().split("/") for file in files]
    levels = zip(*folders, strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    names = {s.name: "/".join(own[shared:]) for s, own in zip(files, folders, strict=True)}
    held = [name for name, own in names.items() if HELD_OUT.search(own)]
    if not held or not any(map(TRAINING.search, names.values())):
        return []
    rows = [s.name for s in files if s.format != "text" and HELD_OUT.search(names[s.name])]
    if rows or all(TRAINING.search(own) or HELD_OUT.search(own) for own in names.values()):
        problem = (
            f"{(rows or held)[0]} is held-out data by its name, but stands among training files."
        )
        advice = "Name one split by a glob, or list each split as a source to read them all."
        raise InputError(files[0].field, f"{problem} {advice}")
    problem = f"{held[0]} looks like held-out data, but is read with the training files."
    return [f"{files[0].field}: {problem} Name one split by a glob."]


def listed(sources: Sources) -> list[SourceSpec]:
    given = sources if isinstance(sources, list) else [sources]
    return [SourceSpec(path=each) if isinstance(each, str) else each for each in given]


def name_of(sources: list[SourceSpec], files: list[str]) -> str:
    """What a report calls them. An upload's hash tells its reader nothing, so its files do."""
    names = files if sources[0].path.startswith(SCHEME) else [each.path for each in sources]
    return f"{names[0]} and {len(names) - 1:,} more" if len(names) > 1 else names[0]


def find_files(source: SourceSpec, data: DataSpec, storage: str, field: str) -> list[DataFile]:
    """By path within a folder or a glob."""
    if source.path.startswith(SCHEME):
        found, is_file = _uploaded(source.path, storage, field)
    elif "://" in source.path:
        found, is_file = remote.find(source.path, field)
    else:
        found, is_file = _on_disk(Path(source.path), field)
    if not (names := list(found) if is_file else _data_among(found)):
        raise InputError(field, f"found no file at {source.path}.")
    kinds = [source.format or _format_of(name) for name in names]
    if source.columns and set(kinds) == {"text"}:
        raise InputError(field, f"{name_of([source], names)}: {NO_COLUMNS}")
    if source.encoding and set(kinds) == {"parquet"}:
        problem = "Parquet is always UTF-8. Remove the source's encoding."
        raise InputError(field, f"{name_of([source], names)}: {problem}")
    settings = source.encoding, source.columns or data.columns or {}, data.normalize
    files: list[DataFile] = []
    for name, kind in zip(names, kinds, strict=True):
        shown, uri, size, content, stamp = found[name]
        if kind is None:
            raise InputError(field, f"{shown}: {_unknown_format(name)}")
        files.append(DataFile(field, len(files), shown, uri, size, kind, *settings, content, stamp))
    return files


def _data_among(found: Iterable[str]) -> list[str]:
    """A README is data among other texts. Beside rows, it is about them."""
    names = sorted(name for name in found if not LITTER.search(name))
    rest = [name for name in names if not ABOUT_THE_DATA.search(name)]
    if any(_format_of(name) != "text" for name in rest):
        return rest
    return [name for name in names if _format_of(name) or not ABOUT_THE_DATA.search(name)]


def _suffix(name: str) -> str:
    return PurePosixPath(COMPRESSED.sub("", name.lower())).suffix


def _format_of(name: str) -> Format | None:
    return FORMATS.get(_suffix(name))


def _unknown_format(name: str) -> str:
    suffix = _suffix(name)
    if suffix in (".xlsx", ".xls", ".ods"):
        return "workbooks are not read. Save the sheet as CSV."
    if suffix in (".zip", ".tar", ".tgz", ".7z", ".bz2", ".xz"):
        return "archives are not read. Unpack it. Single files may be gzip or zstd."
    kind = f"{suffix} files" if suffix else "files without an extension"
    return (
        f"{kind} are not read. Give its source a format, rename it to one of "
        f"{', '.join(FORMATS)}, or leave it out."
    )


def _uploaded(uri: str, storage: str, field: str) -> Listing:
    sha256, file_name = parse_upload(uri, field)
    found = {}
    files = {file_name: sha256} if file_name else folder_map(sha256, storage, field)
    for name, content in files.items():
        stored = join(storage, "files", content)
        try:
            found[name] = Found(name, stored, size_of(stored), content)
        except FileNotFoundError:
            raise not_uploaded(name, field) from None
    return found, bool(file_name)


def _on_disk(path: Path, field: str) -> Listing:
    def describe(place: Path) -> Found:
        uri = str(place)
        name = uri.encode(errors="replace").decode()  # a path need not be UTF-8, and a message must
        with open_within(place, str(path), field) as opened:  # even a name may be a secret
            status = os.fstat(opened.fileno())
        return Found(name, uri, status.st_size, stamp=disk_stamp(status))

    try:
        if path.is_file():
            return {path.name: describe(path)}, True
        root = root_of(path)
        files = visible_files(root, path.relative_to(root), field)
        return {str(place.relative_to(root)): describe(place) for place in files}, False
    except SpecError as error:
        raise InputError(field, error.errors[0].message) from None
    except PermissionError as error:
        raise InputError(field, f"the worker may not read {error.filename}.") from None
