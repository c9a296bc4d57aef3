"""Who may use a service, and how much."""

from datetime import datetime

from skerry.response import Response

ADMIN = "admin"
"""The name of the token in the server's SKERRY_HOME."""


class TokenInfo(Response):
    name: str
    """The owner of the jobs and uploads that the token makes."""
    admin: bool = False
    """Whether it may change anyone's jobs, and make and revoke tokens."""
    created_at: datetime | None = None
    """Null for the token in SKERRY_HOME."""


class NewToken(TokenInfo):
    token: str
    """Given only this once, since the service keeps just its hash."""


class Limits(Response):
    """Those that the operator sets."""

    upload_bytes: int = 2**40
    """Of one file."""
    requests_per_s: int = 500
    """For each token. Ten seconds' worth may come at once."""
    queued_jobs: int = 2000
    """For each owner."""
