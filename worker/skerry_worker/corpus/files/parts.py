"""The data in parts that any node can tokenize alone. The samples do not depend on them."""

import codecs
import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from skerry_worker.corpus.rows.charsets import HEAD_BYTES
from skerry_worker.corpus.rows.compression import BLOCK_BYTES, is_compressed
from skerry_worker.corpus.rows.parquet import row_groups
from skerry_worker.corpus.rows.source import Source

PART_BYTES = 2**24
READERS = 8

Stretch = tuple[tuple[int, int, int], int]
"""A `Source.stretch`, and its bytes."""


def identified(sources: list[Source]) -> list[Source]:
    """With the hash of each file that came without one."""
    with ThreadPoolExecutor(READERS) as threads:
        return list(threads.map(_identified, sources))


def recipe(source: Source) -> list[Any]:
    """All about a file that its tokens depend on."""
    settings = source.format, source.encoding, sorted(source.columns.items()), source.normalize
    return [source.content, source.stretch, *settings]


def split(sources: list[Source]) -> Iterator[tuple[list[Source], int]]:
    """Each part's files or stretches, and its bytes. Small files share a part."""
    part: list[Source] = []
    total = 0
    with ThreadPoolExecutor(READERS) as threads:
        for stretches in threads.map(_stretches, sources):
            for source, size in stretches:
                part.append(source)
                if (total := total + size) >= PART_BYTES:
                    yield part, total
                    part, total = [], 0
    if part:
        yield part, total


def _identified(source: Source) -> Source:
    if source.content:
        return source
    digest = hashlib.sha256()
    with source.open() as file:
        while data := file.read(BLOCK_BYTES):
            digest.update(data)
    return replace(source, content=digest.hexdigest())


def _stretches(source: Source) -> list[tuple[Source, int]]:
    found: Iterable[Stretch] = []
    if source.size > PART_BYTES and source.format == "parquet":
        found = _of_row_groups(source)
    elif source.size > PART_BYTES and source.format == "jsonl" and _is_utf8(source):
        found = _of_lines(source)
    stretches = [(replace(source, stretch=stretch), size) for stretch, size in found]
    return stretches or [(source, source.size)]


def _is_utf8(source: Source) -> bool:
    return codecs.lookup(source.encoding or "utf-8").name in ("utf-8", "utf-8-sig")


def _of_row_groups(source: Source) -> Iterator[Stretch]:
    groups = row_groups(source)
    start, size, first, row = 0, 0, 1, 1
    for stop, (stored, rows) in enumerate(groups, 1):
        size, row = size + stored, row + rows
        if size >= PART_BYTES or stop == len(groups):
            yield (start, stop, first), size
            start, size, first = stop, 0, row


def _of_lines(source: Source) -> list[Stretch]:
    """Empty unless the file is plain lines of JSON: anything else must be read from its start."""
    stretches: list[Stretch] = []
    start, at, first, line = 0, 0, 1, 1
    before = b""
    with source.open() as file:
        head = file.read(HEAD_BYTES)
        if is_compressed(head) or head.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] != b"{":
            return []
        file.seek(0)
        while data := file.read(min(PART_BYTES, BLOCK_BYTES)):
            line += data.count(b"\n") - (before == b"\r" and data[:1] == b"\n")
            line += _bare_returns(data)
            at, before, end = at + len(data), data[-1:], data.rfind(b"\n") + 1
            if end and (stop := at - len(data) + end) - start >= PART_BYTES:
                stretches.append(((start, stop, first), stop - start))
                start, first = stop, line - data.count(b"\r", end)
    return stretches + [((start, at, first), at - start)] * (at > start)


def _bare_returns(data: bytes) -> int:
    return data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0
