"""Rows from JSON: one on each line, an array of them, or one after another. All of them stream."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from skerry_worker.corpus.files import contents
from skerry_worker.corpus.files.contents import BOM, read_blocks, split_lines
from skerry_worker.corpus.files.data_file import DataFile, Reading
from skerry_worker.errors import InputError

BLANK = f" \t\n{BOM}"  # files joined with `cat` keep their marks
NOT_BLANK = re.compile(f"[^{BLANK}]")
TOO_DEEP = "a number is too long or the nesting too deep."


def read_json(reading: Reading) -> Iterator[tuple[int, Any]]:
    file, blocks = reading.file, read_blocks(reading)
    head = next(blocks)
    blocks = chain([head], blocks)
    is_array = not file.stretch and head.lstrip(BLANK).startswith("[")
    if file.format == "json" or is_array:
        return _Values(blocks, file).rows()
    return _lines(blocks, file)


def _lines(blocks: Iterator[str], file: DataFile) -> Iterator[tuple[int, Any]]:
    decode = json.JSONDecoder(strict=False).decode  # allows a bare tab in a string
    for number, line in split_lines(blocks, file):
        if not (line := line.lstrip(BOM)) or line.isspace():
            continue
        try:
            yield number, decode(line)
        except json.JSONDecodeError as error:
            advice = _slip(line, error.pos) or "Write one whole object on each line."
            raise file.error(f"{_fault(error, error.colno)} {advice}", number) from None
        except (ValueError, RecursionError):
            raise file.error(TOO_DEEP, number) from None


class _Values:
    """A window on the text, which holds little more than one row."""

    def __init__(self, blocks: Iterator[str], file: DataFile) -> None:
        self._blocks, self._file = blocks, file
        self._decode = json.JSONDecoder().raw_decode
        self._text, self._at = "", 0
        self._line, self._column = 1, 1
        """Of the character at `_at`."""

    def rows(self) -> Iterator[tuple[int, Any]]:
        while character := self._peek():
            if character != "[":
                yield self._line, self._value()
                continue
            self._move(self._at + 1)
            while self._peek() != "]":
                yield self._line, self._value()
                if (character := self._peek()) == ",":
                    self._move(self._at + 1)
                elif character != "]":
                    raise self._unexpected(character)
            self._move(self._at + 1)

    def _unexpected(self, character: str) -> InputError:
        problem = f"expected a comma or ] at column {self._column}, got {character!r}."
        cut_short = "the file ends before its array's ]. Is it cut short?"
        return self._file.error(problem if character else cut_short, self._line)

    def _peek(self) -> str:
        """Goes to the next character that is not blank. Empty at the end."""
        while not (found := NOT_BLANK.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # The window may end in a string, or in a word such as `true` or an escape.
                unfinished = error.msg.startswith("Unterm") or error.pos > len(self._text) - 16
                if unfinished and self._read_more():
                    continue
                self._move(error.pos)
                advice = _slip(self._text, error.pos)
                problem = f"{_fault(error, self._column)} {advice}".strip()
                raise self._file.error(problem, self._line) from None
            except (ValueError, RecursionError):
                raise self._file.error(TOO_DEEP, self._line) from None
            self._move(end)
            return value

    def _move(self, to: int) -> None:
        if lines := self._text.count("\n", self._at, to):
            self._line, self._column = self._line + lines, to - self._text.rfind("\n", 0, to)
        else:
            self._column += to - self._at
        self._at = to

    def _read_more(self) -> bool:
        """At least doubles what is left, so that a long row is not parsed again for each block."""
        parts, added = [self._text[self._at :]], 0
        if len(parts[0]) > contents.MAX_LINE_CHARACTERS:
            raise contents.too_long(self._file, "row", self._line)
        while added <= len(parts[0]) and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            added += len(block)
        if added:
            self._text, self._at = "".join(parts), 0
        return added > 0


def _fault(error: json.JSONDecodeError, column: int) -> str:
    return f"this is not JSON ({error.msg.removesuffix(' at')} at column {column})."


def _slip(text: str, at: int) -> str:
    """Advice for a common mistake at this place, or nothing."""
    if text.startswith("```", at):
        return "Remove this Markdown fence."
    if text.startswith(("//", "/*", "#"), at):
        return "Remove this comment."
    # Python's versions differ on whether the comma or the bracket is at fault.
    is_spare = re.match(r",\s*([]}]|$)", text[max(text.rfind(",", 0, at + 1), 0) :][:256])
    return "Remove the last comma." if is_spare else ""
