"""Workers' output, read from the files that supervisors write to storage."""

from __future__ import annotations

import json
import re
from datetime import UTC, datetime

import fsspec

from skerry.faults import SpecError
from skerry.job import LogLine, LogPage

_CURSOR = re.compile(r"(\d+-\d+)\.(\d{1,9})")


def logs_folder(storage: str, job_id: str) -> str:
    return f"{storage.rstrip('/')}/jobs/{job_id}/logs"


def read_logs(
    storage: str, job_id: str, rank: int | None, cursor: str | None, limit: int
) -> LogPage:
    """Lines in the order of their arrival. Raises `SpecError` for a cursor that no page gave."""
    first, skip = "", 0
    if cursor:
        if not (match := _CURSOR.fullmatch(cursor)):
            raise SpecError.at(
                "cursor", "pass the `next` or `tail` of the page before, or nothing."
            )
        first, skip = match[1], int(match[2])
    files, folder = fsspec.url_to_fs(logs_folder(storage, job_id))
    files.invalidate_cache(folder)
    try:
        paths = [path for path in files.ls(folder, detail=False) if path.endswith(".json")]
    except FileNotFoundError:
        paths = []
    lines: list[LogLine] = []
    for name in sorted(path.rpartition("/")[2].removesuffix(".json") for path in paths):
        if name < first:
            continue
        chunk = json.loads(files.cat_file(f"{folder}/{name}.json"))
        for index, (writer, when, text) in enumerate(chunk["lines"]):
            if (name == first and index < skip) or rank not in (None, writer):
                continue
            if len(lines) == limit:
                return LogPage(items=lines, next=f"{name}.{index}")
            time = datetime.fromtimestamp(when, UTC)
            lines.append(LogLine(rank=writer, attempt=chunk["attempt"], time=time, text=text))
        cursor = f"{name}.{len(chunk['lines'])}"
    return LogPage(items=lines, tail=cursor)
