"""What calls to the cluster return and raise."""

from typing import NamedTuple

from skerry.faults import SkerryError
from skerry.job import JobState


class Outcome(NamedTuple):
    """Where the service sends a job from its supervisor, which may never have learned of it."""

    state: JobState
    reason: str | None


class ClusterError(SkerryError):
    """Ray is unreachable, or could not do what was asked."""


class DevicesTaken(ClusterError):
    """A plan's devices went to somebody else before they could be reserved."""


class StorageUnusable(ClusterError):
    """A task could not use the storage, which may well pass."""


class SupervisorLost(SkerryError):
    """The job has no supervisor any more."""
