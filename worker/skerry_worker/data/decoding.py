"""Bytes to text, however an editor saved it. Every line comes out ending in a plain newline."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from skerry_worker.data.compression import read_bytes
from skerry_worker.data.reading import Reading, Source
from skerry_worker.errors import InputError

MAX_LINE_CHARACTERS = 2**26
BOM = "\ufeff"
HEAD_BYTES = 1024

# Bytes that Windows-1252 lacks; the commonest UTF-8; and whole words of another script.
# It does not match all valid UTF-8, since the Windows-1252 bytes of ß“ happen to be valid UTF-8.
NOT_WESTERN = re.compile(
    rb"[\x81\x8d\x8f\x90\x9d]|[\xc2-\xc5][\x80-\xbf]|\xe2[\x80-\x9e][\x80-\xbf]|\xf0\x9f"
    rb"|[\xc0-\xff]{4}|[\x80-\xff]{6}"
)
FOREIGN_WORD = re.compile(r"\w{0,20}[^\x00-\x7f]\w{0,20}")


class _Utf8OrWestern(codecs.IncrementalDecoder):
    """The two agree on ASCII, so the first block that has anything else decides."""

    def __init__(self) -> None:
        self._utf8 = codecs.getincrementaldecoder("UTF-8")()
        self._is_utf8 = self.is_western = False

    def decode(self, data: bytes, final: bool = False) -> str:  # type: ignore[override]
        if not self.is_western:
            try:
                text = self._utf8.decode(data, final)
            except UnicodeDecodeError as error:
                if self._is_utf8 or NOT_WESTERN.search(error.object):
                    raise
                self.is_western, data = True, error.object
            else:
                self._is_utf8 |= not text.isascii()
                return text
        if odd := NOT_WESTERN.search(data):
            raise UnicodeDecodeError("cp1252", data, odd.start(), odd.end(), "")
        return data.decode("cp1252")


def read_blocks(reading: Reading) -> Iterator[str]:
    source, chunks, head = reading.source, read_bytes(reading), b""
    while len(head) < HEAD_BYTES and (chunk := next(chunks, None)):
        head += chunk
    if head.startswith(b"version https://git-lfs."):
        raise source.error("this is a Git LFS pointer, not the data. Run git lfs pull.")
    encoding = "UTF-8" if source.stretch else _encoding(head[:HEAD_BYTES], source.encoding)
    guess = _Utf8OrWestern()
    decoder = codecs.getincrementaldecoder(encoding)() if encoding else guess
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, first, told = first_line(source), True, False
    for data in chain([head], chunks, [b""]):
        try:
            text = newlines.decode(decoder.decode(data, not data), not data)
        except UnicodeDecodeError as error:
            sound = error.object[: error.start].decode(encoding or "ascii", "replace")
            line += newlines.decode(sound, True).count("\n")
            raise source.error(_undecodable(encoding, error.object), line) from None
        except UnicodeError:  # some codecs say no more than this
            raise source.error(_undecodable(encoding, data), line) from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise source.error(_undecodable(encoding, None), line)
        if guess.is_western and not told and (word := FOREIGN_WORD.search(text)):
            message = (
                f"the file is not UTF-8, and is read as Windows-1252, which gives {word[0]!r}. "
                "If that is wrong, give its source an encoding."
            )
            reading.note("western", message, line + text.count("\n", 0, word.start()))
            told = True
        yield text.lstrip(BOM) if first else text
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


def _encoding(head: bytes, given: str | None) -> str | None:
    for encoding in ("UTF-8", "UTF-32LE", "UTF-32BE", "UTF-16LE", "UTF-16BE"):
        if head.startswith(BOM.encode(encoding)):
            return encoding
    # Without a mark, UTF-16 shows by the zero in every other byte of ASCII.
    for encoding, high, low in (("UTF-16LE", 1, 0), ("UTF-16BE", 0, 1)):
        if head[high::2].count(0) - head[low::2].count(0) > len(head) / 4:
            return encoding
    return given


def _undecodable(encoding: str | None, data: bytes | None) -> str:
    if data is None or (encoding is None and b"\0" in data):
        return "this is binary data, or text with a NUL in it. Save the file as UTF-8 text."
    what = f"not {encoding} text" if encoding else "neither UTF-8 nor Windows-1252 throughout"
    return f"the file is {what}. Save it as UTF-8, or give its source an encoding, such as cp1251."
