"""The storage that nodes share: a folder, or any URI that fsspec knows.

fsspec is imported for remote URIs only, so the runtime starts with just torch and transformers.
"""

import errno
import hashlib
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from filelock import FileLock

from skerry import caches
from skerry.retries import is_passing, retried
from skerry.rules.ranges import ceil_div

DOWNLOAD_TIMEOUT_S = 3600
READ_AHEAD_BYTES = 2**23
ORIGIN = ".origin"
"""Ends the name of the file that holds a copy's URI."""
DRAFT = ".draft-"
"""Starts the name of a folder in which a file is being made."""
WRITER = "writer"
"""The file in such a folder that its process holds."""
PART_BYTES, MOST_PARTS = 50 * 2**20, 10_000
"""Of an upload to S3: a part's usual size, and how many S3 takes."""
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
    if path := current(uri):
        return path.stat().st_size
    return int(_ask(uri, lambda filesystem, key: filesystem.size(key)))


def free_bytes(uri: str) -> int | None:
    """None where the storage does not say."""
    usage = (path := local(uri)) and shutil.disk_usage(path)
    return usage.free if usage and usage.total else None


def open_file(uri: str) -> BinaryIO:
    """For reading once, without a copy on this node."""
    if path := current(uri):
        return path.open("rb")
    file = _ask(uri, lambda filesystem, key: filesystem.open(key, block_size=READ_AHEAD_BYTES))
    if cache := getattr(file, "cache", None):  # it reads by further requests
        fetch_range = cache.fetcher
        cache.fetcher = lambda start, stop: patiently(lambda: fetch_range(start, stop))
    return file


def names(uri: str) -> list[str]:
    """What a folder holds, sorted, without hidden entries. An absent folder holds nothing."""
    try:
        if path := current(uri):
            found = [entry.name for entry in path.iterdir()]
        else:
            listed = _ask(uri, lambda filesystem, key: filesystem.ls(key, detail=False))
            found = [Path(entry).name for entry in listed]
    except FileNotFoundError:
        return []
    return sorted(name for name in found if not name.startswith("."))


def sizes(uri: str) -> dict[str, int]:
    """A folder's plain files at any depth, by path.

    Links are left out, since they could point anywhere. So are hidden files, which are the drafts
    of a worker that is writing or was killed.
    """
    if (folder := current(uri)) is None:
        root = remote(uri)[1].rstrip("/")
        listed = _ask(uri, lambda filesystem, key: filesystem.find(key, detail=True))
        return {
            name.removeprefix(f"{root}/"): info["size"]
            for name, info in sorted(listed.items())
            if info["type"] == "file" and not info.get("islink")
            if "/." not in name.removeprefix(root)
        }
    found = {}
    for name in names(uri):
        with suppress(FileNotFoundError):
            status = (folder / name).lstat()
            if stat.S_ISREG(status.st_mode):
                found[name] = status.st_size
            elif stat.S_ISDIR(status.st_mode):
                found |= {f"{name}/{path}": size for path, size in sizes(join(uri, name)).items()}
    return dict(sorted(found.items()))


def copy_file(uri: str, to: str) -> None:
    """Within one storage, and on a disk by a link, so neither may be changed in place."""
    if (source := current(uri)) is None:
        with writing():
            _ask(uri, lambda filesystem, key: filesystem.cp_file(key, remote(to)[1]))
        return
    with publish(to) as draft:
        try:
            os.link(source, draft)
        except OSError:  # the file system has no links
            shutil.copyfile(source, draft)


def remove(uri: str) -> None:
    """Remove a file or a folder, if it is there."""
    with writing(), suppress(FileNotFoundError):
        if (path := current(uri)) is None:
            _ask(uri, _remove_from)
        elif path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def fetch(uri: str) -> Path:
    """A local path from which to read a file. A remote one is copied once for each node.

    The copy stays for at least as long as this process.
    """
    if path := current(uri):
        path.stat()  # raises FileNotFoundError, as remote storage does
        return path
    stamp = _ask(uri, lambda filesystem, key: filesystem.ukey(key))
    copy = node_cache() / "files" / hashlib.sha256(f"{uri} {stamp}".encode()).hexdigest()
    copy.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(copy.with_suffix(".lock"), timeout=DOWNLOAD_TIMEOUT_S):
        while not caches.keep(copy):
            with writing():
                caches.trim(copy.parent, copies(), room=size_of(uri))
            with publish(str(copy)) as draft:
                _ask(uri, lambda filesystem, key: filesystem.get_file(key, str(draft)))
        if not (label := copy.with_suffix(ORIGIN)).exists():
            with publish(str(label)) as draft:
                draft.write_text(uri)
    return copy


def copies() -> Iterator[caches.Cached]:
    """Those that `fetch` has made on this node."""

    def drop(copy: Path) -> None:
        for suffix in ("", ORIGIN, ".lock"):
            copy.with_suffix(suffix).unlink(missing_ok=True)

    for copy in (node_cache() / "files").glob("[0-9a-f]" * 64):
        with suppress(FileNotFoundError):
            yield caches.Cached(copy, copy.stat().st_size, partial(drop, copy))


@contextmanager
def borrow(uri: str) -> Iterator[Path]:
    """Like `fetch`, for a file that is read once: a remote one's copy goes afterwards."""
    if local(uri):
        yield fetch(uri)
        return
    with _draft_in(node_cache()) as copy:
        _ask(uri, lambda filesystem, key: filesystem.get_file(key, str(copy)))
        yield copy


@contextmanager
def publish(uri: str, *, replace: bool = True) -> Iterator[Path]:
    """Yield a path at which to make a file, which then replaces the one at `uri`.

    It appears whole or not at all, and not if the block raises. Without `replace`, a file that is
    there stays: on NFS, those who have it open would lose it.
    """
    target = current(uri)
    # A rename cannot cross file systems, and the temporary folder may be in RAM.
    with writing(), _draft_in(target.parent if target else node_cache()) as draft:
        yield draft
        if target:
            _sync(draft)
            (Path.replace if replace else _place_unless_there)(draft, target)
            _sync(target.parent)
        elif replace or not exists(uri):
            parts = {"chunksize": part_bytes(draft.stat().st_size)} if is_s3(uri) else {}
            _ask(uri, lambda filesystem, key: filesystem.put_file(str(draft), key, **parts))


def is_s3(uri: str) -> bool:
    return uri.startswith(("s3://", "s3a://"))


def part_bytes(size: int) -> int:
    """So that S3 takes all parts of a file of that size."""
    return max(PART_BYTES, ceil_div(size, MOST_PARTS))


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


def local(uri: str) -> Path | None:
    path = uri.removeprefix("file://")
    return None if "://" in path else Path(path).absolute()


def current(uri: str) -> Path | None:
    """`local`, once this host has forgotten what it knew of that name.

    For up to a minute, an NFS client repeats its last answer on whether a file is there. Opening
    the folder makes it ask the server whether that has changed.
    """
    if path := local(uri):
        _revalidate(path.parent)
    return path


def _revalidate(folder: Path, may_be_new: bool = True) -> None:
    try:
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    except OSError as error:  # whatever is wanted there will give its own
        if may_be_new and isinstance(error, FileNotFoundError):
            _revalidate(folder.parent)
            _revalidate(folder, may_be_new=False)


@contextmanager
def _draft_in(folder: Path) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=DRAFT, dir=folder) as scratch,
        Path(scratch, WRITER).open("w+b") as writer,
    ):
        caches.hold(writer)
        yield Path(scratch, "new")


def _remove_from(filesystem: Any, key: str) -> None:
    """Some stores refuse a prefix's credentials a bulk deletion, and s3fs hides one that fails."""
    with suppress(PermissionError):
        filesystem.rm(key, recursive=True)
    filesystem.invalidate_cache()
    for left in filesystem.find(key):
        filesystem.rm_file(left)


def _place_unless_there(draft: Path, target: Path) -> None:
    try:
        os.link(draft, target)
    except OSError:  # it is there, or the file system has no links
        if not exists(str(target)):
            draft.replace(target)


def _ask(uri: str, request: Callable[[Any, str], T]) -> T:
    return patiently(lambda: request(*remote(uri)))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
