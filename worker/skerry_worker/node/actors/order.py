"""What the service asks of a supervisor."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Order:
    name: str
    title: str
    """Starts the name of each of the job's actors."""
    tasks: str
    """The module whose `train` the ranks call."""
    request: dict[str, Any]
    """For the first attempt's `train`, less what differs by rank."""
    restarts: int
    """In a row so far, with no new step between them."""
    cause: dict[str, Any] | None
    """If the first attempt is a recovery, its `cause` and `rank`."""
    logs: str
    group: Any
    """The placement group. Bundle i is rank i's."""
    nodes: dict[str, dict[str, Any]]
    """By node id: the node's `agent`, and its Ray `port`."""
    marker: str
    version: str
    """This and `marker` are for the preflight."""
