"""A file's bytes. gzip and zstd are known by how they start, whatever the file is called."""

import gzip
import sys
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from skerry_worker.corpus.rows.source import Reading, Source

BLOCK_BYTES = 2**20
MAX_EXPANDED_BYTES = 2**40
MAX_RATIO = 500
"""Text shrinks about 4 times, and padded rows of ids about 100."""
ANY_RATIO_BYTES = 2**28

GZIP = b"\x1f\x8b"
ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd starts with a frame to skip


def is_compressed(head: bytes) -> bool:
    return head.startswith((GZIP, *ZSTD))


def read_bytes(reading: Reading) -> Iterator[bytes]:
    source = reading.source
    with source.open() as file:
        if source.stretch or not is_compressed(file.read(4)):
            start, stop, _ = source.stretch or (0, source.size, 1)
            file.seek(start)
            while data := file.read(min(BLOCK_BYTES, stop - start - reading.done)):
                reading.done += len(data)
                yield data
            return
        # A dry run over the start refuses a bomb in a second, where tokenizing it takes minutes.
        for _ in _expanded(source, file):
            if file.tell() > 2 * ANY_RATIO_BYTES / MAX_RATIO:
                break
        for data in _expanded(source, file):
            reading.done = file.tell()
            yield data


def check_expansion(source: Source, stored: int, expanded: int) -> None:
    if expanded > MAX_EXPANDED_BYTES:
        raise source.error("it expands to more than 1 TiB. Split it.")
    if expanded > max(ANY_RATIO_BYTES, MAX_RATIO * stored):
        raise source.error(
            f"it expands to more than {MAX_RATIO} times its size. If that is meant, unpack it."
        )


def _expanded(source: Source, file: BinaryIO) -> Iterator[bytes]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    file.seek(0)
    is_gzip = file.read(2) == GZIP
    file.seek(0)
    widest = {int(zstd.DecompressionParameter.window_log_max): 31}  # as `zstd --long=31` writes
    stream = gzip.GzipFile(fileobj=file) if is_gzip else zstd.ZstdFile(file, options=widest)
    size = 0
    try:
        with stream:
            while data := stream.read(BLOCK_BYTES):
                size += len(data)
                check_expansion(source, file.tell(), size)
                yield data
    except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
        kind = "gzip" if is_gzip else "zstd"
        problem = f"this {kind} file is cut short or damaged ({error}). Copy it again."
        raise source.error(problem) from None
