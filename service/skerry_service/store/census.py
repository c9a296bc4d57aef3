"""How the jobs stand, for a monitor that asks again and again.

Only the events of live and requeued jobs are read, and each of them at most once.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, and_, bindparam, func, select
from sqlalchemy.orm import Session, load_only

from skerry.events import CheckpointEvent, EvalEvent, StateEvent, StepEvent
from skerry.job import JobState
from skerry_service.store.tables import Job, JobEvent

LIVE = (JobState.STARTING, JobState.RUNNING, JobState.RECOVERING)
RECENT_STEPS = 100
FAILURES_SHOWN = 50
FAILURE_AGE = timedelta(hours=1)

_NEVER_LEFT_THE_QUEUE = and_(Job.started_at.is_(None), Job.first_spec.is_(None))
_COLUMNS = (Job.id, Job.name, Job.owner, Job.state, Job.step, Job.steps, Job.workers)
_JOBS = select(Job).options(load_only(*_COLUMNS, Job.last_seq, Job.finished_at))
_NEW = select(JobEvent.type, JobEvent.json).where(
    JobEvent.job == bindparam("job"), JobEvent.seq.between(bindparam("first"), bindparam("last"))
)
_NEW_STEPS = _NEW.where(JobEvent.type == "step").order_by(JobEvent.seq.desc()).limit(RECENT_STEPS)
_MILESTONE = JobEvent.is_rare("state", "eval", "checkpoint", "recovery")
_NEW_MILESTONES = _NEW.where(_MILESTONE).order_by(JobEvent.seq)


@dataclass
class Record:
    """What a job's events come to, up to `seq`."""

    seq: int = 0
    state: JobState | None = None
    state_since: datetime | None = None
    recoveries: int = 0
    step: StepEvent | None = None
    """The last one, as are the next two."""
    evaluation: EvalEvent | None = None
    checkpoint: CheckpointEvent | None = None
    nonfinite: deque[bool] = field(default_factory=lambda: deque(maxlen=RECENT_STEPS))

    def catch_up(self, session: Session, job: Job) -> None:
        if job.last_seq <= self.seq:
            return
        span = {"job": job.number, "first": self.seq + 1, "last": job.last_seq}
        # Both before any change, so that a query that fails leaves nothing to be counted twice.
        milestones = session.connection().execute(_NEW_MILESTONES, span).all()
        steps = session.connection().execute(_NEW_STEPS, span).all()
        for event_type, text in (*milestones, *reversed(steps)):
            self._take(event_type, text)
        self.seq = job.last_seq

    def _take(self, event_type: str, text: str) -> None:
        if event_type == "recovery":
            self.recoveries += 1
        elif event_type == "eval":
            self.evaluation = EvalEvent.model_validate_json(text)
        elif event_type == "checkpoint":
            self.checkpoint = CheckpointEvent.model_validate_json(text)
        elif event_type == "step":
            step = self.step = StepEvent.model_validate_json(text)
            # A step without a target has no loss either, and is no fault.
            self.nonfinite.append(step.tokens > 0 and None in (step.loss, step.grad_norm))
        elif (event := StateEvent.model_validate_json(text)).state != self.state:
            self.state, self.state_since = event.state, event.time


@dataclass(frozen=True)
class Standing:
    counts: dict[JobState, int]
    live: list[tuple[Job, Record]]
    failed: Sequence[Job]
    """Lately, the latest first."""
    queued_since: datetime | None
    """Of the job that has waited longest."""


class Census:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._records: dict[int, Record] = {}

    def take(self, session: Session, now: datetime) -> Standing:
        counted = session.execute(select(Job.state, func.count()).group_by(Job.state))
        counts = dict.fromkeys(JobState, 0) | dict(counted.all())
        queued = Job.state == JobState.QUEUED
        followed = self._follow(session, Job.state.in_(LIVE) | (queued & ~_NEVER_LEFT_THE_QUEUE))
        since = [record.state_since for job, record in followed if job.state not in LIVE]
        since += session.scalars(
            select(func.min(Job.created_at)).where(queued, _NEVER_LEFT_THE_QUEUE)
        )
        failed = _JOBS.where(Job.state == JobState.FAILED, Job.finished_at > now - FAILURE_AGE)
        latest_failed = failed.order_by(Job.finished_at.desc()).limit(FAILURES_SHOWN)
        return Standing(
            counts=counts,
            live=[(job, record) for job, record in followed if job.state in LIVE],
            failed=session.scalars(latest_failed).all(),
            queued_since=min(filter(None, since), default=None),
        )

    def _follow(self, session: Session, which: ColumnElement[bool]) -> list[tuple[Job, Record]]:
        jobs = session.scalars(_JOBS.where(which)).all()
        self._records = {job.number: self._records.get(job.number) or Record() for job in jobs}
        for job in jobs:
            self._records[job.number].catch_up(session, job)
        return [(job, self._records[job.number]) for job in jobs]
