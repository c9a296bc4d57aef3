"""Which of several failures is the cause, and what to do about it."""

from collections.abc import Iterable
from typing import Literal, get_args

from skerry.messages.child import Failure, FailureKind


def blame(failures: Iterable[Failure]) -> Failure:
    """The likeliest cause of the others. Among equals, the first."""
    return min(failures, key=lambda failure: get_args(FailureKind).index(failure.kind))


def remedy(failure: Failure) -> Literal["restart", "move"] | None:
    """None for one that would only happen again."""
    if failure.kind in ("preflight", "input", "exception"):
        return None
    return "move" if failure.kind in ("node", "placement") else "restart"
