"""A file's documents, whichever format it has."""

import unicodedata
from collections.abc import Iterator

from skerry_worker.data import decoding
from skerry_worker.data.columns import RowError
from skerry_worker.data.documents import Document, Rows, Text
from skerry_worker.data.json_rows import read_json
from skerry_worker.data.parquet import read_parquet
from skerry_worker.data.reading import Reading
from skerry_worker.data.tables import read_table

ROW_READERS = {
    "jsonl": read_json,
    "json": read_json,
    "csv": read_table,
    "tsv": read_table,
    "parquet": read_parquet,
}
EMPTY_ROW = "the row has no text, instruction or answer. It is left out."
BLANK = " \t\n"
HELD_CHARACTERS = 32
"""Kept back from a block's end, since the next may bring accents that compose with them."""


def read_documents(reading: Reading) -> Iterator[tuple[int | None, Document]]:
    """Each that is not empty, with its line."""
    source, found = reading.source, False
    if source.format == "text":
        blocks = _read_text(reading)
        if first := next(blocks, None):
            found = True
            yield None, Text(first, blocks)
    else:
        rows = Rows(reading)
        for line, row in ROW_READERS[source.format](reading):
            found = True
            try:
                document = rows.document(row, line)
            except RowError as error:
                raise source.error(str(error), line) from None
            if document is None:
                reading.note("empty", EMPTY_ROW, line)
            else:
                yield line, document
    if not found and not source.stretch:
        what = "text" if source.format == "text" else "rows"
        reading.note("empty", f"the file has no {what}. It is left out.")


def _read_text(reading: Reading) -> Iterator[str]:
    """The text without blank lines at either end, and with its last newline."""
    text, started, normalize = "", False, reading.source.normalize
    line, told = 1, False
    for block in decoding.read_blocks(reading):
        text += block
        if normalize:
            text = unicodedata.normalize("NFC", text)
            if not told and (at := block.find("\xa0")) >= 0:
                message = "the text has a no-break space, which is trained on as it stands."
                reading.note("no-break", message, line + block.count("\n", 0, at))
                told = True
            line += block.count("\n")
            if " \n" in text or "\t\n" in text:
                *lines, rest = text.split("\n")
                text = "\n".join([*(line.rstrip(" \t") for line in lines), rest])
        if not started:
            blank = len(text) - len(text.lstrip(BLANK))
            text = text[text.rfind("\n", 0, blank) + 1 :]
        if (ready := len(text.rstrip(BLANK)) - HELD_CHARACTERS) > 0:
            yield text[:ready]
            text, started = text[ready:], True
        if len(text) > decoding.MAX_LINE_CHARACTERS:
            raise decoding.too_long(reading.source, "blank space in it", None)
    if body := text.rstrip(BLANK):
        yield body + ("" if normalize else text[len(body) :].partition("\n")[0]) + "\n"
