"""Fetching an exported model, so that no file is ever there in part."""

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
        await connection.retry(partial(_download_file, connection, path, artifact, folder / name))


def remove_earlier_weights(artifacts: list[Artifact], folder: Path) -> None:
    """transformers could load them in place of the new ones."""
    kept = {artifact.path for artifact in artifacts}
    for file in folder.iterdir():
        if WEIGHTS.fullmatch(file.name) and file.name not in kept:
            file.unlink()


async def _download_file(
    connection: Connection, path: str, artifact: Artifact, target: Path
) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    part = target.with_name(f".{target.name}.{secrets.token_hex(4)}.part")
    try:
        async with connection.open("GET", f"{path}/{quote(artifact.path)}") as reply:
            with part.open("wb") as file:
                async for chunk in reply.chunks:
                    await connection.io.offload(file.write, chunk)
        if (size := part.stat().st_size) != artifact.size:
            raise UnreachableError(f"{artifact.path} came with {size} of {artifact.size} bytes.")
        part.replace(target)
    finally:
        part.unlink(missing_ok=True)
