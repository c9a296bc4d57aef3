"""`skerry metrics`."""

import csv
import json
import math
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, TextIO

from typer import Option

from skerry.cli.jobs import served
from skerry.cli.options import JobId, Json
from skerry.cli.terminal import counted, duration, note, print_json, print_table, size, waiting
from skerry.faults import SkerryError
from skerry.sdk.blocking import Job

ROWS = 20
STANDARD_OUTPUT = "-"
SOURCE = "eval_loss_"
Column = tuple[str, Callable[[float], str]]
"""Its head, and how a number is written."""
COLUMNS: dict[str, Column] = {
    "step": ("Step", "{:.0f}".format),
    "loss": ("Loss", "{:.4f}".format),
    "eval_loss": ("Held-out", "{:.4f}".format),
    "grad_norm": ("Grad norm", "{:.3g}".format),
    "lr": ("LR", "{:.2e}".format),
    "tokens_per_s": ("Tokens/s", "{:,.0f}".format),
    "mfu": ("MFU", "{:.0%}".format),
    "step_s": ("Time", duration),
    "cross_block_bytes": ("Across blocks", size),
}

Row = dict[str, str]


def metrics(
    job_id: JobId,
    file: Annotated[
        str | None,
        Option("--csv", metavar="FILE", help="Write every step as CSV. - is standard output."),
    ] = None,
    folder: Annotated[
        str | None,
        Option("--tensorboard", metavar="DIR", help="Write every step as a TensorBoard run."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a job's steps so far, or write them for a spreadsheet or TensorBoard."""
    if file == STANDARD_OUTPUT and (as_json or folder):
        raise SkerryError(
            "--csv - needs standard output to itself. With --json or --tensorboard, name a file."
        )
    job = served(job_id)
    if file == STANDARD_OUTPUT:
        with _opened_csv(job) as text:
            shutil.copyfileobj(text, sys.stdout)
    elif file or folder:
        with waiting("Downloading"):
            written = [str(job.download_csv(file))] if file else []
            written += [str(job.download_tensorboard(folder))] if folder else []
        print(json.dumps(written) if as_json else "\n".join(written))
    elif as_json:
        print_json(job.metrics())
    else:
        _show(job)


@contextmanager
def _opened_csv(job: Job) -> Iterator[TextIO]:
    with tempfile.TemporaryDirectory(prefix="skerry-") as folder:
        with waiting("Downloading"):
            job.download_csv(file := Path(folder, "metrics.csv"))
        with file.open() as text:
            yield text


def _show(job: Job) -> None:
    with _opened_csv(job) as text:
        reader = csv.DictReader(text)
        columns = _with_sources(reader.fieldnames or ())
        rows = [{name: row[name] for name in columns} for row in reader]
    if not rows:
        note(f"Job {job.id} is {job.state}, and has done no step.")
        return
    shown = _spread(rows)
    names = [name for name in columns if any(row[name] for row in shown)]
    cells = [[_cell(columns[name], row[name]) for name in names] for row in shown]
    print_table([columns[name][0] for name in names], cells)
    if len(shown) < len(rows):
        steps = counted(int(rows[-1]["step"]), "step")
        note(f"For all {steps}, add --csv FILE, --tensorboard DIR or --json.")


def _with_sources(given: Iterable[str]) -> dict[str, Column]:
    """Each named held-out source follows the overall loss."""
    columns, after = list(COLUMNS.items()), list(COLUMNS).index("eval_loss") + 1
    form = COLUMNS["eval_loss"][1]
    named = [(name, (name.removeprefix(SOURCE), form)) for name in given if name.startswith(SOURCE)]
    return dict(columns[:after] + named + columns[after:])


def _spread(rows: list[Row]) -> list[Row]:
    """The first and the last, steps at even spaces, and all that were evaluated."""
    last = rows[-1]["step"]
    stride = max(1, math.ceil(int(last) / ROWS))
    return [
        row
        for row in rows
        if row["eval_loss"] or row["step"] in ("1", last) or int(row["step"]) % stride == 0
    ]


def _cell(column: Column, text: str) -> str:
    if text == "NaN":
        return "not finite"
    return text and column[1](float(text))
