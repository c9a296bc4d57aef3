"""Why an attempt ended, which of several failures is the cause, and whether to try again."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

KINDS = {
    "preflight": "failed",
    "input": "failed",
    "exception": "failed",
    "node": "was lost with its node",
    "hang": "hung",
    "placement": "failed",
    "death": "died",
    "storage": "could not use the storage",
    "environment": "failed",
    "peer": "lost its peers",
    "dismissed": "was ended",
}
"""Each kind's verb. A kind can be the result of those above it."""

WOULD_REPEAT = ("preflight", "input", "exception")
LONGEST_MESSAGE = 2000


@dataclass(frozen=True)
class Failure:
    kind: str
    message: str
    rank: int | None = None
    node: str | None = None
    field: str | None = None

    def __str__(self) -> str:
        message = f"{self.field}: {self.message}" if self.field else self.message
        if len(message) > LONGEST_MESSAGE:
            message = f"{message[:LONGEST_MESSAGE]}... (the logs have the rest)"
        if self.rank is None:
            return message
        return f"rank {self.rank} on {self.node} {KINDS[self.kind]}: {message}"


def blame(failures: Iterable[Failure]) -> Failure:
    """The likeliest cause of the others. Among equals, the first."""
    return min(failures, key=lambda failure: list(KINDS).index(failure.kind))


def decide(
    failure: Failure, *, trained: bool, restarts: int, max_restarts: int
) -> tuple[Literal["restart", "move", "fail", "give up"], int]:
    """What to do next, and how many restarts in a row that makes.

    `trained` says whether the attempt got as far as training.
    """
    if failure.kind in WOULD_REPEAT:
        return "fail", restarts
    if failure.kind == "node" and not trained:  # one outage may spoil many starts
        return "move", restarts
    if restarts >= max_restarts:
        return "give up", restarts
    return "move" if failure.kind in ("node", "placement") else "restart", restarts + 1
