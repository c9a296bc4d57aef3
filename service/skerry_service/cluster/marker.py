"""A fresh file in storage. A node that sees it shares the storage with the service."""

from contextlib import suppress

from skerry.storage import publish, remove


def place_marker(storage: str, name: str) -> str:
    with publish(uri := _uri(storage, name)) as path:
        path.touch()
    return uri


def remove_marker(storage: str, name: str) -> None:
    with suppress(OSError):
        remove(_uri(storage, name))


def _uri(storage: str, name: str) -> str:
    return f"{storage}/preflight/{name}"
