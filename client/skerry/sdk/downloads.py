"""Fetching a job's model and metrics, so that no file is ever there in part."""

import re
import secrets
from functools import partial
from pathlib import Path
from urllib.parse import quote

from skerry.faults import SkerryError
from skerry.job import Artifact
from skerry.sdk.connection import Connection
from skerry.sdk.errors import UnreachableError

WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json")


async def download(
    connection: Connection, path: str, artifacts: list[Artifact], folder: Path
) -> None:
    for artifact in artifacts:
        name = Path(artifact.path)
        if name.anchor or ".." in name.parts:
            raise SkerryError(f"The service lists {artifact.path!r}, which is outside the model.")
        source = f"{path}/{quote(artifact.path)}"
        await download_file(connection, source, folder / name, artifact.size)


def remove_earlier_weights(artifacts: list[Artifact], folder: Path) -> None:
    """transformers could load them in place of the new ones."""
    kept = {artifact.path for artifact in artifacts}
    for file in folder.iterdir():
        if WEIGHTS.fullmatch(file.name) and file.name not in kept:
            file.unlink()


async def download_file(
    connection: Connection, path: str, target: Path, size: int | None = None
) -> None:
    if target.exists() and not target.is_file():
        raise SkerryError(f"{target} is a folder, a pipe or a device. Give the name of a file.")
    if files := [parent for parent in target.parents if parent.is_file()]:
        raise SkerryError(f"{files[0]} is a file. Give the name of a folder.")
    try:
        await connection.retry(partial(_attempt, connection, path, target, size))
    except OSError as error:
        if error.errno:  # it names the draft, or no file at all
            error.filename = str(target)
        raise


async def _attempt(connection: Connection, path: str, target: Path, size: int | None) -> None:
    async with connection.open("GET", path) as reply:
        target.parent.mkdir(parents=True, exist_ok=True)
        part = target.with_name(f".{secrets.token_hex(8)}.part")
        try:
            with part.open("wb") as file:
                async for chunk in reply.chunks:
                    await connection.io.offload(file.write, chunk)
            if size not in (None, got := part.stat().st_size):
                raise UnreachableError(f"{target.name} came with {got} of {size} bytes.")
            part.replace(target)
        finally:
            part.unlink(missing_ok=True)
