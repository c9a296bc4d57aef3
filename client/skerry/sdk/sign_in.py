"""A link that opens the web page signed in."""

from urllib.parse import quote

from skerry.response import Response
from skerry.sdk.connection import Connection
from skerry.sdk.io import BlockingIo, finish
from skerry.sdk.settings import Settings


class SignIn(Response):
    code: str
    """It works once."""
    expires_in_s: int


def sign_in_link(settings: Settings, job_id: str | None) -> tuple[str, int]:
    """The link, and the seconds for which it works."""
    connection = Connection(BlockingIo, settings, reconnect_s=0)
    try:
        made = finish(connection.fetch(SignIn, "POST", "/sign-ins"))
    finally:
        finish(connection.io.close())
    view = f"jobs/{quote(job_id, safe='')}" if job_id else ""
    return f"{settings.url}/#/{view}?sign-in={made.code}", made.expires_in_s
