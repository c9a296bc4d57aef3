"""What an actor learns of the process that does a task.

Only the standard library is imported here, since each rank's start waits for its actor's imports.
"""

import pickle
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

T_co = TypeVar("T_co", covariant=True)

Command = Literal["pause", "abort"]
Phase = Literal["starting", "training", "evaluating", "saving", "exporting", "rescuing"]
Activity = Literal["busy", "idle", "stopped"]
"""A process, as it looks from outside."""
FailureKind = Literal[
    "preflight",
    "input",
    "exception",
    "node",
    "hang",
    "placement",
    "death",
    "storage",
    "environment",
    "peer",
    "dismissed",
]
"""A kind can be the result of those before it."""


class Sealed(Generic[T_co]):
    """A value that the processes on its way pass on without importing its classes."""

    def __init__(self, value: T_co) -> None:
        self._pickled = pickle.dumps(value)

    def open(self) -> T_co:
        return pickle.loads(self._pickled)


@dataclass(frozen=True)
class Started:
    pid: int


@dataclass(frozen=True)
class Line:
    """Of standard output or error."""

    time: float
    text: str


@dataclass(frozen=True)
class Heartbeat:
    phase: Phase
    step: int
    progress: int
    """Grows with each microbatch."""
    collective: str | None
    """The one that holds the rank up."""


@dataclass(frozen=True)
class Progress:
    """Of tokenizing, in bytes."""

    done: int
    total: int


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    message: str
    rank: int | None = None
    node: str | None = None
    field: str | None = None
    """Of the spec, where the input is at fault."""


@dataclass(frozen=True)
class Finished(Generic[T_co]):
    result: Sealed[T_co]
