"""Sending a spec's local files to the service, each once, by its hash."""

import json
from pathlib import Path
from typing import Any

from skerry.faults import SkerryError, SpecError
from skerry.sdk.connection import Connection
from skerry.sdk.local import folder_files, glob_root, is_path, matches
from skerry.sdk.sender import Sender
from skerry.spec.paths import DATA_FIELDS, path_fields


class Uploader:
    def __init__(self, connection: Connection, *, data: bool = True, weights: bool = True) -> None:
        """A plan depends on no data and no weights, and a preview on no weights."""
        self._io, self._sender = connection.io, Sender(connection)
        self._data, self._weights = data, weights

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
        paths = await self._io.offload(matches, field, source) if is_path(source) else []
        if not paths:
            return source
        if (path := Path(source)) != paths[0]:  # a glob goes as a folder, and stays one source
            return await self._folder(field, glob_root(path), paths)
        if path.is_file():
            [sha256] = await self._files(field, [path])
            return f"upload://{sha256}/{path.name}"
        if not path.is_dir():
            raise SpecError.at(field, f"{path} is a pipe or a device. Save it as a file first.")
        files = folder_files(field, path, weights=self._weights)
        if not files:
            raise SpecError.at(field, f"the folder {path} holds no file to use.")
        return await self._folder(field, path, files)

    async def _folder(self, field: str, path: Path, files: list[Path]) -> str:
        names = [file.relative_to(path).as_posix() for file in files]
        hashes = dict(zip(names, await self._files(field, files), strict=True))
        [sha256] = await self._sender.send(field, [json.dumps(hashes).encode()])
        return f"upload://{sha256}/"

    async def _files(self, field: str, files: list[Path]) -> list[str]:
        stays = not self._data and field in DATA_FIELDS
        return await self._sender.send(field, [b"\n"] * len(files) if stays else files)
