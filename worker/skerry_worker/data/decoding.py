"""Bytes to text, however an editor saved it. Every line comes out ending in a plain newline."""

import codecs
import io
from collections.abc import Iterator

from skerry_worker.data.sources import Source

BLOCK_BYTES = 2**16
MAX_LINE_CHARACTERS = 2**26
BOM = "\ufeff"


def read_blocks(source: Source) -> Iterator[str]:
    with source.path.open("rb") as file:
        encoding = _encoding(file.read(1024))
        file.seek(0)
        decoder = codecs.getincrementaldecoder(encoding)()
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        line, first, last = 1, True, False
        while not last:
            data = file.read(BLOCK_BYTES)
            last = not data
            try:
                text = newlines.decode(decoder.decode(data, last), last)
            except UnicodeDecodeError as error:
                sound = newlines.decode(error.object[: error.start].decode(encoding), True)
                problem = f"this is not {encoding} text. Save the file as UTF-8."
                raise source.error(problem, line + sound.count("\n")) from None
            if "\0" in text:
                problem = "this is binary data, not text. Save the file as UTF-8."
                raise source.error(problem, line + text.count("\n", 0, text.index("\0")))
            yield text.lstrip(BOM) if first else text
            line, first = line + text.count("\n"), False


def read_lines(source: Source) -> Iterator[tuple[int, str]]:
    """Each line with its number, without the newline."""
    number, unfinished = 1, [""]
    for block in read_blocks(source):
        *ends, rest = block.split("\n")
        for end in ends:
            yield number, "".join([*unfinished, end])
            number, unfinished = number + 1, []
        unfinished.append(rest)
        if sum(map(len, unfinished)) > MAX_LINE_CHARACTERS:
            problem = f"the line is longer than {MAX_LINE_CHARACTERS:,} characters. Split it."
            raise source.error(problem, number)
    yield number, "".join(unfinished)


def _encoding(head: bytes) -> str:
    for encoding in ("UTF-32LE", "UTF-32BE", "UTF-16LE", "UTF-16BE"):
        if head.startswith(BOM.encode(encoding)):
            return encoding
    # Without a mark, UTF-16 shows by the zero in every other byte of ASCII.
    for encoding, high, low in (("UTF-16LE", 1, 0), ("UTF-16BE", 0, 1)):
        if head[high::2].count(0) - head[low::2].count(0) > len(head) / 4:
            return encoding
    return "UTF-8"
