"""The refusals that the service explains to its users."""

from skerry.faults import SkerryError


class StartError(SkerryError):
    """The server cannot start, or cannot go on."""


class NotFound(SkerryError):
    """There is no such job, upload or artifact."""


class NoSuchJob(NotFound):
    """Also for a job that the caller may not know of, so that the two cannot be told apart."""

    def __init__(self, job_id: str) -> None:
        super().__init__(f"There is no job {job_id!r}. `skerry ls` lists the jobs.")


class Conflict(SkerryError):
    """The request is sound, but not in the present state of things."""


class Forbidden(SkerryError):
    """The token is sound, but this is not its to do."""


class QueueFull(SkerryError):
    """The owner has as many queued jobs as the operator allows."""
