"""Each option of `skerry serve` and `skerry node` is also a variable, for units and containers."""

import os
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

from typer import Context, Option

from skerry.faults import SkerryError


def settable(command: str) -> Callable[..., Any]:
    """Makes options such as --data-root of `serve`, which SKERRY_SERVE_DATA_ROOT sets too."""

    def option(name: str, metavar: str | None, help: str, **checks: Any) -> Any:
        variable = f"SKERRY_{command}_{name}".upper().replace("-", "_")
        return Option(f"--{name}", envvar=variable, metavar=metavar, help=help, **checks)

    return option


def refuse_unknown_variables(context: Context) -> None:
    """A misspelt one would leave a default in force without a word."""
    command = context.command
    known = [option.envvar for option in command.params if isinstance(option.envvar, str)]
    for name in sorted(os.environ):
        if name.startswith(f"SKERRY_{str(command.name).upper()}_") and name not in known:
            [near] = get_close_matches(name, known, n=1, cutoff=0)
            raise SkerryError(
                f"{name} is no setting of skerry {command.name}. Did you mean {near}?"
            )
