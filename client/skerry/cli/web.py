"""`skerry web`."""

from typing import Annotated

from typer import Argument

from skerry.cli.browser import NoBrowser, opened
from skerry.cli.terminal import terminal
from skerry.sdk.blocking import Client
from skerry.sdk.settings import find_settings
from skerry.sdk.sign_in import sign_in_link


def web(
    job_id: Annotated[str | None, Argument(metavar="[JOB]", help="Open this job's page.")] = None,
    no_browser: NoBrowser = False,
) -> None:
    """Open the web page, signed in. Without a browser, print a link that does."""
    found = Client().job(job_id).id if job_id else None
    link, seconds = sign_in_link(find_settings(None, None), found)
    if not no_browser and opened(link):
        terminal(stderr=True).print("Opened in your browser. --no-browser prints a link instead.")
        return
    terminal(stderr=True).print(f"This link signs you in once, within {seconds // 60} minutes:")
    print(link)
