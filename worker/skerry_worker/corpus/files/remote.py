"""Data that stays where it is: in S3, or on the Hugging Face Hub.

The Hub allows few API calls. A commit's files never change, so once they are listed, reading them
takes none: neither to open one nor to check it afterwards.
"""

import io
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, BinaryIO, NamedTuple, TypedDict

import huggingface_hub as hub

from skerry.retries import is_passing, retried
from skerry.storage import READ_AHEAD_BYTES, remote
from skerry_worker.errors import InputError

WILDCARD = re.compile(r"[*?[]")
ADVICE = {
    "s3": "Check the address, and that the workers have the s3 extra and AWS credentials.",
    "hf": "A data set is hf://datasets/OWNER/NAME/PATH. A private one needs the workers' HF_TOKEN.",
}


class Found(NamedTuple):
    """The fields of a `DataFile` that say where it is and what it holds."""

    name: str
    uri: str
    size: int
    content: str | None = None
    stamp: str | None = None


Listing = tuple[dict[str, Found], bool]
"""The files of a file, a folder or a glob by relative name, and whether it is a file."""


class _Info(TypedDict, total=False):
    """What fsspec tells of a file or a folder."""

    name: str
    type: str
    size: int
    ETag: str
    blob_id: str
    xet_hash: str


def is_remote(uri: str) -> bool:
    return "://" in uri and not uri.startswith(("/", "file://"))


def find(uri: str, field: str) -> Listing:
    scheme = uri.partition("://")[0]
    if scheme not in ADVICE or "::" in uri:
        raise InputError(field, f"{uri} is not a path, an upload, or an s3:// or hf:// URI.")
    try:
        return retried(_find_on_hub if _is_in_repository(uri) else _find, uri.rstrip("/"))
    except Exception as error:  # each file system has errors of its own
        absent = isinstance(error, FileNotFoundError)
        problem = f"found no file at {uri}" if absent else f"cannot list {uri} ({cause_of(error)})"
        advice = "It kept failing. Try again later." if is_passing(error) else ADVICE[scheme]
        raise InputError(field, f"{problem}. {advice}") from None


def reader(uri: str, size: int) -> BinaryIO:
    """The file, read in ranges, so that a passing error repeats only one. Raises `OSError`."""
    if _is_in_repository(uri):
        fetch = partial(_read_from_hub, uri)
    else:
        filesystem, path = remote(uri)
        fetch = partial(_read_range, filesystem, path)
    return io.BufferedReader(_Ranges(fetch, size), max(min(size, READ_AHEAD_BYTES), 1))


def stamp(uri: str) -> str:
    """Raises `OSError`."""
    filesystem, path = remote(uri)
    return _stamp(_ask(filesystem.info, path))


def cause_of(error: Exception) -> str:
    said = getattr(error, "strerror", None) or str(error)
    return said.strip().partition("\n")[0].rstrip(".") or type(error).__name__


class _Ranges(io.RawIOBase):
    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size, self._at = fetch, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._size}[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        if (length := min(len(buffer), self._size - self._at)) <= 0:
            return 0
        data = _ask(self._fetch, self._at, self._at + length)
        if len(data) != length:
            raise OSError("its size has changed since it was listed")
        buffer[:length] = data
        self._at += length
        return length


def _ask(call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return retried(call, *arguments)
    except OSError:
        raise
    except Exception as error:  # an HTTP client's own
        raise OSError(cause_of(error)) from error


def _read_range(filesystem: Any, path: str, start: int, stop: int) -> bytes:
    return filesystem.cat_file(path, start=start, end=stop)


def _is_in_repository(uri: str) -> bool:
    """The Hub's buckets have no commits, and are read like any other store."""
    return uri.startswith("hf://") and not uri.startswith("hf://buckets/")


def _read_from_hub(uri: str, start: int, stop: int) -> bytes:
    place = hub.parse_hf_uri(uri)
    url = hub.hf_hub_url(
        place.id, place.path_in_repo, repo_type=place.type, revision=place.revision
    )
    headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    response = hub.get_session().get(
        url,
        headers=hub.utils.build_hf_headers() | headers,
        timeout=hub.constants.HF_HUB_DOWNLOAD_TIMEOUT,
        follow_redirects=True,
    )
    hub.hf_raise_for_status(response)
    is_whole = response.status_code == 200  # a mirror may ignore the range
    return bytes(response.content[start:stop] if is_whole else response.content)


def _find(uri: str) -> Listing:
    files, is_file = _list(*remote(uri))
    found = {}
    for name, info in files.items():
        own = f"{uri.partition('://')[0]}://{info['name']}"
        found[name] = Found(own, own, info["size"], content=_stamp(info), stamp=_stamp(info))
    return found, is_file


def _find_on_hub(uri: str) -> Listing:
    place = hub.parse_hf_uri(uri)
    try:
        about = hub.HfApi().repo_info(
            place.id,
            repo_type=place.type,
            revision=place.revision,
            timeout=hub.constants.HF_HUB_ETAG_TIMEOUT,
        )
    except (hub.errors.RepositoryNotFoundError, hub.errors.RevisionNotFoundError) as error:
        raise FileNotFoundError(uri) from error
    prefix = hub.constants.REPO_TYPES_URL_PREFIXES.get(place.type, "")
    root, path = f"{prefix}{place.id}@{about.sha}", place.path_in_repo
    # The file system is shared, and with it the listings that it has seen.
    files, is_file = _list(hub.HfFileSystem(), f"{root}/{path}".rstrip("/"))
    as_given = uri.removesuffix(path).rstrip("/")
    found = {}
    for name, info in files.items():
        shown = as_given + info["name"].removeprefix(root)
        found[name] = Found(shown, f"hf://{info['name']}", info["size"], _stamp(info))
    return found, is_file


def _list(filesystem: Any, path: str) -> tuple[dict[str, _Info], bool]:
    if wildcard := WILDCARD.search(path):
        matches = _glob(filesystem, path)
    else:
        matches = [filesystem.info(path)]
    files = [match for match in matches if match["type"] == "file"]
    is_file = bool(files) and not wildcard
    for folder in (match for match in matches if match["type"] == "directory"):
        files += filesystem.find(folder["name"], detail=True).values()
    depth = path[: wildcard.start()].count("/") if wildcard else path.count("/") + (not is_file)
    return {
        info["name"].split("/", depth)[-1]: info
        for info in files
        if info["type"] == "file" and not info["name"].endswith("/")  # S3's mark of a folder
    }, is_file


def _glob(filesystem: Any, path: str) -> list[_Info]:
    if "s3" not in filesystem.protocol or "**" in path:
        return list(filesystem.glob(path, detail=True).values())
    # To a limited depth, s3fs's glob takes a folder that it failed to list for an empty one.
    bucket, *names = path.split("/")
    first = next((at for at, name in enumerate(names) if WILDCARD.search(name)), 0)
    matches: list[_Info] = [{"name": "/".join([bucket, *names[:first]]), "type": "directory"}]
    for pattern in names[first:]:
        folders = [match["name"] for match in matches if match["type"] == "directory"]
        listed = (info for folder in folders for info in filesystem.ls(folder, detail=True))
        matches = [info for info in listed if fnmatchcase(info["name"].split("/")[-1], pattern)]
    return matches


def _stamp(info: _Info) -> str:
    """The store's own hash of the content, which saves reading it."""
    digest = info.get("ETag") or info.get("blob_id") or info["xet_hash"]
    digest = digest.strip('"')  # an ETag comes in quotes
    return f"{digest} {info['size']}"
