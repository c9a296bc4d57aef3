"""The storage that nodes share: a folder, or any URI that fsspec knows.

fsspec is imported for remote URIs only, so the runtime starts with just torch and transformers.
"""

import errno
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from filelock import FileLock

from skerry.retries import is_passing, retried

DOWNLOAD_TIMEOUT_S = 3600
READ_AHEAD_BYTES = 2**23
ORIGIN = ".origin"
"""Ends the name of the file that holds a copy's URI."""
REFUSALS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO, errno.ESTALE)
"""s3fs gives EIO for every answer that it has no name for, such as a store's own for a quota."""

T = TypeVar("T")


class StorageError(OSError):
    """The storage is full, takes no writes, or does not answer. Whatever needs it can wait."""


def join(uri: str, *parts: str) -> str:
    return "/".join([uri.removesuffix("/"), *parts])


def node_cache() -> Path:
    """Where this node keeps its copies of stored files."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "skerry"


def exists(uri: str) -> bool:
    # Not fsspec's `exists`, which takes some errors for absence.
    try:
        size_of(uri)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def size_of(uri: str) -> int:
    if path := _local(uri):
        return path.stat().st_size
    return int(_ask(uri, lambda filesystem, key: filesystem.size(key)))


def free_bytes(uri: str) -> int | None:
    """None where the storage does not say."""
    usage = (path := _local(uri)) and shutil.disk_usage(path)
    return usage.free if usage and usage.total else None


def open_file(uri: str) -> BinaryIO:
    """For reading once, without a copy on this node."""
    if path := _local(uri):
        return path.open("rb")
    file = _ask(uri, lambda filesystem, key: filesystem.open(key, block_size=READ_AHEAD_BYTES))
    if cache := getattr(file, "cache", None):  # it reads by further requests
        fetch_range = cache.fetcher
        cache.fetcher = lambda start, stop: patiently(lambda: fetch_range(start, stop))
    return file


def names(uri: str) -> list[str]:
    """What a folder holds, sorted, without hidden entries. An absent folder holds nothing."""
    try:
        if path := _local(uri):
            found = [entry.name for entry in path.iterdir()]
        else:
            listed = _ask(uri, lambda filesystem, key: filesystem.ls(key, detail=False))
            found = [Path(entry).name for entry in listed]
    except FileNotFoundError:
        return []
    return sorted(name for name in found if not name.startswith("."))


def remove(uri: str) -> None:
    """Remove a file or a folder, if it is there."""
    with writing(), suppress(FileNotFoundError):
        if (path := _local(uri)) is None:
            _ask(uri, lambda filesystem, key: filesystem.rm(key, recursive=True))
        elif path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def fetch(uri: str) -> Path:
    """A local path from which to read a file. A remote one is copied once for each node."""
    if path := _local(uri):
        path.stat()  # raises FileNotFoundError, as remote storage does
        return path
    stamp = _ask(uri, lambda filesystem, key: filesystem.ukey(key))
    copy = node_cache() / "files" / hashlib.sha256(f"{uri} {stamp}".encode()).hexdigest()
    copy.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(copy.with_suffix(".lock"), timeout=DOWNLOAD_TIMEOUT_S):
        if not (label := copy.with_suffix(ORIGIN)).exists():
            with publish(str(label)) as draft:
                draft.write_text(uri)
        if not copy.exists():
            with publish(str(copy)) as draft:
                _ask(uri, lambda filesystem, key: filesystem.get_file(key, str(draft)))
    return copy


@contextmanager
def borrow(uri: str) -> Iterator[Path]:
    """Like `fetch`, for a file that is read once: a remote one's copy goes afterwards."""
    if _local(uri):
        yield fetch(uri)
        return
    node_cache().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".borrowed-", dir=node_cache()) as scratch:
        copy = Path(scratch, "copy")
        _ask(uri, lambda filesystem, key: filesystem.get_file(key, str(copy)))
        yield copy


@contextmanager
def publish(uri: str) -> Iterator[Path]:
    """Yield a path at which to make a file, which then replaces the one at `uri`.

    It appears whole or not at all, and not if the block raises.
    """
    target = _local(uri)
    # A rename cannot cross file systems, and the temporary folder may be in RAM.
    workspace = target.parent if target else node_cache()
    with writing():
        workspace.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=workspace) as scratch:
            draft = Path(scratch, "new")
            yield draft
            if target:
                _sync(draft)
                draft.replace(target)
                _sync(target.parent)
            else:
                _ask(uri, lambda filesystem, key: filesystem.put_file(str(draft), key))


@contextmanager
def writing() -> Iterator[None]:
    """Raises `StorageError` for a write that is refused, whichever library tried it."""
    try:
        yield
    except StorageError:
        raise
    except Exception as error:
        cause = error
        # Libraries in Rust, such as safetensors, give the system's error as text alone.
        if not isinstance(error, OSError) and (said := re.search(r"os error (\d+)", str(error))):
            cause = OSError(int(said[1]), os.strerror(int(said[1])))
        if isinstance(cause, OSError) and (
            isinstance(cause, PermissionError) or cause.errno in REFUSALS
        ):
            raise StorageError(cause.strerror or str(cause)) from error
        raise


def patiently(call: Callable[[], T]) -> T:
    """A request to a remote store, with retries. Raises `StorageError` if they run out."""
    try:
        return retried(call)
    except Exception as error:
        if is_passing(error):
            raise StorageError(getattr(error, "strerror", None) or str(error)) from error
        raise


def remote(uri: str) -> tuple[Any, str]:
    """The fsspec file system of a URI, and the path in it."""
    import fsspec

    filesystem, key = fsspec.url_to_fs(uri)
    filesystem.invalidate_cache()  # other nodes write here too
    return filesystem, key


def _ask(uri: str, request: Callable[[Any, str], T]) -> T:
    return patiently(lambda: request(*remote(uri)))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _local(uri: str) -> Path | None:
    path = uri.removeprefix("file://")
    return None if "://" in path else Path(path).absolute()
