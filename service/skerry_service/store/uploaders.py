"""Who owns each upload. Equal bytes are stored once, so one upload can have many owners."""

import threading
from collections.abc import Collection

from sqlalchemy import ColumnElement, delete, select
from sqlalchemy.orm import Session, sessionmaker

from skerry.access import TokenInfo
from skerry_service.store.tables import Job, JobUpload, Upload

_BATCH = 1000
_IN_A_SHARED_JOB = (
    select(JobUpload)
    .join(Job)
    .where(JobUpload.sha256 == Upload.sha256, Job.owner == Upload.owner, Job.shared)
    .exists()
)


class Uploaders:
    def __init__(self, sessions: sessionmaker[Session], writing: threading.Lock) -> None:
        self._sessions, self._writing = sessions, writing

    def owners(self, sha256: str) -> set[str]:
        with self._sessions() as session:
            return set(session.scalars(select(Upload.owner).where(Upload.sha256 == sha256)))

    def open_to(self, caller: TokenInfo, hashes: Collection[str]) -> set[str]:
        """Those that the caller may use. To the caller, the others do not exist."""
        if caller.admin:
            return set(hashes)
        with self._sessions() as session:
            return _among(session, hashes, (Upload.owner == caller.name) | _IN_A_SHARED_JOB)

    def add(self, owner: str, hashes: Collection[str]) -> None:
        with self._writing, self._sessions.begin() as session:
            new = set(hashes) - _among(session, hashes, Upload.owner == owner)
            session.add_all(Upload(sha256=sha256, owner=owner) for sha256 in new)

    def remove(self, sha256: str, owners: Collection[str]) -> None:
        with self._writing, self._sessions.begin() as session:
            session.execute(delete(Upload).where(Upload.sha256 == sha256, Upload.owner.in_(owners)))


def _among(session: Session, hashes: Collection[str], wanted: ColumnElement[bool]) -> set[str]:
    listed, query = list(hashes), select(Upload.sha256).where(wanted)
    return {
        sha256
        for start in range(0, len(listed), _BATCH)
        for sha256 in session.scalars(
            query.where(Upload.sha256.in_(listed[start : start + _BATCH]))
        )
    }
