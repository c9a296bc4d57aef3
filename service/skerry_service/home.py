"""SKERRY_HOME, and the token and database that are in it unless the operator gives others."""

import base64
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from skerry_service.errors import StartError
from skerry_service.store.lease import file_lease
from skerry_service.store.tokens import new_secret

SHORTEST_TOKEN = 32
SHORTEST_WEBHOOK_SECRET = 24


def make_home(home: Path) -> Path:
    home = home.expanduser().resolve()
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StartError(f"SKERRY_HOME: cannot make {home}: {error.strerror}.") from None
    return home


@contextmanager
def home_lease(home: Path, database: URL, own_ray: bool) -> Iterator[None]:
    """With PostgreSQL's lease and a joined cluster, the home may be where nothing can be locked."""
    with ExitStack() as stack:
        if own_ray or database.get_backend_name() == "sqlite":
            try:
                stack.enter_context(file_lease(home / "server.lease", str(home), "SKERRY_HOME"))
            except OSError as error:
                raise StartError(
                    f"SKERRY_HOME: cannot lock {home}: {error.strerror}. Choose another, or give "
                    "both --ray-address and a PostgreSQL --database."
                ) from None
        yield


def database_url(home: Path, url: str | None, password_file: Path | None) -> str | URL:
    if password_file is None:
        return url or URL.create("sqlite", database=str(home / "skerry.db"))
    password = _read_secret("--database-password-file", password_file)
    with suppress(ArgumentError, ValueError):
        parts = make_url(url or "")
        if parts.get_backend_name() == "postgresql" and parts.username and not parts.password:
            return parts.set(password=password)
    raise StartError(
        "--database-password-file needs a --database with a user and no password, "
        "such as postgresql://skerry@host/skerry."
    )


def admin_token(home: Path, file: Path | None) -> str:
    if file is None:
        return _kept(home / "token", new_secret)
    token = _read_secret("--token-file", file).strip()
    if not re.fullmatch(rf"[!-~]{{{SHORTEST_TOKEN},}}", token):
        raise StartError(
            f"--token-file: {file} must hold {SHORTEST_TOKEN} or more ASCII characters, and no "
            "space. Make one with `echo skt_$(openssl rand -hex 32)`."
        )
    return token


def webhook_secret(home: Path, file: Path | None) -> bytes:
    def new() -> str:
        return f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"

    path = file or home / "webhook-secret"
    text = _read_secret("--webhook-secret-file", file).strip() if file else _kept(path, new)
    with suppress(ValueError):
        secret = base64.b64decode(text.removeprefix("whsec_"), validate=True)
        if len(secret) >= SHORTEST_WEBHOOK_SECRET:
            return secret
    raise StartError(
        f"--webhook-secret-file: {path} must hold {SHORTEST_WEBHOOK_SECRET} or more bytes in "
        "base64. Make one with `echo whsec_$(openssl rand -base64 32)`."
    )


def _kept(path: Path, new: Callable[[], str]) -> str:
    """A secret, made on first use, in a file that only its owner can read."""
    if not path.exists():
        path.touch(mode=0o600)
    if path.stat().st_mode & 0o077:
        path.chmod(0o600)
    secret = path.read_text().strip()
    if not secret:
        secret = new()
        path.write_text(f"{secret}\n")
    return secret


def _read_secret(option: str, file: Path) -> str:
    try:
        secret = file.read_text("utf-8-sig", "replace").rstrip("\r\n")
    except OSError as error:
        raise StartError(f"{option}: cannot read {file}: {error.strerror}.") from None
    if not secret:
        raise StartError(f"{option}: {file} is empty.")
    return secret
