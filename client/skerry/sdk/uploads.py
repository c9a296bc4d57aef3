"""Sending a spec's local files to the service, each once, by its hash."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

from skerry.faults import SkerryError, SpecError
from skerry.sdk.connection import Connection
from skerry.sdk.errors import NotFoundError
from skerry.sdk.local import folder_files, glob_root, is_path, matches
from skerry.spec.paths import DATA_FIELDS, path_fields


@dataclass(frozen=True)
class Uploader:
    connection: Connection
    data: bool = True
    weights: bool = True
    """A plan depends on neither, and a preview on no weights, so their bytes stay here."""

    async def upload(self, spec: dict[str, Any]) -> None:
        """Upload each local path in `spec`, and put its `upload://` name in its place."""
        for field, holder, key in path_fields(spec):
            try:
                holder[key] = await self._source(field, holder[key])
            except SkerryError:
                raise
            except OSError as error:
                raise SpecError.at(
                    field, f"cannot read {error.filename}: {error.strerror}."
                ) from None

    async def _source(self, field: str, source: Any) -> Any:
        paths = await self.connection.io.offload(matches, field, source) if is_path(source) else []
        if not paths:
            return source
        if (path := Path(source)) != paths[0]:  # a glob goes as a folder, and stays one source
            return await self._folder(field, glob_root(path), paths)
        if path.is_file():
            return f"upload://{await self._file(field, path)}/{path.name}"
        if not path.is_dir():
            raise SpecError.at(field, f"{path} is a pipe or a device. Save it as a file first.")
        files = folder_files(field, path, weights=self.weights)
        if not files:
            raise SpecError.at(field, f"the folder {path} holds no file to use.")
        return await self._folder(field, path, files)

    async def _folder(self, field: str, path: Path, files: list[Path]) -> str:
        hashes = {
            file.relative_to(path).as_posix(): await self._file(field, file) for file in files
        }
        return f"upload://{await self._put(lambda: BytesIO(json.dumps(hashes).encode()))}/"

    async def _file(self, field: str, path: Path) -> str:
        if not self.data and field in DATA_FIELDS:
            return await self._put(lambda: BytesIO(b"\n"))
        return await self._put(lambda: path.open("rb"))

    async def _put(self, reopen: Callable[[], BinaryIO]) -> str:
        digest, size = await self.connection.io.offload(_measure, reopen)
        path, headers = f"/files/{digest}", {"Content-Length": str(size)}

        async def attempt() -> None:
            with reopen() as file:
                async with self.connection.open("PUT", path, file=file, headers=headers):
                    pass

        try:
            await self.connection.send("HEAD", path)
        except NotFoundError:
            await self.connection.retry(attempt)
        return digest


def _measure(reopen: Callable[[], Any]) -> tuple[str, int]:
    with reopen() as file:
        return hashlib.file_digest(file, "sha256").hexdigest(), file.seek(0, 2)
