"""Uploads and exports, in the one place that all nodes share."""

import hashlib
import io
import json
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from skerry import storage
from skerry.faults import SpecError
from skerry.job import Artifact
from skerry.storage import patiently, writing
from skerry_service import s3
from skerry_service.errors import StartError
from skerry_service.inventory import INCOMING, UPLOADS, Inventory
from skerry_service.job_folder import JOBS, LAYOUT_FILE, job_folder

LAYOUT = 1
CHUNK_BYTES = 2**20


class Storage:
    def __init__(self, uri: str) -> None:
        self.uri = uri.rstrip("/") if "://" in uri else str(Path(uri).expanduser().resolve())
        self._wanted: dict[str, float] = {}
        """When each upload was last sent or found, as it is before any job names it."""
        self._wanting = threading.Lock()
        try:
            self._check_layout()
        except Exception as error:  # each fsspec backend has errors of its own
            raise StartError(f"--storage: cannot use {uri}: {error}") from None

    def upload_size(self, sha256: str) -> int | None:
        """None if there is no such upload."""
        with self._wanting:
            is_new, self._wanted[sha256] = sha256 not in self._wanted, time.monotonic()
        try:
            return storage.size_of(self._upload(sha256))
        except FileNotFoundError:
            if is_new:
                self._wanted.pop(sha256, None)
            return None

    def read_upload(self, sha256: str) -> bytes:
        with storage.open_file(self._upload(sha256)) as file:
            return file.read()

    def receive(self, sha256: str, most_bytes: int = s3.LARGEST_FILE) -> "Incoming":
        sink: s3.Upload | _Draft
        if storage.is_s3(self.uri):
            sink = s3.Upload(s3.Bucket(self.uri), f"{UPLOADS}/{sha256}", most_bytes)
        else:
            sink = _Draft(f"{self.uri}/{INCOMING}/{secrets.token_hex(8)}", self._upload(sha256))
        return Incoming(sink, sha256, partial(self.upload_size, sha256))

    def delete_upload(self, sha256: str) -> None:
        storage.remove(self._upload(sha256))

    @contextmanager
    def unwanted(self, sha256: str, seconds: float) -> Iterator[bool]:
        """Whether nobody has asked for an upload for so long. Meanwhile nobody can."""
        with self._wanting:
            yield time.monotonic() - self._wanted.get(sha256, -float("inf")) > seconds

    def artifacts(self, job_id: str, model: str) -> list[Artifact]:
        """The export's plain files, by path."""
        return files_in(f"{job_folder(self.uri, job_id)}/{model}")

    def read_artifact(
        self, job_id: str, model: str, artifact: Artifact, part: range
    ) -> Iterator[bytes]:
        return read_part(f"{job_folder(self.uri, job_id)}/{model}/{artifact.path}", part)

    def delete_job(self, job_id: str) -> None:
        storage.remove(job_folder(self.uri, job_id))
        inventory = Inventory(self.uri)
        for draft in list(inventory.drafts(f"{JOBS}/{job_id}")):  # in S3 they are in no folder
            inventory.discard(draft)

    def try_writing(self) -> int | None:
        """Returns the free bytes, where they are known. Raises `StorageError`."""
        with storage.publish(trial := f"{self.uri}/{INCOMING}/trial") as path:
            path.write_bytes(b"?")
        storage.remove(trial)
        return storage.free_bytes(self.uri)

    def _upload(self, sha256: str) -> str:
        return f"{self.uri}/{UPLOADS}/{sha256}"

    def _check_layout(self) -> None:
        filesystem, root = storage.remote(self.uri)
        if storage.exists(marker := f"{self.uri}/{LAYOUT_FILE}"):
            with storage.open_file(marker) as file:
                if (found := json.load(file)["version"]) > LAYOUT:
                    raise ValueError(f"it has layout {found}, from a newer Skerry. Upgrade Skerry.")
        # An object store has no folders. It would try to create the bucket.
        for folder in () if filesystem.async_impl else (UPLOADS, INCOMING):
            filesystem.makedirs(f"{root}/{folder}", exist_ok=True)
        if not storage.exists(marker):
            layout = json.dumps({"version": LAYOUT}).encode()
            patiently(lambda: filesystem.pipe_file(f"{root}/{LAYOUT_FILE}", layout))


def files_in(folder: str) -> list[Artifact]:
    return [Artifact(path=path, size=size) for path, size in storage.sizes(folder).items()]


def read_part(uri: str, part: range) -> Iterator[bytes]:
    with storage.open_file(uri) as file:
        file.seek(part.start)
        while chunk := file.read(min(CHUNK_BYTES, part.stop - file.tell())):
            yield chunk


class _Draft:
    """A file that is written under one name, and then moved."""

    def __init__(self, uri: str, target: str) -> None:
        (self._fs, self._path), self._target = storage.remote(uri), storage.remote(target)[1]
        self._is_local = storage.local(uri) is not None
        with writing():
            self._file: io.IOBase = self._fs.open(self._path, "wb")

    def write(self, chunk: bytes) -> None:
        self._file.write(chunk)

    def finish(self) -> None:
        if self._is_local:
            self._file.flush()
            os.fsync(self._file.fileno())
        self._file.close()
        patiently(lambda: self._fs.mv(self._path, self._target))

    def discard(self) -> None:
        with suppress(OSError):
            self._file.close()
        self._fs.rm_file(self._path)


class Incoming:
    """An upload on its way. It gets its name only when it is whole and its hash is right."""

    def __init__(
        self, sink: s3.Upload | _Draft, sha256: str, stored_size: Callable[[], int | None]
    ) -> None:
        self._sink, self._stored_size = sink, stored_size
        self._expected, self._hash, self._size = sha256, hashlib.sha256(), 0

    @writing()
    def write(self, chunk: bytes) -> None:
        self._hash.update(chunk)
        self._size += len(chunk)
        self._sink.write(chunk)

    def verify(self) -> None:
        if (found := self._hash.hexdigest()) != self._expected:
            raise SpecError.at("sha256", f"the body's SHA-256 is {found}. Send it under that name.")

    @writing()
    def commit(self) -> None:
        self.verify()
        if self._stored_size() != self._size:  # those who read it would lose one that is replaced
            self._sink.finish()

    def close(self) -> None:
        """Discard whatever was not committed. What cannot be is left to a collection."""
        with suppress(OSError):
            self._sink.discard()
