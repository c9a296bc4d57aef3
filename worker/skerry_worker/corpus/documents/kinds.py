"""A row, and the kinds of document that it becomes. The templates' process imports this too."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from skerry_worker.corpus.documents.turns import Chat

MAX_UNBROKEN_CHARACTERS = 2**24
"""A tokenizer takes about a hundred bytes for each character that it holds."""

Row = dict[str, Any]
"""A user's row, by column."""
Nested = dict[str, Any]
"""An object somewhere inside a row, such as a part of a content or a JSON schema."""


class RowError(Exception):
    """What is wrong with a row. Whoever catches it knows the file and the line."""


class Text(NamedTuple):
    text: str
    more: Iterable[str] = ()
    """The rest of the text, in blocks, so that a large file streams."""


class Completion(NamedTuple):
    prompt: str
    completion: str


class Tokens(NamedTuple):
    ids: list[int]
    given: int
    """How many ids the row had, padding included."""
    targets: list[bool] | None = None
    """None where the row masks nothing."""


class Bad(NamedTuple):
    """A row whose answer must not be learned."""

    why: str


Document = Text | Completion | Chat | Tokens | Bad
