"""A job changes by its events: each is numbered, applied to the job's row, and kept."""

from datetime import UTC, datetime
from typing import NamedTuple

from skerry.events import (
    DataEvent,
    EvalEvent,
    Event,
    PlanEvent,
    RecoveryEvent,
    SampleEvent,
    StateEvent,
    StepEvent,
    WarningEvent,
)
from skerry.job import JobState
from skerry.redaction import redact
from skerry_service.errors import Conflict
from skerry_service.store.tables import Job
from skerry_service.store.transitions import FINISHED, allowed

MAX_WARNINGS = 100
"""On the job itself. Its events hold them all."""


class StoredEvent(NamedTuple):
    seq: int
    type: str
    step: int | None
    json: str


class Journal:
    """What one transaction does to one job."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.events: list[StoredEvent] = []

    def record(self, event: Event) -> None:
        job, step = self.job, None
        event.time = event.time or datetime.now(UTC)
        match event:
            case StateEvent():
                self._enter(event)
                self._count_time(event.time)
            case StepEvent():
                job.step = step = event.step
                job.restart_count = job.restart_count.after_step(step)
            case EvalEvent() | SampleEvent():
                job.evaluated = event.step
            case RecoveryEvent():
                job.step, job.cause = min(job.step, event.from_step), None
                event.cause = redact(event.cause)
            case DataEvent():
                job.steps = event.steps
            case PlanEvent():
                if job.plan:
                    past = {redact(each) for each in {*job.plan.warnings} - {*event.plan.warnings}}
                    job.warnings = [each for each in job.warnings if each not in past]
                job.plan = event.plan
            case WarningEvent():
                event.message = redact(event.message)
                if event.message in job.warnings:
                    return
                job.warnings = [*job.warnings, event.message][:MAX_WARNINGS]
        event.seq = job.last_seq = job.last_seq + 1
        self.events.append(StoredEvent(event.seq, event.type, step, event.model_dump_json()))

    def enter(self, state: JobState, reason: str | None = None) -> None:
        """Record a state, unless the job says just that already."""
        if (state, storable(reason)) != (self.job.state, self.job.reason):
            self.record(StateEvent(state=state, reason=reason))

    def rows(self) -> list[dict[str, object]]:
        return [{"job": self.job.number, **event._asdict()} for event in self.events]

    def _enter(self, event: StateEvent) -> None:
        job = self.job
        if event.state != job.state and not allowed(job.state, event.state):
            raise Conflict(f"Job {job.id} is {job.state}, and cannot become {event.state}.")
        job.state = event.state
        job.reason = event.reason = storable(event.reason)
        if event.from_step is not None:
            job.step = min(job.step, event.from_step)
            job.evaluated = min(job.evaluated, event.from_step)
        if job.state == JobState.STARTING:
            job.started_at = job.started_at or datetime.now(UTC)
        job.finished_at = datetime.now(UTC) if job.state in FINISHED else None

    def _count_time(self, now: datetime) -> None:
        job = self.job
        if job.running_since:  # a supervisor's clock may be behind
            job.ran_s += max(0.0, (now - job.running_since).total_seconds())
        job.running_since = now if job.state in (JobState.STARTING, JobState.RUNNING) else None


def storable(text: str | None) -> str | None:
    """A reason can quote anything, and PostgreSQL takes neither NUL nor broken UTF-8."""
    return text and redact(text).encode(errors="replace").decode().replace("\0", "?")
