"""Workers' output, read from the files that supervisors write to storage."""

import json
import re
from datetime import UTC, datetime

from skerry.faults import SpecError
from skerry.job import LogLine, LogPage
from skerry.storage import names, open_file
from skerry_service.job_folder import job_folder

_CURSOR = re.compile(r"(\d+-\d+)\.(\d{1,9})")


def logs_folder(storage: str, job_id: str) -> str:
    return job_folder(storage, job_id, "logs")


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
    folder = logs_folder(storage, job_id)
    lines: list[LogLine] = []
    for name in [name.removesuffix(".json") for name in names(folder) if name.endswith(".json")]:
        if name < first:
            continue
        with open_file(f"{folder}/{name}.json") as file:
            chunk = json.load(file)
        for index, (writer, when, text) in enumerate(chunk["lines"]):
            if (name == first and index < skip) or rank not in (None, writer):
                continue
            if len(lines) == limit:
                return LogPage(items=lines, next=f"{name}.{index}")
            time = datetime.fromtimestamp(when, UTC)
            lines.append(LogLine(rank=writer, attempt=chunk["attempt"], time=time, text=text))
        cursor = f"{name}.{len(chunk['lines'])}"
    return LogPage(items=lines, tail=cursor)
