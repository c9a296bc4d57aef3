"""A reader for each file format, chosen by the file's name."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import PurePath

from skerry_worker.data.decoding import BOM, read_blocks, read_lines
from skerry_worker.data.documents import Document, document_from_row
from skerry_worker.data.sources import Source

Reader = Callable[[Source], Iterator[Document]]
LEADING_BLANK_LINES = re.compile(r"\A[ \t\n]*\n")


def _read_text(source: Source) -> Iterator[Document]:
    yield Document(source, line=None, text=_trimmed(read_blocks(source)))


def _trimmed(blocks: Iterator[str]) -> Iterator[str]:
    """The text without blank lines at either end, and with its last newline."""
    started, blank = False, ""
    for block in blocks:
        if body := block.rstrip(" \t\n"):
            yield blank + body if started else LEADING_BLANK_LINES.sub("", blank + body)
            started, blank = True, ""
        blank += block[len(body) :]
    if started:
        yield blank.partition("\n")[0] + "\n"


def _read_jsonl(source: Source) -> Iterator[Document]:
    for number, line in read_lines(source):
        line = line.lstrip(BOM)  # files joined with `cat` keep their marks
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            fault = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            problem = f"this is not JSON ({fault}). Write one whole object on each line."
            raise source.error(problem, number) from None
        except (ValueError, RecursionError):
            raise source.error("a number is too long or the nesting too deep.", number) from None
        yield document_from_row(row, source, number)


READERS: dict[str, Reader] = {
    ".txt": _read_text,
    ".text": _read_text,
    ".md": _read_text,
    ".rst": _read_text,
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
}


def format_of(source: Source) -> str:
    """The file's key in `READERS`."""
    suffix = PurePath(source.name).suffix.lower()
    if suffix not in READERS:
        kind = f"{suffix} files" if suffix else "files without an extension"
        raise source.error(
            f"{kind} are not read. Convert or rename it to one of {', '.join(READERS)}, "
            "or leave it out."
        )
    return suffix
