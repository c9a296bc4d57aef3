"""Fetching a job's model and metrics, so that no file and no model is ever there in part."""

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote

from skerry.faults import SkerryError
from skerry.job import Artifact
from skerry.sdk.connection import Connection
from skerry.sdk.errors import UnreachableError
from skerry.sdk.places import Folder, Place, RemoteFolder, Target, draft_name, located
from skerry.sdk.replacing import replace_model


async def download_model(
    connection: Connection,
    path: str,
    artifacts: list[Artifact],
    place: Place,
    confirm: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """An earlier model stays as it is until all of the new one has come, and `confirm` returns."""
    await connection.io.offload(place.check)
    await download_all(connection, path, [each for each in artifacts if each.is_trace], place)
    model, draft = [each for each in artifacts if not each.is_trace], draft_name()
    try:
        await download_all(connection, path, model, place, f"{draft}/")
        if confirm:
            await confirm()
        await connection.io.offload(replace_model, place, draft, [each.path for each in model])
    finally:
        with suppress(SkerryError):  # the first error is the one to report
            await connection.io.offload(place.remove, draft)


async def download_all(
    connection: Connection, path: str, artifacts: list[Artifact], place: Place, draft: str = ""
) -> None:
    for artifact in artifacts:
        name = Path(artifact.path)
        if name.anchor or ".." in name.parts:
            raise SkerryError(f"The service lists {artifact.path!r}, which is outside the model.")
        source = f"{path}/{quote(artifact.path)}"
        await download_into(connection, source, place, artifact.path, artifact.size, draft)


async def download_file(connection: Connection, path: str, target: Target) -> Path | str:
    if isinstance(where := located(target), Path):
        real = Path(os.path.realpath(where))  # a link stays
        await download_into(connection, path, Folder(real.parent), real.name)
        return where
    folder, _, name = where.rpartition("/")
    if not name or folder.endswith(":/"):
        raise SkerryError(f"{where} is a folder. Give the name of a file.")
    await download_into(connection, path, RemoteFolder(folder), name)
    return where


async def download_into(
    connection: Connection,
    path: str,
    place: Place,
    name: str,
    size: int | None = None,
    draft: str = "",
) -> None:
    if isinstance(target := place.at(name), Path):
        if target.exists() and not target.is_file():
            raise SkerryError(f"{target} is a folder, a pipe or a device. Give the name of a file.")
        if files := [parent for parent in target.parents if parent.is_file()]:
            raise SkerryError(f"{files[0]} is a file. Give the name of a folder.")
    try:
        with place.scratch() as part:
            await connection.retry(partial(_attempt, connection, path, part, name, size))
            await connection.io.offload(place.put, part, draft + name)
    except OSError as error:
        if error.errno:  # it names the draft, or no file at all
            error.filename = str(target)
        raise


async def _attempt(
    connection: Connection, path: str, part: Path, name: str, size: int | None
) -> None:
    async with connection.open("GET", path) as reply:
        part.parent.mkdir(parents=True, exist_ok=True)
        with part.open("wb") as file:
            async for chunk in reply.chunks:
                await connection.io.offload(file.write, chunk)
    if size not in (None, got := part.stat().st_size):
        raise UnreachableError(f"{name} came with {got} of {size} bytes.")
