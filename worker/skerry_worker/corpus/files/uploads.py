"""Uploads in a spec: `upload://SHA256/name.jsonl`, or `upload://SHA256/` for a folder."""

import json
import re
from pathlib import Path

from skerry.storage import fetch, join
from skerry_worker.errors import InputError

SCHEME = "upload://"
SHA256 = re.compile(r"[0-9a-f]{64}")
MAX_MAP_BYTES = 2**26


def parse_upload(uri: str, field: str) -> tuple[str, str]:
    """The hash and the file's name, which is empty for a folder."""
    sha256, _, name = uri.removeprefix(SCHEME).partition("/")
    if not SHA256.fullmatch(sha256):
        raise InputError(field, f"{uri} is neither {SCHEME}SHA256/name nor {SCHEME}SHA256/.")
    return sha256, name


def fetch_upload(sha256: str, name: str, storage: str, field: str) -> Path:
    try:
        return fetch(join(storage, "files", sha256))
    except FileNotFoundError:
        raise not_uploaded(name, field) from None


def not_uploaded(name: str, field: str) -> InputError:
    return InputError(field, f"{name} is not among the uploads. Upload it again.")


def folder_map(sha256: str, storage: str, field: str) -> dict[str, str]:
    """An uploaded folder's hashes by relative path."""
    uri = f"{SCHEME}{sha256}/"
    path = fetch_upload(sha256, uri, storage, field)
    try:
        files = json.loads(path.read_bytes()) if path.stat().st_size <= MAX_MAP_BYTES else None
    except (ValueError, RecursionError):
        files = None
    if not isinstance(files, dict) or not all(
        isinstance(value, str) and SHA256.fullmatch(value) for value in files.values()
    ):
        raise InputError(
            field,
            f"{uri} is not a folder, which is a JSON map of paths to SHA-256 hashes. "
            f"If it is a file, add its name: {uri}name.jsonl.",
        )
    for name in files:
        if not stays_inside(name):
            raise InputError(field, f"{uri} holds {name!r}, which is not a path inside the folder.")
    return files


def stays_inside(path: str) -> bool:
    return "\0" not in path and not {"", ".", ".."} & set(path.split("/"))
