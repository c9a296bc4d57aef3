"""A job's steps as CSV.

A cell is a number, `NaN` or a time, and never text of a user's. So none can be a formula, and none
needs quotes.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import chain, islice

from skerry_service.store.steps import Step

FIGURES = (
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
COLUMNS = ("step", "time", "attempt", "loss", "eval_loss", "grad_norm", *FIGURES, "mfu")


def csv_chunks(batches: Iterable[list[Step]]) -> Iterator[str]:
    rest = iter(batches)
    first = list(islice(rest, 2))  # step 0 may be a batch of its own
    events = (step.event for batch in first for step in batch if step.event)
    metrics = next(events, {}).get("metrics", {})
    columns = [*COLUMNS, *(prefix + name for name in metrics for prefix in ("", "eval_"))]
    yield _line(columns)
    for batch in chain(first, rest):
        yield "".join(_line(row.get(name, "") for name in columns) for row in map(_cells, batch))


def _cells(step: Step) -> dict[str, str]:
    number, event, evaluation = step
    numbers = {"step": number, **step.results}
    if evaluation:
        results = {"loss": evaluation.loss, **evaluation.metrics}
        numbers |= {f"eval_{name}": value for name, value in results.items()}
    if event:
        time = datetime.fromisoformat(event["time"])
        names = "attempt", *FIGURES, "mfu"
        numbers |= {name: event[name] for name in names if event[name] is not None}
    else:
        assert evaluation and evaluation.time
        time = evaluation.time
    return {name: _number(value) for name, value in numbers.items()} | {"time": _time(time)}


def _number(value: float | None) -> str:
    """An empty cell was not measured. Null was, and is not finite."""
    return "NaN" if value is None else repr(value)


def _time(time: datetime) -> str:
    # Always of one length, since pandas takes a column's format from its first cell.
    return time.isoformat(timespec="microseconds")


def _line(cells: Iterable[str]) -> str:
    return f"{','.join(cells)}\r\n"
