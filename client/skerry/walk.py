"""The files of a data folder or a glob, which the SDK uploads and a worker reads.

What cannot be read is refused: passing over it would train on part of the data without a word.
"""

import glob
import os
from collections.abc import Iterable
from heapq import heappop, heappush
from pathlib import Path

from skerry.faults import SpecError


def root_of(path: Path) -> Path:
    """A folder is its own root. A glob's is the folder before its first wildcard."""
    return next(p for p in (path, *path.parents) if p.is_dir() or not glob.has_magic(str(p)))


def visible_files(root: Path, pattern: Path, field: str) -> set[Path]:
    """Those that match `pattern` under `root`, and those in the folders that do."""
    try:
        matches = list(root.glob(str(pattern))) if pattern.parts else [root]
    except ValueError as error:
        raise SpecError.at(field, f"{root / pattern} is not a valid glob. {error}.") from None
    files, entered = _walk(root, matches, field)
    for link in _passed_over(root, pattern):
        if _real(link) not in entered:
            problem = "is a link to a folder, which ** does not enter. List it as a source instead."
            raise SpecError.at(field, f"{link} {problem}")
    return files


def _walk(root: Path, found: Iterable[Path], field: str) -> tuple[set[Path], set[Path]]:
    """The files, and the real paths of the folders. Each folder is read once."""
    inside, files, entered = _real(root), set[Path](), set[Path]()
    pending: list[tuple[bool, Path]] = []
    while True:
        for path in _visible(root, found):
            heappush(pending, (path.is_symlink(), path))  # a folder's own name goes before a link's
        if not pending:
            return files, entered
        is_link, path = heappop(pending)
        real, found = _real(path), ()
        if not real.is_relative_to(inside):
            problem = f"leads out of {root} by a link. Remove the link, or list its target."
            raise SpecError.at(field, f"{path} {problem}")
        if path.is_file():
            files.add(path)
        elif is_link and not path.exists():
            raise SpecError.at(field, f"{path} is a link to nothing. Mend it or remove it.")
        elif path.is_dir() and real not in entered and (path == root or not _loops(path)):
            entered.add(real)
            found = path.iterdir()


def _passed_over(root: Path, pattern: Path) -> Iterable[Path]:
    """`**` follows no link. These lead to folders that it does not reach by their own names."""
    for at in (at for at, part in enumerate(pattern.parts, 1) if part == "**"):
        children = _visible(root, root.glob(str(Path(*pattern.parts[:at], "*"))))
        folders = sorted(filter(Path.is_dir, children))
        reached = {_real(folder) for folder in folders if not folder.is_symlink()}
        yield from (each for each in folders if _real(each) not in reached and not _loops(each))


def _visible(root: Path, paths: Iterable[Path]) -> list[Path]:
    return [p for p in paths if not any(part.startswith(".") for part in p.relative_to(root).parts)]


def _loops(folder: Path) -> bool:
    return _real(folder.parent).is_relative_to(_real(folder))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a link to itself
