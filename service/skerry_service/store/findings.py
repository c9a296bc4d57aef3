"""A job's evaluations, samples and changes, without its other events."""

from typing import TypeVar

from pydantic_core import from_json

from skerry.events import ChangeEvent, EvalEvent, SampleEvent
from skerry_service.store.jobs import Store
from skerry_service.store.tables import Job

Finding = TypeVar("Finding", EvalEvent, SampleEvent)


def evaluations(store: Store, job: Job) -> list[EvalEvent]:
    return _standing(store, job, EvalEvent)


def samples(store: Store, job: Job) -> list[SampleEvent]:
    return _standing(store, job, SampleEvent)


def changes(store: Store, job: Job) -> list[ChangeEvent]:
    return list(map(ChangeEvent.model_validate_json, store.rare_events(job, "change")))


def _standing(store: Store, job: Job, kind: type[Finding]) -> list[Finding]:
    """By step. None is of weights that a fall back has undone, and none is there twice."""
    wanted, found = kind.model_fields["type"].default, dict[tuple[int, str], Finding]()
    for event in map(from_json, store.rare_events(job, wanted, "state", "recovery")):
        if event["type"] == wanted:
            found[event["step"], event.get("prompt", "")] = kind.model_validate(event)
        elif (kept := event.get("from_step")) is not None:
            found = {key: each for key, each in found.items() if each.step <= kept}
    return sorted((each for each in found.values() if each.step <= job.step), key=lambda e: e.step)
