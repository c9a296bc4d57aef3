"""A fresh file in storage. A node that sees it shares the storage with the service."""

from contextlib import suppress

import fsspec


def place_marker(storage: str, name: str) -> str:
    files, path = fsspec.url_to_fs(uri := _uri(storage, name))
    files.makedirs(path.rpartition("/")[0], exist_ok=True)
    files.pipe_file(path, b"")
    return uri


def remove_marker(storage: str, name: str) -> None:
    files, path = fsspec.url_to_fs(_uri(storage, name))
    with suppress(OSError):
        files.rm_file(path)


def _uri(storage: str, name: str) -> str:
    return f"{storage}/preflight/{name}"
