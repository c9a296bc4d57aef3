"""What a row, or a message, says of an answer: that it is bad, or worse than another."""

import re
import reprlib
from contextlib import suppress
from functools import lru_cache
from typing import Any

from skerry_worker.corpus.documents.columns import fold
from skerry_worker.corpus.documents.kinds import RowError
from skerry_worker.corpus.documents.turns import Message

REMEMBERED_NAMES = 1024
LABELS = ("label", "labels")
"""A verdict, unless it names a class."""
GOOD_IF_TRUE = (
    *("kto_tag", "good", "correct", "correctness", "desirable", "accepted", "approved", "chosen"),
    *("preferred", "passed", "success", "helpful", "thumbs_up", "liked", "feedback", "verdict"),
    *("thumbs", "vote", "quality", "valid"),
)
BAD_IF_TRUE = ("bad", "rejected", "incorrect", "wrong", "undesirable", "thumbs_down")
SCORES = ("score", "reward", "rating")
HOLDERS = ("meta", "metadata")
"""Objects whose keys may be marks."""
OF_ANY_ROW = ("kto_tag", "desirable", "undesirable", "bad", "rejected")
"""Beside a text that answers nothing, any other name may be a fact about its subject."""
TRAINED_IF_TRUE = ("train", "training", "trainable", "loss", "loss_mask")
SKIPPED_IF_TRUE = ("mask", "masked")
"""These two kinds are keys of a message. In a row, such a name means something else."""

TRUTHS = {"true": True, "yes": True, "false": False, "no": False}
BAD_WORDS = frozenset(
    {*BAD_IF_TRUE, "reject", "down", "dislike", "disliked", "fail", "failed", "unhelpful", "👎"}
)
SIDE = (
    r"(.+_)?({})(_(response|answer|completion|output|text|summary|messages|conversations?|.*ids))?"
)
REJECTED = re.compile(SIDE.format("rejected|non_preferred|dispreferred"))
CHOSEN = re.compile(SIDE.format("chosen|(?<!non_)preferred"))
WINNER = re.compile(r"winner(_.+)?|better_.+|(overall_)?preference|preferred|choice|chosen|labels?")
ONE_OF_TWO = re.compile(r"(.+?)_?[ab012]")


@lru_cache(REMEMBERED_NAMES)
def key_of(name: str) -> str:
    return re.sub("[ -]", "_", fold(name)).removeprefix("is_")


def is_mark(name: str) -> bool:
    """Whether a column of this name may judge the row's answer."""
    key = key_of(name)
    named = key in (*LABELS, *GOOD_IF_TRUE, *BAD_IF_TRUE, *SCORES, "weight")
    return named or any(pattern.fullmatch(key) for pattern in (REJECTED, CHOSEN))


def is_marked_bad(message: Message) -> bool:
    for name, value in message.items():
        key = key_of(name)
        if key in (*TRAINED_IF_TRUE, *SKIPPED_IF_TRUE, *LABELS) and _read(value) in (0, 1):
            if bool(_read(value)) == (key in SKIPPED_IF_TRUE):
                return True
        elif condemns(name, value, str(message["content"])):
            return True
    return False


def condemns(name: str, value: Any, answer: str) -> bool:
    """Whether this value marks the answer as bad. Raises `RowError` where it only may."""
    key, verdict = key_of(name), _read(value)
    if isinstance(value, list):  # a verdict on each step
        return key in LABELS and any(each is False for each in value)
    if isinstance(value, dict) and (key in HOLDERS or is_mark(name)):
        # A number that stands so far from the answer may be about anything.
        verdicts = {str(k): v for k, v in value.items() if is_verdict(v) or _read(v) in BAD_WORDS}
        return any(condemns(inner, held, answer) for inner, held in verdicts.items())
    if verdict is None:
        return False
    if key in BAD_IF_TRUE:
        return verdict == 1
    is_low = verdict in BAD_WORDS if isinstance(verdict, str) else verdict <= 0
    if key not in LABELS:
        is_low = is_low or verdict == "negative"
        return is_low and key in (*GOOD_IF_TRUE, *SCORES, "weight")
    if str(value).strip().casefold() == answer.strip().casefold():  # the class to predict
        return False
    if verdict == "negative" or (is_low and not isinstance(verdict, bool | str)):
        raise RowError(
            f"{name!r} is {reprlib.repr(value)}, which may mark the answer as bad or name a class. "
            "Write true or false for a mark, or rename the column."
        )
    return is_low


def is_verdict(value: Any) -> bool:
    return isinstance(_read(value), bool)


def is_unread_score(name: str, value: Any) -> bool:
    """Whether it grades the answer on a scale that only its writer knows."""
    return key_of(name) in SCORES and type(_read(value)) is float


def check_not_one_of_two(answer: str, names: list[str]) -> None:
    """`answer` is the column to train on. If it is `response_a`, it loses in some rows."""
    if not (own := ONE_OF_TWO.fullmatch(key_of(answer))):
        return
    found = [ONE_OF_TWO.fullmatch(key_of(name)) for name in names if name != answer]
    winner = next((name for name in names if WINNER.fullmatch(key_of(name))), None)
    if winner and any(other and other[1] == own[1] for other in found):
        raise RowError(
            f"{answer!r} is one of two answers, and {winner!r} says which is better. "
            "Write the better one of each row in a column of its own, and train on that."
        )


def _read(value: Any) -> bool | float | str | None:
    """A table holds every value as text."""
    if isinstance(value, str):
        if len(value) > 32:
            return None
        with suppress(ValueError):
            return _read(float(value))
        word = re.sub("[ -]", "_", value.strip().casefold())
        return TRUTHS.get(word, word) if word else None
    if isinstance(value, bool):
        return value
    if isinstance(value, int):
        return float(max(-2, min(value, 2)))  # a float may not hold it
    return value if isinstance(value, float) and value == value else None
