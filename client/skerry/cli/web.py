"""`skerry web`."""

import os
import sys
import webbrowser
from typing import Annotated

from typer import Argument, Option

from skerry.cli.terminal import terminal
from skerry.sdk.blocking import Client
from skerry.sdk.settings import find_settings
from skerry.sdk.sign_in import sign_in_link


def web(
    job_id: Annotated[str | None, Argument(metavar="[JOB]", help="Open this job's page.")] = None,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the link.")] = False,
) -> None:
    """Open the web page, signed in. Without a browser, print a link that does."""
    found = Client().job(job_id).id if job_id else None
    link, seconds = sign_in_link(find_settings(None, None), found)
    if not no_browser and _has_screen() and webbrowser.open(link):
        terminal(stderr=True).print("Opened in your browser. --no-browser prints a link instead.")
        return
    terminal(stderr=True).print(f"This link signs you in once, within {seconds // 60} minutes:")
    print(link)


def _has_screen() -> bool:
    """Over SSH, `webbrowser` would start a text browser, which cannot run the page."""
    signs = "DISPLAY", "WAYLAND_DISPLAY", "BROWSER"
    return sys.platform != "linux" or any(map(os.environ.get, signs))
