"""Where Ray's dashboard shows each job. A link costs no call to Ray."""

import os
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from skerry_service.cluster.reports import ClusterError

OVERRIDE = "RAY_OVERRIDE_DASHBOARD_URL"


@dataclass(frozen=True)
class Links:
    dashboard: str | None = None
    listed: set[str] = field(default_factory=set)
    """The jobs that have a page there: all that this Ray has ever placed."""

    def to_job(self, job_id: str, *, finished: bool) -> str | None:
        """A job that this Ray has yet to place gets the list in which it will appear."""
        if self.dashboard and job_id in self.listed:
            return f"{self.dashboard}/#/jobs/{job_id}"
        return f"{self.dashboard}/#/jobs" if self.dashboard and not finished else None


def overriding_url() -> str | None:
    """The dashboard's address for users, where a proxy stands in front of it."""
    if not (given := os.environ.get(OVERRIDE, "").strip()):
        return None
    url = given if "://" in given else f"http://{given}"
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound or any(mark in url for mark in "?#@ "):
        raise ClusterError(f"{OVERRIDE} must look like https://HOST[:PORT][/PATH].")
    return url.rstrip("/")
