"""A row's values as text and lists, whichever format held them."""

import ast
import json
import reprlib
import warnings
from typing import Any

from skerry_worker.corpus.documents.kinds import RowError
from skerry_worker.corpus.files import contents
from skerry_worker.corpus.files.data_file import Reading

MAX_PYTHON_CHARACTERS = 2**20
"""Python's parser takes a hundred times the memory of its text."""


class Cells:
    def __init__(self, reading: Reading) -> None:
        self._reading, self._normalize = reading, reading.file.normalize
        self.line = 0

    def text(self, value: Any, name: str) -> str:
        if type(value) is not str:
            value = _as_text(value, name)
        if len(value) > contents.MAX_LINE_CHARACTERS:
            raise contents.too_long(self._reading.file, f"value of {name!r}", self.line)
        if not value.isascii():
            check_whole_characters(value, name)
            if self._normalize:
                if (composed := contents.compose(value)) != value:
                    self.note(contents.NORMALIZED, contents.COMPOSED)
                    value = composed
                if "\xa0" in value:
                    self.note_kept("no-break", f"{name!r} has a no-break space")
        if self._normalize and value[:1] == " " == value[-1:] and not value.isspace():
            self.note_kept("padded", f"{name!r} has a space at both ends")
        return value

    def note_kept(self, kind: str, what: str) -> None:
        self.note(kind, f"{what}, which is trained on as it stands.")

    def note(self, kind: str, message: str) -> None:
        self._reading.note(kind, message, self.line)


def says(text: str) -> bool:
    return bool(text) and not text.isspace()


def is_missing(value: Any) -> bool:
    return value is None or value == "" or value != value  # pandas writes NaN


def as_list(value: Any, name: str) -> list[Any]:
    """A table's cell holds a list as JSON or, from pandas, as Python."""
    if is_missing(value):
        return []
    parsed = _parse(value) if isinstance(value, str) else value
    if not isinstance(parsed, list):
        raise RowError(f"{name!r} must be a list, got {reprlib.repr(value)}.")
    return parsed


def check_whole_characters(text: str, name: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = f"\\u{ord(text[error.start]):04x}"
        raise RowError(f"{name!r} holds {half}, half of a surrogate pair. Remove it.") from None


def _as_text(value: Any, name: str) -> str:
    if is_missing(value):
        return ""
    if type(value) is int:  # a float would not come back as it was written
        return str(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise RowError(f"{name!r} holds bytes that are not UTF-8 text.") from None
    raise RowError(f"{name!r} must be a string, got {reprlib.repr(value)}.")


def _parse(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        if len(text) > MAX_PYTHON_CHARACTERS:
            return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text.strip())
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None
