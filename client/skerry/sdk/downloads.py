"""Fetching an exported model, so that no file is ever there in part."""

import secrets
from functools import partial
from pathlib import Path
from urllib.parse import quote

from skerry.faults import SkerryError
from skerry.job import Artifact
from skerry.sdk.connection import Connection
from skerry.sdk.errors import UnreachableError

WHOLE_WEIGHTS = "model.safetensors"


async def download(
    connection: Connection, path: str, artifacts: list[Artifact], folder: Path
) -> None:
    for artifact in artifacts:
        name = Path(artifact.path)
        if name.anchor or ".." in name.parts:
            raise SkerryError(f"The service lists {artifact.path!r}, which is outside the model.")
        await connection.retry(partial(_download_file, connection, path, artifact, folder / name))
    names = {artifact.path for artifact in artifacts}
    if f"{WHOLE_WEIGHTS}.index.json" in names and WHOLE_WEIGHTS not in names:
        # transformers would load an earlier model's single file rather than these shards.
        (folder / WHOLE_WEIGHTS).unlink(missing_ok=True)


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
