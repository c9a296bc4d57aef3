"""All of a job's steps with their evaluations, a batch at a time."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from pydantic_core import from_json

from skerry.events import EvalEvent
from skerry_service.store.jobs import Store
from skerry_service.store.tables import Job

BATCH = 2000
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
    "mfu",
)
_MEASURED = ("attempt", *FIGURES)


class Step(NamedTuple):
    """Not a `StepEvent`, whose validation would add half to an export's time."""

    number: int
    time: datetime
    figures: dict[str, float]
    """The attempt, and those of `FIGURES` that were measured. Step 0 has none."""
    metrics: Iterable[str]
    results: dict[str, float | None]
    """The loss, the gradient norm and the metrics. A step without a target measured none."""
    evaluation: EvalEvent | None


def read_steps(store: Store, job: Job) -> Iterator[list[Step]]:
    """The steps of `Store.metrics`, up to where `job` stands. No connection is held in between."""
    every = map(EvalEvent.model_validate_json, store.rare_events(job, "eval"))
    evaluations = {each.step: each for each in every}  # the latest of each step
    if (first := evaluations.get(0)) and first.time:
        yield [Step(0, first.time, {}, (), {}, first)]
    done = 0
    while done < job.step and (events := store.metrics(job.id, done, min(BATCH, job.step - done))):
        batch = []
        for event in map(from_json, (stored.json for stored in events)):
            done = event["step"]
            evaluation = evaluations.get(done)
            if evaluation and evaluation.seq < event["seq"]:
                evaluation = None  # of weights that a fall back has undone
            batch.append(step_of(event, evaluation))
        yield batch


def step_of(event: Mapping[str, Any], evaluation: EvalEvent | None = None) -> Step:
    """From a `step` event's JSON."""
    time, metrics = datetime.fromisoformat(event["time"]), event.get("metrics", {})
    figures = {name: event[name] for name in _MEASURED if event[name] is not None}
    results = {"loss": event["loss"], "grad_norm": event["grad_norm"], **metrics}
    results = results if event["tokens"] else {}
    return Step(event["step"], time, figures, metrics.keys(), results, evaluation)
