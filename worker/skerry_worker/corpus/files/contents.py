"""A file's bytes, and its text.

gzip and zstd are known by how they start, whatever the file is called. The encoding is that of the
byte-order mark, or else the source's `encoding`. Lines end in `\\n`.
"""

import codecs
import gzip
import io
import re
import sys
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import BinaryIO

import webencodings

from skerry_worker.corpus.files.data_file import DataFile, Reading
from skerry_worker.errors import InputError

BLOCK_BYTES = 2**20
MAX_EXPANDED_BYTES = 2**40
MAX_RATIO = 500
"""Text shrinks about 4 times, and padded rows of ids about 100."""
ANY_RATIO_BYTES = 2**28

GZIP = b"\x1f\x8b"
ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd starts with a frame to skip
MAX_LINE_CHARACTERS = 2**26
BOM = "\ufeff"
HEAD_BYTES = 1024
NAME_THE_ENCODING = (
    "Save it as UTF-8, or give its source the encoding that it has, such as encoding: cp1252 "
    "(Western European), cp1250 or iso8859-2 (Central European), cp1251, shift_jis or utf-16-le."
)
HAS_NUL = (
    "It has a NUL, as binary data does. Save the file as UTF-8 text, or for UTF-16 without a "
    "byte-order mark, give its source encoding: utf-16-le or utf-16-be."
)
NORMALIZED = "normalized"
COMPOSED = "accents are composed with their letters. To keep them apart, set data.normalize: false."


def is_compressed(head: bytes) -> bool:
    return head.startswith((GZIP, *ZSTD))


def read_bytes(reading: Reading) -> Iterator[bytes]:
    file = reading.file
    with file.open() as opened:
        if file.stretch or not is_compressed(opened.read(4)):
            start, stop, _ = file.extent
            opened.seek(start)
            while data := opened.read(min(BLOCK_BYTES, stop - start - reading.done)):
                reading.done += len(data)
                yield data
            return
        # A dry run over the start refuses a bomb in a second, where tokenizing it takes minutes.
        for _ in _expanded(file, opened):
            if opened.tell() > 2 * ANY_RATIO_BYTES / MAX_RATIO:
                break
        for data in _expanded(file, opened):
            reading.done = opened.tell()
            yield data


def check_expansion(file: DataFile, stored: int, expanded: int) -> None:
    if expanded > MAX_EXPANDED_BYTES:
        raise file.error("it expands to more than 1 TiB. Split it.")
    if expanded > max(ANY_RATIO_BYTES, MAX_RATIO * stored):
        raise file.error(
            f"it expands to more than {MAX_RATIO} times its size. If that is meant, unpack it."
        )


def _expanded(file: DataFile, opened: BinaryIO) -> Iterator[bytes]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    opened.seek(0)
    is_gzip = opened.read(2) == GZIP
    opened.seek(0)
    widest = {int(zstd.DecompressionParameter.window_log_max): 31}  # as `zstd --long=31` writes
    stream = gzip.GzipFile(fileobj=opened) if is_gzip else zstd.ZstdFile(opened, options=widest)
    size = 0
    try:
        with stream:
            while data := stream.read(BLOCK_BYTES):
                size += len(data)
                check_expansion(file, opened.tell(), size)
                yield data
    except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
        kind = "gzip" if is_gzip else "zstd"
        problem = f"this {kind} file is cut short or damaged ({error}). Copy it again."
        raise file.error(problem) from None


def read_blocks(reading: Reading) -> Iterator[str]:
    file, chunks, head = reading.file, read_bytes(reading), b""
    while len(head) < HEAD_BYTES and (chunk := next(chunks, None)):
        head += chunk
    if head.startswith(b"version https://git-lfs."):
        raise file.error("this is a Git LFS pointer, not the data. Run git lfs pull.")
    name = file.encoding or "UTF-8"
    # Python's codec, since the web's labels lack some names and read others as another encoding.
    named = webencodings.Encoding(name, codecs.lookup(name))
    decoder = webencodings.IncrementalDecoder(named, errors="strict")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, first = file.extent.first_line, True
    for data in chain([head], chunks, [b""]):
        try:
            text = newlines.decode(decoder.decode(data, not data), not data)
        except UnicodeError as error:
            before = newlines.decode(_text_before(error, decoder.encoding), True)
            problem = f"the file is not {decoder.encoding.name} text. "
            if decoder.encoding is not named:
                problem += "Its byte-order mark names that encoding. Save all of it as UTF-8."
            else:
                problem += HAS_NUL if b"\0" in data else NAME_THE_ENCODING
            raise file.error(problem, line + before.count("\n")) from None
        if (at := text.find("\0")) >= 0:
            raise file.error(f"this is not text. {HAS_NUL}", line + text.count("\n", 0, at))
        yield text.lstrip(BOM) if first else text  # a file that was saved twice may have two
        line, first = line + text.count("\n"), False


def split_lines(blocks: Iterable[str], file: DataFile) -> Iterator[tuple[int, str]]:
    """Each line with its number, without the newline."""
    number, unfinished = file.extent.first_line, [""]
    for block in blocks:
        lines = block.split("\n")
        unfinished.append(lines[0])
        if sum(map(len, unfinished)) > MAX_LINE_CHARACTERS:
            raise too_long(file, "line", number)
        if len(lines) > 1:
            lines[0], unfinished = "".join(unfinished), [lines.pop()]
            yield from enumerate(lines, number)
            number += len(lines)
    yield number, "".join(unfinished)


def compose(text: str) -> str:
    """Joins accents that were saved apart from their letters, as macOS does.

    NFC, but for the characters that it would replace even alone, such as a kanji's old form.
    """
    composed = unicodedata.normalize("NFC", text)
    if composed == text:
        return text
    kept = "".join(sorted(each for each in set(text) if not unicodedata.is_normalized("NFC", each)))
    if not kept:
        return composed
    pieces = re.split(f"([{kept}])", text)
    pieces[::2] = [unicodedata.normalize("NFC", piece) for piece in pieces[::2]]
    return "".join(pieces)


def too_long(file: DataFile, what: str, line: int | None) -> InputError:
    problem = f"the {what} is longer than {MAX_LINE_CHARACTERS:,} characters. Split it."
    return file.error(problem, line)


def _text_before(error: UnicodeError, encoding: webencodings.Encoding) -> str:
    """What its block holds before the fault. Some codecs do not say where that is."""
    sound = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
    return sound.decode(encoding.codec_info.name, "replace")
