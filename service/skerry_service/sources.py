"""What a spec may reach: uploads, the operator's data roots, and models on the Hub."""

import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from skerry.faults import Fault
from skerry_service.storage import Storage

SHA256 = "[0-9a-f]{64}"
MAX_FOLDER_MAP_BYTES = 16 * 2**20

_UPLOAD = re.compile(f"upload://({SHA256})/(.*)", re.DOTALL)
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class _Unreachable(Exception):
    """Says why, to the user."""


class Sources:
    def __init__(self, storage: Storage, data_roots: Sequence[Path]) -> None:
        self._storage = storage
        self._roots = data_roots

    def check(self, document: Any) -> tuple[list[Fault], set[str]]:
        """The faults of what a spec names, and the uploads that it needs.

        It takes a spec that has other faults too, so that all can be told at once.
        """
        faults: list[Fault] = []
        uploads: set[str] = set()
        for field, name in _named(document):
            is_model = field.startswith("model.")
            try:
                if name.startswith("upload://"):
                    uploads |= self._check_upload(name, is_model)
                elif name.startswith("/"):
                    self._check_path(name, is_model)
                elif not (is_model and _HUB_ID.fullmatch(name)):
                    hub = "a Hugging Face id, " if is_model else ""
                    raise _Unreachable(
                        f"{name} is not {hub}an upload:// or an absolute path under a --data-root. "
                        "`skerry submit` and the SDK upload local files."
                    )
            except _Unreachable as error:
                faults.append(Fault(field=field, message=str(error)))
            except OSError as error:
                faults.append(Fault(field=field, message=f"cannot read {name}: {error.strerror}."))
        return faults, uploads

    def _check_upload(self, name: str, is_model: bool) -> set[str]:
        match = _UPLOAD.fullmatch(name)
        if not match or (match[2] and (is_model or not _is_relative(match[2]))):
            file = "" if is_model else "upload://SHA256/name.jsonl for a file, or "
            raise _Unreachable(f"{name} is malformed. Write {file}upload://SHA256/ for a folder.")
        sha256, file = match.groups()
        size = self._size(sha256, name)
        if file:
            return {sha256}
        members = self._folder(sha256) if size <= MAX_FOLDER_MAP_BYTES else None
        if not members:
            raise _Unreachable(
                f"{name} is not a folder: a JSON map, of up to {MAX_FOLDER_MAP_BYTES >> 20} MiB, "
                "from relative paths to SHA-256 hashes. For a file, add its name after the slash."
            )
        for path, member in members.items():
            self._size(member, f"{path} of {name}")
        return {sha256, *members.values()}

    def _size(self, sha256: str, what: str) -> int:
        size = self._storage.upload_size(sha256)
        if size is None:
            raise _Unreachable(f"{what} has not been uploaded. PUT it to /v1/files/{sha256}.")
        return size

    def _folder(self, sha256: str) -> dict[str, str] | None:
        try:
            members = json.loads(self._storage.read_upload(sha256))
        except (ValueError, RecursionError):
            return None
        sound = isinstance(members, dict) and all(
            _is_relative(path) and isinstance(member, str) and re.fullmatch(SHA256, member)
            for path, member in members.items()
        )
        return members if sound else None

    def _check_path(self, name: str, is_model: bool) -> None:
        # Confined before anything is looked at, so that no answer tells what lies outside.
        path = Path(name)
        self._confine(path, name)
        base = next(p for p in (path, *path.parents) if not glob.has_magic(str(p)) or p.exists())
        self._confine(base, name)
        pattern = path.relative_to(base)
        if ".." in pattern.parts:
            raise _Unreachable(f"{name} has .. after a wildcard. Write the path without it.")
        try:
            found = list(base.glob(str(pattern))) if pattern.parts else [path]
        except ValueError as error:
            raise _Unreachable(f"{name} is not a valid glob. {error}.") from None
        if not found or not base.exists():
            raise _Unreachable(f"the server finds nothing at {name}.")
        if is_model and not path.is_dir():
            raise _Unreachable(f"{name} is not a folder.")
        self._confine_links(found, name)

    def _confine_links(self, pending: list[Path], name: str) -> None:
        seen: set[Path] = set()
        while pending:
            real = self._confine(pending.pop(), name)
            if real not in seen and real.is_dir():
                seen.add(real)
                with os.scandir(real) as entries:
                    pending += [Path(e) for e in entries if e.is_symlink() or e.is_dir()]

    def _confine(self, path: Path, name: str) -> Path:
        real = Path(os.path.realpath(path))
        if any(real.is_relative_to(root) for root in self._roots):
            return real
        roots = ", ".join(map(str, self._roots)) or "it has none"
        link = f", through the link {path}" if path.is_symlink() else ""
        raise _Unreachable(
            f"{name} leads outside the server's --data-root folders ({roots}){link}. "
            "Upload it, or ask the operator to add a --data-root."
        )


def _named(document: Any) -> Iterator[tuple[str, str]]:
    for field in ("model.name", "model.tokenizer", "data.train", "data.eval"):
        value = document
        for key in field.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        for name in value if isinstance(value, list) else [value]:
            if isinstance(name, str) and name and "\0" not in name:
                yield field, name


def _is_relative(path: str) -> bool:
    return "\0" not in path and not {"", ".", ".."} & set(path.split("/"))
