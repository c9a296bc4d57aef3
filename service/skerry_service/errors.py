"""The refusals that the service explains to its users."""

from skerry.faults import SkerryError


class StartError(SkerryError):
    """The server cannot start, or cannot go on."""


class NotFound(SkerryError):
    """There is no such job, upload or artifact."""


class Conflict(SkerryError):
    """The request is sound, but not in the present state of things."""
