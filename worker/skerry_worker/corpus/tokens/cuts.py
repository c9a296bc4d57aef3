"""Where a text can be cut without changing its tokens: a long one anywhere, into pieces, and an
example at its answers. At inference a prompt is tokenized alone, so no token may span the two.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, islice, pairwise
from typing import Any

from skerry_worker.corpus.documents.kinds import MAX_UNBROKEN_CHARACTERS, RowError
from skerry_worker.corpus.documents.turns import Example

PIECE_CHARACTERS = 2**14
CONTEXT_CHARACTERS = 128
WORD_END = re.compile(r"(?<=\S)\s")
ANCHORS = "\n", "\ue000"
"""Texts that hardly any token joins with what follows. The second is of private use."""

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


def divided(example: Example, encoding: Any) -> list[list[int]] | None:
    """The ids of the whole text's `encoding`, for each of its texts. None if a token spans two."""
    ids, characters, cuts = encoding.ids, encoding.token_to_chars, [0]
    for edge in accumulate(map(len, example[:-1])):
        cuts.append(bisect_right(range(len(ids)), edge, key=lambda token: characters(token)[1]))
        if cuts[-1] < len(ids) and characters(cuts[-1])[0] < edge:
            return None
    return [ids[start:stop] for start, stop in pairwise([*cuts, len(ids)])]


def continued(example: Example, tokenize: Tokenize) -> Iterator[list[int]]:
    """Each text's ids as they go on from the one before, without the mark of a text's start."""
    for before, text in pairwise(["", *example]):
        for anchor in (before, *ANCHORS):
            known, both = tokenize(anchor), tokenize(anchor + text)
            if both[: len(known)] == known:
                yield both[len(known) :]
                break
        else:
            raise RowError("the tokenizer cannot end a token between the prompt and its answer.")
