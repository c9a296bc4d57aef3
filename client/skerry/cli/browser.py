"""Opening a link in the user's browser."""

import os
import sys
import webbrowser
from typing import Annotated

from typer import Option

NoBrowser = Annotated[bool, Option("--no-browser", help="Only print the link.")]

_SIGNS_OF_A_SCREEN = "DISPLAY", "WAYLAND_DISPLAY", "BROWSER"


def opened(link: str) -> bool:
    """Not over SSH, where `webbrowser` would start a text browser that cannot run the page."""
    has_screen = sys.platform != "linux" or any(map(os.environ.get, _SIGNS_OF_A_SCREEN))
    return has_screen and link.startswith(("http://", "https://")) and webbrowser.open(link)
