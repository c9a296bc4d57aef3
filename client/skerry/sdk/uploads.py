"""Sending a spec's local files to the service, each once, by its hash."""

import hashlib
import json
from collections.abc import Sequence
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

from skerry.access import Limits
from skerry.faults import SkerryError, SpecError
from skerry.job import Page
from skerry.sdk.connection import Connection
from skerry.sdk.local import folder_files, is_path, matches
from skerry.spec.paths import DATA_FIELDS, path_fields
from skerry.walk import root_of

ASKED_AT_ONCE = 1000

Content = Path | bytes


class _Measured(NamedTuple):
    content: Content
    sha256: str
    size: int
    stamp: tuple[int, int]


class Uploader:
    """For one spec. A file that the spec names twice is read once."""

    def __init__(self, connection: Connection, *, data: bool = True, weights: bool = True) -> None:
        """A plan depends on no data and no weights, and a preview on no weights."""
        self._connection, self._io = connection, connection.io
        self._data, self._weights = data, weights
        self._limits: Limits | None = None
        self._sent: dict[Content, str] = {}

    async def upload(self, spec: dict[str, Any], but_for: object = None) -> None:
        """Upload each local path in `spec`, and put its `upload://` name in its place.

        The paths of the spec `but_for` are known to be the cluster's.
        """
        known = [holder[key] for _, holder, key in path_fields(but_for)]
        for field, holder, key in path_fields(spec):
            if holder[key] in known:
                continue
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
            return await self._folder(field, root_of(path), paths)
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
        [sha256] = await self._send(field, [json.dumps(hashes).encode()])
        return f"upload://{sha256}/"

    async def _files(self, field: str, files: list[Path]) -> list[str]:
        stays = not self._data and field in DATA_FIELDS
        return await self._send(field, [b"\n"] * len(files) if stays else files)

    async def _send(self, field: str, contents: Sequence[Content]) -> list[str]:
        """The hash of each, once the service has them all."""
        new = [content for content in dict.fromkeys(contents) if content not in self._sent]
        # A refusal from the service would be read only after the whole file had been sent.
        self._limits = self._limits or await self._connection.fetch(Limits, "GET", "/limits")
        await self._io.offload(_check_sizes, field, new, self._limits.upload_bytes)
        for start in range(0, len(new), ASKED_AT_ONCE):
            await self._send_missing(field, new[start : start + ASKED_AT_ONCE])
        return [self._sent[content] for content in contents]

    async def _send_missing(self, field: str, contents: Sequence[Content]) -> None:
        connection = self._connection
        measured = [await self._io.offload(_measure, content) for content in contents]
        by_hash = {each.sha256: each for each in measured}
        missing = await connection.fetch(Page[str], "POST", "/files/missing", json=list(by_hash))
        for sha256 in missing.items:
            await connection.retry(partial(self._put, field, by_hash[sha256]))
        self._sent |= {each.content: each.sha256 for each in measured}

    async def _put(self, field: str, what: _Measured) -> None:
        path, headers = f"/files/{what.sha256}", {"Content-Length": str(what.size)}
        try:
            with _open(what.content) as file:
                async with self._connection.open("PUT", path, file=file, headers=headers) as reply:
                    await reply.read()  # or its connection could not be used again
        except Exception:  # a wrong length and a wrong hash each fail in a way of their own
            if _stamp(what.content) != what.stamp:
                message = f"{what.content!s} changed while it was sent. Wait until it is whole."
                raise SpecError.at(field, message) from None
            raise


def _check_sizes(field: str, contents: Sequence[Content], limit: int) -> None:
    for content in contents:
        if isinstance(content, Path) and (size := content.stat().st_size) > limit:
            raise SpecError.at(
                field,
                f"{content} has {size:,} bytes, and the service takes {limit:,}. "
                "Split it, or ask the operator to raise --max-upload.",
            )


def _measure(content: Content) -> _Measured:
    stamp = _stamp(content)
    with _open(content) as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        return _Measured(content, sha256, file.seek(0, 2), stamp)


def _open(content: Content) -> Any:
    return BytesIO(content) if isinstance(content, bytes) else content.open("rb")


def _stamp(content: Content) -> tuple[int, int]:
    if isinstance(content, bytes):
        return len(content), 0
    status = content.stat()
    return status.st_size, status.st_mtime_ns
