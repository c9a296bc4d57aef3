"""All of a job's steps with their evaluations, a batch at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic_core import from_json
from sqlalchemy import select

from skerry.events import EvalEvent
from skerry_service.store.jobs import Store
from skerry_service.store.tables import Job, JobEvent

BATCH = 2000


class Step(NamedTuple):
    number: int
    event: dict[str, Any] | None
    """As plain data, since a model would double an export's time. Step 0 has none."""
    evaluation: EvalEvent | None

    @property
    def results(self) -> dict[str, float | None]:
        """The loss, the gradient norm and the metrics. A step without a target measured none."""
        event = self.event
        if not event or not event["tokens"]:
            return {}
        return {"loss": event["loss"], "grad_norm": event["grad_norm"], **event.get("metrics", {})}


def read_steps(store: Store, job: Job) -> Iterator[list[Step]]:
    """The steps of `Store.metrics`, up to where `job` stands. No connection is held in between."""
    evaluations = _evaluations(store, job)
    if 0 in evaluations:
        yield [Step(0, None, evaluations[0])]
    done = 0
    while done < job.step and (events := store.metrics(job.id, done, min(BATCH, job.step - done))):
        batch = []
        for event in map(from_json, (stored.json for stored in events)):
            done = event["step"]
            evaluation = evaluations.get(done)
            if evaluation and evaluation.seq < event["seq"]:
                evaluation = None  # of weights that a fall back has undone
            batch.append(Step(done, event, evaluation))
        yield batch


def _evaluations(store: Store, job: Job) -> dict[int, EvalEvent]:
    """The latest for each step."""
    # `step IS NULL` lets the index pass over the steps.
    mine = JobEvent.job == job.number, JobEvent.step.is_(None), JobEvent.type == "eval"
    with store.reading() as session:
        texts = session.scalars(select(JobEvent.json).where(*mine).order_by(JobEvent.seq))
        return {event.step: event for event in map(EvalEvent.model_validate_json, texts)}
