"""Output that is safe for users' text, and numbers as people read them."""

import re
from collections.abc import Iterable, Sequence

from pydantic import BaseModel
from rich.console import Console
from rich.status import Status
from rich.table import Column, Table
from rich.text import Text

from skerry.job import JobState

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_STATE_STYLES = {"running": "cyan", "succeeded": "green", "failed": "red", "cancelled": "dim"}


def terminal(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 1000  # a pipe has no edge to fold tables at
    return console


def waiting(message: str) -> Status:
    """A spinner for a `with` block. It shows only on a terminal, and leaves no trace."""
    return terminal(stderr=True).status(message)


def plain(text: object, style: str = "") -> Text:
    """Text that is taken neither for markup nor for the terminal's control codes."""
    return Text(_ESCAPES.sub("", str(text)), style)


def state_text(state: JobState) -> Text:
    return plain(state, _STATE_STYLES.get(state, "yellow"))


def warning_text(message: str) -> Text:
    return plain(f"warning: {message}", "yellow")


def table(headers: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> Table:
    """Without headers, the rows are pairs of a label and a value."""
    styles = [""] * len(headers) if headers else ["bold", ""]
    columns = (
        Column(header, style=style, overflow="fold")
        for header, style in zip(headers or ("", ""), styles, strict=True)
    )
    grid = Table(*columns, box=None, pad_edge=False, show_header=bool(headers))
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return grid


def say(text: object, style: str = "") -> None:
    terminal().print(plain(text, style))


def note(text: object, style: str = "") -> None:
    """On standard error, so that it is no part of a command's result."""
    terminal(stderr=True).print(plain(text, style))


def print_table(headers: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    terminal().print(table(headers, rows), soft_wrap=False)


def print_json(value: BaseModel | Sequence[BaseModel]) -> None:
    if isinstance(value, BaseModel):
        print(value.model_dump_json(), flush=True)
    else:
        print(f"[{','.join(item.model_dump_json() for item in value)}]", flush=True)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} TB"


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds * 1000:.2g} ms" if seconds < 0.0995 else f"{seconds:.2g} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min {seconds:02} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
