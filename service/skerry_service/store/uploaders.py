"""Who first sent each upload, and so may delete it."""

import threading

from sqlalchemy import delete, select
from sqlalchemy.orm import Session, sessionmaker

from skerry_service.store.tables import Upload


class Uploaders:
    def __init__(self, sessions: sessionmaker[Session], writing: threading.Lock) -> None:
        self._sessions, self._writing = sessions, writing

    def owner(self, sha256: str) -> str | None:
        with self._sessions() as session:
            return session.scalar(select(Upload.owner).where(Upload.sha256 == sha256))

    def note(self, sha256: str, owner: str) -> None:
        with self._writing, self._sessions.begin() as session:
            if session.get(Upload, sha256) is None:
                session.add(Upload(sha256=sha256, owner=owner))

    def forget(self, sha256: str) -> None:
        with self._writing, self._sessions.begin() as session:
            session.execute(delete(Upload).where(Upload.sha256 == sha256))
