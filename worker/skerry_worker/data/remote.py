"""Data that stays where it is: in S3, or on the Hugging Face Hub."""

import re
from typing import Any

from skerry_worker.errors import InputError
from skerry_worker.storage import remote

WILDCARD = re.compile(r"[*?[]")
ADVICE = {
    "s3": "Check the address, and that the workers have the s3 extra and AWS credentials.",
    "hf": "A data set is hf://datasets/OWNER/NAME/PATH. A private one needs the workers' HF_TOKEN.",
}


def find(uri: str, field: str) -> tuple[dict[str, dict[str, Any]], bool]:
    """The files of a file, a folder or a glob by relative name, and whether it is a file."""
    scheme = uri.partition("://")[0]
    if scheme not in ADVICE or "::" in uri:
        raise InputError(field, f"{uri} is not a path, an upload, or an s3:// or hf:// URI.")
    try:
        filesystem, path = remote(uri.rstrip("/"))
        wildcard = WILDCARD.search(path)
        if wildcard:
            matches = list(filesystem.glob(path, detail=True).values())
        else:
            matches = [filesystem.info(path)]
        files = [match for match in matches if match["type"] == "file"]
        is_file = bool(files) and not wildcard
        for folder in (match for match in matches if match["type"] == "directory"):
            files += filesystem.find(folder["name"], detail=True).values()
    except Exception as error:  # each file system has errors of its own
        absent = isinstance(error, FileNotFoundError)
        problem = f"found no file at {uri}" if absent else f"cannot list {uri} ({cause_of(error)})"
        raise InputError(field, f"{problem}. {ADVICE[scheme]}") from None
    # By depth, since the Hub may spell a revision another way than the user did.
    depth = path[: wildcard.start()].count("/") if wildcard else path.count("/") + (not is_file)
    found = {}
    for info in files:
        if info["type"] == "file" and not info["name"].endswith("/"):  # S3's mark of a folder
            name, stamp = f"{scheme}://{info['name']}", _stamp(info)
            place = {"name": name, "uri": name, "size": info["size"]}
            found[info["name"].split("/", depth)[-1]] = place | {"stamp": stamp, "content": stamp}
    return found, is_file


def stamp(uri: str) -> str:
    filesystem, path = remote(uri)
    return _stamp(filesystem.info(path))


def cause_of(error: Exception) -> str:
    said = getattr(error, "strerror", None) or str(error)
    return said.strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _stamp(info: dict[str, Any]) -> str:
    """The store's own hash of the content, which saves reading it."""
    digest = info.get("ETag") or info.get("blob_id") or info["xet_hash"]
    digest = digest.strip('"')  # an ETag comes in quotes
    return f"{digest} {info['size']}"
