"""A long text in pieces that, tokenized one by one, give the tokens of the whole."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from skerry_worker.corpus.documents.columns import RowError

PIECE_CHARACTERS = 2**14
CONTEXT_CHARACTERS = 128
MAX_UNBROKEN_CHARACTERS = 2**24
"""A tokenizer takes about a hundred bytes for each character that it holds."""
WORD_END = re.compile(r"(?<=\S)\s")

Tokenize = Callable[[str], list[int]]


def cut(blocks: Iterable[str], tokenize: Tokenize) -> Iterator[tuple[str, int, bool]]:
    """Each piece, how many of its tokens belong to the piece before, and whether it is the last.

    A piece repeats the end of the one before, so that it is not read as a text's start.
    """
    text, repeated, searched = "", 0, PIECE_CHARACTERS
    for block in blocks:
        text += block
        start = 0
        while len(text) > searched + 2 * CONTEXT_CHARACTERS:
            stop = min(searched + PIECE_CHARACTERS, len(text) - CONTEXT_CHARACTERS)
            if found := _safe_cut(text, searched, stop, tokenize):
                yield text[start : found[0]], repeated, False
                start, repeated = found[0] - CONTEXT_CHARACTERS, found[1]
            searched = start + PIECE_CHARACTERS if found else stop
            if searched - start > MAX_UNBROKEN_CHARACTERS:
                limit = f"{MAX_UNBROKEN_CHARACTERS:,}"
                raise RowError(f"over {limit} characters have no space between words. Split them.")
        text, searched = text[start:], searched - start
    yield text, repeated, True


def _safe_cut(text: str, start: int, stop: int, tokenize: Tokenize) -> tuple[int, int] | None:
    """The end of a word that no token crosses, and the number of tokens in its context."""
    for match in islice(WORD_END.finditer(text, start, stop), 8):
        at = match.start()
        before = tokenize(text[at - CONTEXT_CHARACTERS : at])
        both = tokenize(text[at - CONTEXT_CHARACTERS : at + CONTEXT_CHARACTERS])
        if both[: len(before)] == before:
            return at, len(before)
    return None
