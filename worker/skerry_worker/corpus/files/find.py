"""The files that `data.train` or `data.eval` stands for, in their order."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from skerry.spec.sections import DataSpec
from skerry.spec.sources import Sources, SourceSpec
from skerry.storage import join, size_of
from skerry_worker.corpus.files import remote
from skerry_worker.corpus.files.remote import Found, Listing
from skerry_worker.corpus.files.roots import open_within
from skerry_worker.corpus.files.uploads import SCHEME, folder_map, not_uploaded, parse_upload
from skerry_worker.corpus.files.walk import visible_files
from skerry_worker.corpus.rows.source import Source, disk_stamp
from skerry_worker.errors import InputError

FORMATS = {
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


def listed(sources: Sources) -> list[SourceSpec]:
    given = sources if isinstance(sources, list) else [sources]
    return [SourceSpec(path=each) if isinstance(each, str) else each for each in given]


def name_of(entries: list[SourceSpec], files: list[str]) -> str:
    """What a report calls them. An upload's hash tells its reader nothing, so its files do."""
    names = files if entries[0].path.startswith(SCHEME) else [each.path for each in entries]
    return f"{names[0]} and {len(names) - 1:,} more" if len(names) > 1 else names[0]


def find_sources(entry: SourceSpec, data: DataSpec, storage: str, field: str) -> list[Source]:
    """By path within a folder or a glob."""
    if entry.path.startswith(SCHEME):
        found, is_file = _uploaded(entry.path, storage, field)
    elif "://" in entry.path:
        found, is_file = remote.find(entry.path, field)
    else:
        found, is_file = _on_disk(Path(entry.path), field)
    if not (names := list(found) if is_file else _data_among(found)):
        raise InputError(field, f"found no file at {entry.path}.")
    kinds = [entry.format or _format_of(name) for name in names]
    if entry.columns and set(kinds) == {"text"}:
        raise InputError(field, f"{name_of([entry], names)}: {NO_COLUMNS}")
    if entry.encoding and set(kinds) == {"parquet"}:
        problem = "Parquet is always UTF-8. Remove the source's encoding."
        raise InputError(field, f"{name_of([entry], names)}: {problem}")
    settings = entry.encoding, entry.columns or data.columns or {}, data.normalize
    sources: list[Source] = []
    for name, kind in zip(names, kinds, strict=True):
        shown, uri, size, content, stamp = found[name]
        if kind is None:
            raise InputError(field, f"{shown}: {_unknown_format(name)}")
        sources.append(
            Source(field, len(sources), shown, uri, size, kind, *settings, content, stamp)
        )
    return sources


def _data_among(found: Iterable[str]) -> list[str]:
    """A README is data among other texts. Beside rows, it is about them."""
    names = sorted(name for name in found if not LITTER.search(name))
    rest = [name for name in names if not ABOUT_THE_DATA.search(name)]
    if any(_format_of(name) != "text" for name in rest):
        return rest
    return [name for name in names if _format_of(name) or not ABOUT_THE_DATA.search(name)]


def _suffix(name: str) -> str:
    return PurePosixPath(COMPRESSED.sub("", name.lower())).suffix


def _format_of(name: str) -> str | None:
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
    def describe(file: Path) -> Found:
        uri = str(file)
        name = uri.encode(errors="replace").decode()  # a path need not be UTF-8, and a message must
        with open_within(file, str(path), field) as opened:  # even a name may be a secret
            status = os.fstat(opened.fileno())
        return Found(name, uri, status.st_size, stamp=disk_stamp(status))

    try:
        if path.is_file():
            return {path.name: describe(path)}, True
        root = _root_of(path)
        files = visible_files(root, path.relative_to(root), field)
        return {str(file.relative_to(root)): describe(file) for file in files}, False
    except PermissionError as error:
        raise InputError(field, f"the worker may not read {error.filename}.") from None


def _root_of(path: Path) -> Path:
    """A folder is its own root. A glob's is the folder before its first wildcard."""
    places = (path, *path.parents)
    return next(p for p in places if p.is_dir() or not remote.WILDCARD.search(str(p)))
