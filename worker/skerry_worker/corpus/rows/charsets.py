"""Bytes to text, by their byte-order mark or else the source's `encoding`. Lines end in `\\n`."""

import codecs
import io
from collections.abc import Iterable, Iterator
from itertools import chain

import webencodings

from skerry_worker.corpus.rows.compression import read_bytes
from skerry_worker.corpus.rows.source import Reading, Source
from skerry_worker.errors import InputError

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


def read_blocks(reading: Reading) -> Iterator[str]:
    source, chunks, head = reading.source, read_bytes(reading), b""
    while len(head) < HEAD_BYTES and (chunk := next(chunks, None)):
        head += chunk
    if head.startswith(b"version https://git-lfs."):
        raise source.error("this is a Git LFS pointer, not the data. Run git lfs pull.")
    name = source.encoding or "UTF-8"
    # Python's codec, since the web's labels lack some names and read others as another encoding.
    named = webencodings.Encoding(name, codecs.lookup(name))
    decoder = webencodings.IncrementalDecoder(named, errors="strict")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, first = first_line(source), True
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
            raise source.error(problem, line + before.count("\n")) from None
        if (at := text.find("\0")) >= 0:
            raise source.error(f"this is not text. {HAS_NUL}", line + text.count("\n", 0, at))
        yield text.lstrip(BOM) if first else text  # a file that was saved twice may have two
        line, first = line + text.count("\n"), False


def split_lines(blocks: Iterable[str], source: Source) -> Iterator[tuple[int, str]]:
    """Each line with its number, without the newline."""
    number, unfinished = first_line(source), [""]
    for block in blocks:
        lines = block.split("\n")
        unfinished.append(lines[0])
        if sum(map(len, unfinished)) > MAX_LINE_CHARACTERS:
            raise too_long(source, "line", number)
        if len(lines) > 1:
            lines[0], unfinished = "".join(unfinished), [lines.pop()]
            yield from enumerate(lines, number)
            number += len(lines)
    yield number, "".join(unfinished)


def first_line(source: Source) -> int:
    return source.stretch[2] if source.stretch else 1


def too_long(source: Source, what: str, line: int | None) -> InputError:
    problem = f"the {what} is longer than {MAX_LINE_CHARACTERS:,} characters. Split it."
    return source.error(problem, line)


def _text_before(error: UnicodeError, encoding: webencodings.Encoding) -> str:
    """What its block holds before the fault. Some codecs do not say where that is."""
    sound = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
    return sound.decode(encoding.codec_info.name, "replace")
