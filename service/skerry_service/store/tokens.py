"""Named tokens. Only their hashes are kept."""

import hashlib
import secrets
import threading
from datetime import UTC, datetime

from sqlalchemy import delete, select
from sqlalchemy.orm import Session, sessionmaker

from skerry.access import ADMIN, NewToken, TokenInfo
from skerry_service.errors import Conflict, NotFound
from skerry_service.store.owners import Owners, set_limit
from skerry_service.store.tables import Token


def new_secret() -> str:
    """Its prefix lets redaction, and scanners of repositories, know it."""
    return f"skt_{secrets.token_hex(32)}"


def _digest(secret: str) -> str:
    # A slow hash protects guessable passwords. These are 256 random bits.
    return hashlib.sha256(secret.encode()).hexdigest()


class Tokens:
    """The server is the table's only writer, so requests are answered from a copy in memory."""

    def __init__(
        self, sessions: sessionmaker[Session], writing: threading.Lock, owners: Owners
    ) -> None:
        self._sessions, self._writing, self._owners = sessions, writing, owners
        with sessions() as session:
            self._known = {
                row.sha256: TokenInfo.model_validate(row, from_attributes=True)
                for row in session.scalars(select(Token))
            }
        limits = owners.limits()
        for token in self._known.values():
            token.max_devices = limits.get(token.name)

    def set_home_token(self, secret: str) -> None:
        """It is not stored, so that a new one in SKERRY_HOME replaces it."""
        self._known[_digest(secret)] = TokenInfo(name=ADMIN, admin=True)

    def holder(self, secret: str) -> TokenInfo | None:
        return self._known.get(_digest(secret))

    def stands(self, token: TokenInfo) -> bool:
        return any(token is other for other in self._known.copy().values())

    def all(self) -> list[TokenInfo]:
        return sorted(self._known.copy().values(), key=lambda token: token.name)

    def create(
        self,
        name: str,
        *,
        admin: bool = False,
        viewer: bool = False,
        max_priority: int | None = None,
        max_devices: int | None = None,
    ) -> NewToken:
        secret = new_secret()
        token = TokenInfo(
            name=name,
            admin=admin,
            viewer=viewer,
            max_priority=max_priority if admin else max_priority or 0,
            max_devices=max_devices,
            created_at=datetime.now(UTC),
        )
        with self._writing:
            if name == ADMIN or any(other.name == name for other in self._known.values()):
                raise Conflict(f"{name} has a token already. Revoke it, or choose another name.")
            with self._sessions.begin() as session:
                session.add(
                    Token(sha256=_digest(secret), **token.model_dump(exclude={"max_devices"}))
                )
                owner = set_limit(session, name, max_devices)
            self._owners.committed(owner)
            self._known[_digest(secret)] = token
        return NewToken(token=secret, **dict(token))

    def revoke(self, name: str) -> TokenInfo:
        if name == ADMIN:
            raise Conflict(
                f"To replace {ADMIN}'s token, delete SKERRY_HOME/token (or change the "
                "--token-file) and restart."
            )
        with self._writing:
            digest = next((key for key, token in self._known.items() if token.name == name), None)
            if digest is None:
                raise NotFound(f"There is no token {name!r}. `skerry token ls` lists them.")
            with self._sessions.begin() as session:
                session.execute(delete(Token).where(Token.sha256 == digest))
            return self._known.pop(digest)
