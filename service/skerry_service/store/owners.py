"""How many devices each owner may hold, and how much each has used them lately."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from sqlalchemy import select
from sqlalchemy.orm import Session, sessionmaker

from skerry_service.store.tables import Job, Owner

HALF_LIFE_S = 7 * 86400
"""Use of so long ago counts half."""


class Owners:
    """The scheduler asks at every pass, so it is answered from a copy in memory."""

    def __init__(
        self, sessions: sessionmaker[Session], unfinished: Callable[[], Sequence[Job]]
    ) -> None:
        self._unfinished = unfinished
        with sessions() as session:
            self._rows = {row.name: row for row in session.scalars(select(Owner))}

    def committed(self, row: Owner) -> None:
        """Take what `charge` or `set_limit` gave."""
        self._rows = self._rows | {row.name: row}  # a new map, since other threads may be reading

    def limits(self) -> dict[str, int]:
        return {name: row.max_devices for name, row in self._rows.items() if row.max_devices}

    def use(self, now: datetime | None = None) -> defaultdict[str, float]:
        """In device-seconds, with what running jobs have used so far."""
        now = now or datetime.now(UTC)
        use = defaultdict(float, {name: _left(row, now) for name, row in self._rows.items()})
        for job in self._unfinished():
            if job.running_since:
                seconds = (now - job.running_since).total_seconds()
                use[job.owner] += len(job.workers) * _discounted(seconds)
        return use


def charge(session: Session, name: str, devices: int, seconds: float) -> Owner:
    """For a stretch of running that ends now."""
    owner, now = _owner(session, name), datetime.now(UTC)
    owner.device_s, owner.as_of = _left(owner, now) + devices * _discounted(seconds), now
    return owner


def set_limit(session: Session, name: str, max_devices: int | None) -> Owner:
    owner = _owner(session, name)
    owner.max_devices = max_devices
    return owner


def _owner(session: Session, name: str) -> Owner:
    if not (owner := session.get(Owner, name)):
        owner = Owner(name=name, max_devices=None, device_s=0.0, as_of=datetime.now(UTC))
        session.add(owner)
    return owner


def _left(owner: Owner, now: datetime) -> float:
    return owner.device_s * 0.5 ** (max(0.0, (now - owner.as_of).total_seconds()) / HALF_LIFE_S)


def _discounted(seconds: float) -> float:
    return (1 - 0.5 ** (max(0.0, seconds) / HALF_LIFE_S)) * HALF_LIFE_S / math.log(2)
