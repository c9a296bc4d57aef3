"""A job's steps as CSV.

A cell is a number, `NaN` or a time, and never text of a user's. So none can be a formula, and none
needs quotes.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime

from skerry_service.store.steps import Step

FIGURES = (
    "grad_norm",
    "lr",
    "tokens",
    "tokens_per_s",
    "step_s",
    "data_s",
    "compute_s",
    "comm_wait_s",
    "update_s",
    "in_block_bytes",
    "cross_block_bytes",
    "peak_memory_bytes",
)
COLUMNS = ("step", "time", "attempt", "loss", "eval_loss", *FIGURES, "mfu")


def csv_chunks(batches: Iterable[list[Step]]) -> Iterator[str]:
    yield _line(COLUMNS)
    for batch in batches:
        yield "".join(_line(_cells(step)) for step in batch)


def _cells(step: Step) -> list[str]:
    number, event, evaluation = step
    eval_loss = _number(evaluation.loss) if evaluation else ""
    if event is None:
        assert evaluation and evaluation.time
        return [str(number), _time(evaluation.time), "", "", eval_loss, *[""] * len(FIGURES), ""]
    return [
        str(number),
        _time(datetime.fromisoformat(event["time"])),
        _number(event["attempt"]),
        _number(event["loss"]),
        eval_loss,
        *(_number(event[name]) for name in FIGURES),
        "" if event["mfu"] is None else _number(event["mfu"]),
    ]


def _number(value: float | None) -> str:
    """An empty cell was not measured. Null was, and is not finite."""
    return "NaN" if value is None else repr(value)


def _time(time: datetime) -> str:
    # Always of one length, since pandas takes a column's format from its first cell.
    return time.isoformat(timespec="microseconds")


def _line(cells: Iterable[str]) -> str:
    return f"{','.join(cells)}\r\n"
