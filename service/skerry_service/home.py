"""SKERRY_HOME and the token in it."""

from pathlib import Path

from skerry_service.errors import StartError
from skerry_service.store.tokens import new_secret


def make_home(home: Path) -> Path:
    home = home.expanduser().resolve()
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StartError(f"SKERRY_HOME: cannot make {home}: {error.strerror}.") from None
    return home


def read_token(home: Path) -> str:
    """The token, made on first use, in a file that only its owner can read."""
    path = home / "token"
    if not path.exists():
        path.touch(mode=0o600)
    if path.stat().st_mode & 0o077:
        path.chmod(0o600)
    token = path.read_text().strip()
    if not token:
        token = new_secret()
        path.write_text(f"{token}\n")
    return token
