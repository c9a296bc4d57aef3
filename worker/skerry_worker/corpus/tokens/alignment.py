"""An example's tokens part by part, for a tokenizer that treats the start of a text specially.

At inference a prompt is tokenized alone, so no token may span a prompt and its answer.
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

from skerry_worker.corpus.documents.columns import RowError
from skerry_worker.corpus.documents.turns import Example
from skerry_worker.corpus.tokens.pieces import Tokenize

ANCHORS = "\n", "\ue000"
"""Texts that hardly any token joins with what follows. The second is of private use."""


def divided(parts: Example, encoding: Any) -> list[list[int]] | None:
    """The ids of the whole text's `encoding`, by part. None if a token spans two."""
    ids, characters, cuts = encoding.ids, encoding.token_to_chars, [0]
    for edge in accumulate(map(len, parts[:-1])):
        cuts.append(bisect_right(range(len(ids)), edge, key=lambda token: characters(token)[1]))
        if cuts[-1] < len(ids) and characters(cuts[-1])[0] < edge:
            return None
    return [ids[start:stop] for start, stop in pairwise([*cuts, len(ids)])]


def continued(parts: Example, tokenize: Tokenize) -> Iterator[list[int]]:
    """Each part's ids as they go on from the part before, without the mark of a text's start."""
    for before, part in pairwise(["", *parts]):
        for anchor in (before, *ANCHORS):
            known, both = tokenize(anchor), tokenize(anchor + part)
            if both[: len(known)] == known:
                yield both[len(known) :]
                break
        else:
            raise RowError("the tokenizer cannot end a token between the prompt and its answer.")
