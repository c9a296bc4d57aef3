"""What a row means, whichever format it came in."""

import reprlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from skerry_worker.data.sources import Source
from skerry_worker.errors import InputError


class Document(NamedTuple):
    """Text, in blocks so that a large file streams; or ids."""

    source: Source
    line: int | None
    text: Iterable[str] = ()
    ids: list[int] | None = None

    def error(self, problem: str) -> InputError:
        return self.source.error(problem, self.line)


def document_from_row(row: Any, source: Source, line: int) -> Document:
    try:
        if isinstance(row, dict) and "input_ids" in row:
            return Document(source, line, ids=_ids(row))
        if isinstance(row, dict) and "text" in row:
            return Document(source, line, text=[_text(row["text"])])
    except ValueError as error:
        raise source.error(str(error), line) from None
    found = f"the keys {reprlib.repr(list(row))}" if isinstance(row, dict) else reprlib.repr(row)
    raise source.error(f'expected an object with "text" or "input_ids", got {found}.', line)


def _text(text: Any) -> str:
    if not isinstance(text, str):
        raise ValueError(f'"text" must be a string, got {reprlib.repr(text)}.')
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = f"\\u{ord(text[error.start]):04x}"
        raise ValueError(f'"text" holds {half}, half of a surrogate pair. Remove it.') from None
    return text


def _ids(row: dict[str, Any]) -> list[int]:
    ids = row["input_ids"]
    if not isinstance(ids, list):
        raise ValueError(f'"input_ids" must be a list, got {reprlib.repr(ids)}.')
    if set(map(type, ids)) - {int} or min(ids, default=0) < 0:
        wrong = next(value for value in ids if type(value) is not int or value < 0)
        raise ValueError(f'"input_ids" must be whole numbers from 0, got {reprlib.repr(wrong)}.')
    # Passing over these would train on tokens that the user meant to leave out.
    for key, neutral in (("labels", ids), ("attention_mask", [1] * len(ids))):
        if row.get(key) not in (None, neutral):
            raise ValueError(
                f'"{key}" masks or changes targets, but every id of a row is a target. '
                "Remove the key, and any padding."
            )
    return ids
