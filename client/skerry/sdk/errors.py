"""What a call can raise, besides `SpecError`."""

from skerry.faults import SkerryError


class UnreachableError(SkerryError, ConnectionError):
    """No answer came from the service."""


class ApiError(SkerryError):
    """The service refused a request, or failed at it."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(status, detail)
        self.status = status
        self.detail = detail

    def __str__(self) -> str:
        return self.detail


class AuthError(ApiError):
    """The token is missing or wrong, or this is not its to do."""


class RateError(ApiError):
    """The token has asked too often."""


class NotFoundError(ApiError):
    """There is no such job or file."""


class JobError(SkerryError):
    """The job has not succeeded, so there is no model."""


class WaitTimeoutError(SkerryError, TimeoutError):
    """`wait()` ran out of time. The job goes on."""
