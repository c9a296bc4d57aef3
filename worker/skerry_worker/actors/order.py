"""What the service asks of a supervisor, and why an attempt at it may fail."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Order:
    title: str
    """Starts the name of each of the job's actors."""
    tasks: str
    """The module whose `train` the ranks call."""
    request: dict[str, Any]
    """For `train`, less what differs by rank."""
    logs: str
    group: Any
    """The placement group. Bundle i is rank i's."""
    nodes: dict[str, dict[str, Any]]
    """By node id: the node's `agent`, and its Ray `port`."""
    marker: str
    version: str
    """This and `marker` are for the preflight."""


@dataclass(frozen=True)
class Failure:
    kind: str
    """`preflight`, `placement`, or a child's: `input`, `peer`, `exception` or `death`."""
    message: str
    rank: int | None = None
    node: str | None = None
    field: str | None = None

    def __str__(self) -> str:
        message = f"{self.field}: {self.message}" if self.field else self.message
        if len(message) > 2000:
            message = f"{message[:2000]}... (the logs have the rest)"
        if self.rank is None:
            return message
        verb = {"death": "died", "peer": "lost its peers"}.get(self.kind, "failed")
        return f"rank {self.rank} on {self.node} {verb}: {message}"
