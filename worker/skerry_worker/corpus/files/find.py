"""The files that `data.train` or `data.eval` stands for, in their order."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from skerry.faults import SpecError
from skerry.storage import join, size_of
from skerry.walk import visible_files
from skerry_worker.corpus.files import remote
from skerry_worker.corpus.files.roots import open_within
from skerry_worker.corpus.files.uploads import SCHEME, folder_map, not_uploaded, parse_upload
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

Entry = dict[str, Any]
"""A source of the spec, with every key."""
Found = dict[str, dict[str, Any]]
"""Files by name, each with those fields of `Source` that say where it is and what it holds."""


def entries_of(data: dict[str, Any], split: str) -> list[Entry]:
    given = data[split] if isinstance(data[split], list) else [data[split]]
    entries = [{"path": entry} if isinstance(entry, str) else entry for entry in given]
    return [
        {key: entry.get(key) for key in ("path", "weight", "format", "encoding", "columns")}
        | {"usual_columns": data["columns"] or {}, "normalize": data["normalize"]}
        for entry in entries
    ]


def name_of(entries: list[Entry], files: list[str]) -> str:
    """What a report calls them. An upload's hash tells its reader nothing, so its files do."""
    names = files if entries[0]["path"].startswith(SCHEME) else [each["path"] for each in entries]
    return f"{names[0]} and {len(names) - 1:,} more" if len(names) > 1 else names[0]


def find_sources(entries: list[Entry], storage: str, field: str) -> list[Source]:
    """In the list's order, and by path within a folder or a glob."""
    sources: list[Source] = []
    for entry in entries:
        path = entry["path"]
        if path.startswith(SCHEME):
            found, is_file = _uploaded(path, storage, field)
        elif "://" in path:
            found, is_file = remote.find(path, field)
        else:
            found, is_file = _on_disk(Path(path), field)
        if not (names := list(found) if is_file else _data_among(found)):
            raise InputError(field, f"found no file at {path}.")
        kinds = [entry["format"] or _format_of(name) for name in names]
        if entry["columns"] and set(kinds) == {"text"}:
            raise InputError(field, f"{name_of([entry], names)}: {NO_COLUMNS}")
        if entry["encoding"] and set(kinds) == {"parquet"}:
            problem = "Parquet is always UTF-8. Remove the source's encoding."
            raise InputError(field, f"{name_of([entry], names)}: {problem}")
        settings = {key: entry[key] for key in ("encoding", "normalize")}
        settings["columns"] = entry["columns"] or entry["usual_columns"]
        for name, kind in zip(names, kinds, strict=True):
            place: dict[str, Any] = {"name": name} | found[name]
            sources.append(Source(field, len(sources), format=kind or "", **settings, **place))
            if kind is None:
                raise sources[-1].error(_unknown_format(name))
    return sources


def _data_among(found: Found) -> list[str]:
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


def _uploaded(uri: str, storage: str, field: str) -> tuple[Found, bool]:
    sha256, file_name = parse_upload(uri, field)
    found = {}
    files = {file_name: sha256} if file_name else folder_map(sha256, storage, field)
    for name, content in files.items():
        stored = join(storage, "files", content)
        try:
            found[name] = {"uri": stored, "size": size_of(stored), "content": content}
        except FileNotFoundError:
            raise not_uploaded(name, field) from None
    return found, bool(file_name)


def _on_disk(path: Path, field: str) -> tuple[Found, bool]:
    def describe(file: Path) -> dict[str, Any]:
        uri = str(file)
        name = uri.encode(errors="replace").decode()  # a path need not be UTF-8, and a message must
        with open_within(file, str(path), field) as opened:  # even a name may be a secret
            status = os.fstat(opened.fileno())
        return {"name": name, "uri": uri, "size": status.st_size, "stamp": disk_stamp(status)}

    try:
        if path.is_file():
            return {path.name: describe(path)}, True
        root = _root_of(path)
        files = visible_files(root, path.relative_to(root), field)
        return {str(file.relative_to(root)): describe(file) for file in files}, False
    except SpecError as error:
        raise InputError(field, error.errors[0].message) from None
    except PermissionError as error:
        raise InputError(field, f"the worker may not read {error.filename}.") from None


def _root_of(path: Path) -> Path:
    """A folder is its own root. A glob's is the folder before its first wildcard."""
    places = (path, *path.parents)
    return next(p for p in places if p.is_dir() or not remote.WILDCARD.search(str(p)))
