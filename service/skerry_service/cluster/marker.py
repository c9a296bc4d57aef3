"""A fresh file in storage. A node that sees it shares the storage with the service.

A job's stays until the job is released, which is how ranks behind a cut link learn of that.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from skerry.storage import names, publish, remove
from skerry_service.job_folder import MARKERS


def place_marker(storage: str, name: str) -> str:
    with publish(uri := f"{storage}/{MARKERS}/{name}.{uuid.uuid4().hex}") as path:
        path.touch()
    return uri


def remove_marker(storage: str, name: str) -> None:
    with suppress(OSError):
        for found in names(folder := f"{storage}/{MARKERS}"):
            if found.partition(".")[0] == name:
                remove(f"{folder}/{found}")


@contextmanager
def temporary_marker(storage: str) -> Iterator[str]:
    marker = place_marker(storage, name := uuid.uuid4().hex)
    try:
        yield marker
    finally:
        remove_marker(storage, name)
