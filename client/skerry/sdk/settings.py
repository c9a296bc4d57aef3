"""Where the service is, and the token for it."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from skerry.faults import SkerryError

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8470


def home() -> Path:
    return Path(os.environ.get("SKERRY_HOME") or "~/.skerry").expanduser()


@dataclass(frozen=True)
class Settings:
    url: str
    token: str = field(repr=False)
    token_source: str
    """For the message when the service refuses it."""

    @property
    def is_local(self) -> bool:
        return httpx.URL(self.url).host in ("127.0.0.1", "::1", "localhost")


def find_settings(url: str | None, token: str | None) -> Settings:
    """Arguments come first, then the environment, then the defaults of `skerry serve`."""
    url = url or os.environ.get("SKERRY_URL") or f"http://{DEFAULT_HOST}:{DEFAULT_PORT}"
    if not _is_http(url):
        raise SkerryError(f"{url!r} is no service address. Write it as http://HOST:PORT.")
    token, source = (token, "the token argument") if token is not None else _find_token()
    token = token.strip()
    if not (token.isascii() and token.isprintable()):
        raise SkerryError(f"The token from {source} has characters that no token has.")
    return Settings(url.rstrip("/"), token, source)


def _is_http(url: str) -> bool:
    try:
        parts = httpx.URL(url)
    except httpx.InvalidURL:
        return False
    return parts.scheme in ("http", "https") and bool(parts.host) and (parts.port or 0) < 2**16


def _find_token() -> tuple[str, str]:
    if token := os.environ.get("SKERRY_TOKEN"):
        return token, "SKERRY_TOKEN"
    file = home() / "token"
    try:
        return file.read_text("utf-8-sig", "replace"), str(file)
    except OSError:
        return "", str(file)  # that no service runs is likelier, and the first call will tell
