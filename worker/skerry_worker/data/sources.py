"""The files that `data.train` or `data.eval` stands for, in their order."""

import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

from skerry_worker.errors import InputError
from skerry_worker.uploads import SCHEME, fetch_upload, folder_map, parse_upload

WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class Source:
    field: str
    name: str
    """What the user calls the file."""
    path: Path
    uploaded_as: str | None = None

    def sha256(self) -> str:
        if self.uploaded_as:
            return self.uploaded_as
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def error(self, problem: str, line: int | None = None) -> InputError:
        place = self.name if line is None else f"{self.name}, line {line}"
        return InputError(self.field, f"{place}: {problem}")


def find_sources(given: str | list[str], storage: str, field: str) -> list[Source]:
    """In the list's order, and by path within a folder or a glob."""
    sources = []
    for entry in [given] if isinstance(given, str) else given:
        if entry.startswith(SCHEME):
            found = _uploaded(entry, storage, field)
        elif "://" in entry:
            raise InputError(field, f"{entry} is not a file, a folder, a glob or an upload.")
        else:
            found = [Source(field, str(path), path) for path in _on_disk(Path(entry), field)]
        if not found:
            raise InputError(field, f"found no file at {entry}.")
        sources += found
    return sources


def _uploaded(uri: str, storage: str, field: str) -> list[Source]:
    sha256, name = parse_upload(uri, field)
    files = {name: sha256} if name else folder_map(sha256, storage, field)
    names = [name] if name else [file for file in files if not _hidden(PurePath(file))]
    return [
        Source(field, file, fetch_upload(files[file], file, storage, field), files[file])
        for file in sorted(names)
    ]


def _on_disk(path: Path, field: str) -> list[Path]:
    if path.is_file():
        return [path]
    if path.is_dir():
        root, matches = path, [path]
    elif WILDCARD.search(str(path)):
        root = next(p for p in path.parents if p.is_dir() or not WILDCARD.search(str(p)))
        try:
            matches = list(root.glob(str(path.relative_to(root))))
        except ValueError as error:
            raise InputError(field, f"{path} is not a valid glob. {error}.") from None
    else:
        return []
    files = {file for match in matches for file in _visible_files(match, root, field)}
    return sorted(files, key=str)


def _visible_files(path: Path, root: Path, field: str) -> Iterator[Path]:
    if _hidden(path.relative_to(root)):
        return
    if not Path(os.path.realpath(path)).is_relative_to(root.resolve()):
        # Passing over it would train on part of the data without a word.
        problem = f"{path} leads out of {root} by a link. Remove the link, or list its target."
        raise InputError(field, problem)
    if path.is_file():
        yield path
    elif path.is_dir() and (path == root or not path.is_symlink()):  # a link could loop
        for child in path.iterdir():
            yield from _visible_files(child, root, field)


def _hidden(path: PurePath) -> bool:
    return any(part.startswith(".") for part in path.parts)
