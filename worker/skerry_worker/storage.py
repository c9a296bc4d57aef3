"""The storage that nodes share: a folder, or any URI that fsspec knows.

fsspec is imported for remote URIs only, so the runtime starts with just torch and transformers.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

DOWNLOAD_TIMEOUT_S = 3600
READ_AHEAD_BYTES = 2**23
ORIGIN = ".origin"
"""Ends the name of the file that holds a copy's URI."""


def join(uri: str, *parts: str) -> str:
    return "/".join([uri.removesuffix("/"), *parts])


def node_cache() -> Path:
    """Where this node keeps its copies of stored files."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "skerry"


def exists(uri: str) -> bool:
    if path := _local(uri):
        return path.exists()
    filesystem, key = remote(uri)
    return bool(filesystem.exists(key))


def size_of(uri: str) -> int:
    if path := _local(uri):
        return path.stat().st_size
    filesystem, key = remote(uri)
    return int(filesystem.size(key))


def open_file(uri: str) -> BinaryIO:
    """For reading once, without a copy on this node."""
    if path := _local(uri):
        return path.open("rb")
    filesystem, key = remote(uri)
    return filesystem.open(key, "rb", block_size=READ_AHEAD_BYTES)


def names(uri: str) -> list[str]:
    """What a folder holds, sorted, without hidden entries. An absent folder holds nothing."""
    try:
        if path := _local(uri):
            found = [entry.name for entry in path.iterdir()]
        else:
            filesystem, key = remote(uri)
            found = [Path(entry).name for entry in filesystem.ls(key, detail=False)]
    except FileNotFoundError:
        return []
    return sorted(name for name in found if not name.startswith("."))


def remove(uri: str) -> None:
    """Remove a file or a folder, if it is there."""
    with suppress(FileNotFoundError):
        if (path := _local(uri)) is None:
            filesystem, key = remote(uri)
            filesystem.rm(key, recursive=True)
        elif path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def fetch(uri: str) -> Path:
    """A local path from which to read a file. A remote one is copied once for each node."""
    if path := _local(uri):
        path.stat()  # raises FileNotFoundError, as remote storage does
        return path
    filesystem, key = remote(uri)
    version = hashlib.sha256(f"{uri} {filesystem.ukey(key)}".encode()).hexdigest()
    copy = node_cache() / "files" / version
    copy.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(copy.with_suffix(".lock"), timeout=DOWNLOAD_TIMEOUT_S):
        if not (label := copy.with_suffix(ORIGIN)).exists():
            with publish(str(label)) as draft:
                draft.write_text(uri)
        if not copy.exists():
            with publish(str(copy)) as draft:
                filesystem.get_file(key, str(draft))
    return copy


@contextmanager
def borrow(uri: str) -> Iterator[Path]:
    """Like `fetch`, for a file that is read once: a remote one's copy goes afterwards."""
    if _local(uri):
        yield fetch(uri)
        return
    filesystem, key = remote(uri)
    node_cache().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".borrowed-", dir=node_cache()) as scratch:
        filesystem.get_file(key, str(copy := Path(scratch, "copy")))
        yield copy


@contextmanager
def publish(uri: str) -> Iterator[Path]:
    """Yield a path at which to make a file, which then replaces the one at `uri`.

    It appears whole or not at all, and not if the block raises.
    """
    target = _local(uri)
    # A rename cannot cross file systems, and the temporary folder may be in RAM.
    workspace = target.parent if target else node_cache()
    workspace.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=workspace) as scratch:
        draft = Path(scratch, "new")
        yield draft
        if target:
            _sync(draft)
            draft.replace(target)
            _sync(target.parent)
        else:
            filesystem, key = remote(uri)
            filesystem.put_file(str(draft), key)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _local(uri: str) -> Path | None:
    path = uri.removeprefix("file://")
    return None if "://" in path else Path(path).absolute()


def remote(uri: str) -> tuple[Any, str]:
    """The fsspec file system of a URI, and the path in it."""
    import fsspec

    filesystem, key = fsspec.url_to_fs(uri)
    filesystem.invalidate_cache()  # other nodes write here too
    return filesystem, key
