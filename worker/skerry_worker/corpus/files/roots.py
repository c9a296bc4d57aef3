"""The server's data roots, held against the file that was opened.

A name can lead elsewhere by the time it is opened. A descriptor cannot, so the kernel is asked
where that is, and the file is read through it.
"""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from skerry.messages.tasks import Bounds
from skerry_worker.errors import InputError

STAND_INS = "skerry-pinned-"
ABANDONED_S = 60

_bounds: Bounds | None = None


def confine(bounds: Bounds | None) -> None:
    """From now on this process reads users' paths only under `roots`, and none under `private`."""
    global _bounds
    _bounds = None if bounds == Bounds(roots=["/"], private=[]) else bounds


def open_within(path: Path, name: str, field: str) -> BinaryIO:
    """`name` is what a refusal calls the file. It never tells where a link led."""
    if _bounds is None:
        return path.open("rb")
    descriptor = _checked(path, name, field)
    try:
        return _through(descriptor).open("rb")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(descriptor)


def checked_folder(folder: Path, patterns: Sequence[str], field: str) -> Path:
    """The folder's files that match, for libraries that open files by name.

    Each is a link to a checked descriptor, so it is good in this process alone.
    """
    if _bounds is None:
        return folder
    os.close(_checked(folder, str(folder), field))
    stand_in = _stand_in(folder)
    for path in (path for pattern in patterns for path in folder.glob(pattern)):
        link = stand_in / path.relative_to(folder)
        if not link.is_symlink() and path.is_file():
            target = _through(_checked(path, str(folder), field))
            if target.is_file():  # or it has become a folder, whose files nobody has checked
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(target)
    return stand_in


def _checked(path: Path, name: str, field: str) -> int:
    assert _bounds is not None
    descriptor = os.open(path, os.O_PATH)  # which reads nothing, and waits for no pipe or device
    real = Path(str(_through(descriptor).readlink()).removesuffix(" (deleted)"))
    private = [*_bounds.private, *map(os.path.realpath, _bounds.private)]
    if any(map(real.is_relative_to, private)):
        problem = "reaches the server's own files. Name another path."
    elif not any(map(real.is_relative_to, _bounds.roots)):
        problem = (
            "leads outside the server's --data-root folders on the worker's node. Upload it, or "
            "ask the operator to give the root the same real path there."
        )
    else:
        return descriptor
    os.close(descriptor)
    raise InputError(field, f"{name} {problem}")


def _through(descriptor: int) -> Path:
    return Path(f"/proc/self/fd/{descriptor}")


@cache
def _stand_in(folder: Path) -> Path:
    """Tasks end without cleaning up, so each locks its own and removes those that nobody holds."""
    for old in Path(tempfile.gettempdir()).glob(f"{STAND_INS}*"):
        with suppress(OSError):
            if time.time() - old.stat().st_mtime > ABANDONED_S:
                os.close(_locked(old))
                shutil.rmtree(old)
    _locked(new := Path(tempfile.mkdtemp(prefix=STAND_INS)))
    return new


def _locked(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
