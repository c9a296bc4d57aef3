"""`skerry web` and `skerry dashboard`, which open a link in the user's browser."""

import json
import os
import sys
import webbrowser
from typing import Annotated

from typer import Argument, Option

from skerry.cli.jobs import served
from skerry.cli.terminal import note
from skerry.faults import SkerryError
from skerry.sdk.blocking import Client
from skerry.sdk.settings import find_settings, home
from skerry.sdk.sign_in import sign_in_link

NoBrowser = Annotated[bool, Option("--no-browser", help="Only print the link.")]

_SIGNS_OF_A_SCREEN = "DISPLAY", "WAYLAND_DISPLAY", "BROWSER"


def _opened(link: str) -> bool:
    """Not over SSH, where `webbrowser` would start a text browser that cannot run the page."""
    has_screen = sys.platform != "linux" or any(map(os.environ.get, _SIGNS_OF_A_SCREEN))
    return has_screen and link.startswith(("http://", "https://")) and webbrowser.open(link)


def web(
    job_id: Annotated[str | None, Argument(metavar="[JOB]", help="Open this job's page.")] = None,
    no_browser: NoBrowser = False,
) -> None:
    """Open the web page, signed in. Without a browser, print a link that does."""
    found = Client().job(job_id).id if job_id else None
    link, seconds = sign_in_link(find_settings(None, None), found)
    if not no_browser and _opened(link):
        note("Opened in your browser. --no-browser prints a link instead.")
        return
    note(f"This link signs you in once, within {seconds // 60} minutes:")
    print(link)


OWN_SIGN_IN = "It asks for Ray's token, which `skerry dashboard --token` prints."
OTHER_SIGN_IN = (
    "If it asks for a token, that is Ray's, not Skerry's: the cluster's RAY_AUTH_TOKEN, or for "
    "Skerry's own Ray what `skerry dashboard --token` prints on the server's machine."
)


def dashboard(
    job_id: Annotated[str | None, Argument(metavar="[JOB]", help="Go to this job.")] = None,
    token: Annotated[
        bool, Option("--token", help="Print the token of Skerry's own Ray on this machine.")
    ] = False,
    no_browser: NoBrowser = False,
) -> None:
    """Print the link to Ray's dashboard, and open it where there is a screen."""
    if token:
        print(_required_token())
        return
    print(link := _link(job_id), flush=True)
    is_own = find_settings(None, None).is_local and _own_token()
    note(OWN_SIGN_IN if is_own else OTHER_SIGN_IN)
    if not no_browser and sys.stdout.isatty():  # or a script is reading the link
        _opened(link)


def _link(job_id: str | None) -> str:
    if not (base := Client().cluster().dashboard_url):
        raise SkerryError(
            "This Ray has no dashboard. Start its head with `skerry node --head` and no "
            "--no-dashboard, or with `ray start --include-dashboard=true`."
        )
    if job_id is None:
        return f"{base}/#/jobs"
    if not (link := served(job_id).dashboard_url):
        raise SkerryError(
            f"Job {job_id} never ran on the present Ray, so its dashboard has nothing of it. "
            f"`skerry logs {job_id}` prints what the job printed."
        )
    return link


def _own_token() -> str | None:
    """From the server's files: it lets anyone run any code, so the API never gives it out."""
    try:
        record = json.loads((home() / "ray" / "head.json").read_text())
        os.kill(record["pid"], 0)  # sends nothing, and fails if that Ray has ended
        return str(record["token"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _required_token() -> str:
    if token := _own_token():
        return token
    raise SkerryError(
        f"No Ray of Skerry's own runs from {home()}. Run this on the server's machine, as its user "
        "and with its SKERRY_HOME. With --ray-address, the token is the cluster's RAY_AUTH_TOKEN."
    )
