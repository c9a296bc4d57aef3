"""Every read and write of jobs and events."""

import re
import secrets
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from sqlalchemy import Engine, delete, func, insert, select
from sqlalchemy.orm import Session, object_session, sessionmaker

from skerry.access import ADMIN
from skerry.events import CheckpointEvent, StateEvent, WarningEvent
from skerry.job import JobState, Worker
from skerry.messages.dataset import Dataset
from skerry.messages.reports import Cause, SupervisorReport
from skerry.plan import Plan
from skerry.spec import JobSpec
from skerry_service.errors import Conflict, NoSuchJob
from skerry_service.rights import may_name
from skerry_service.store import lifecycle
from skerry_service.store.aside import Aside
from skerry_service.store.deliveries import Deliveries, follow_spec
from skerry_service.store.journal import Journal, StoredEvent
from skerry_service.store.listing import Listing
from skerry_service.store.owners import Owners, charge
from skerry_service.store.reserve import Reserve
from skerry_service.store.resumes import Kept
from skerry_service.store.series import Series
from skerry_service.store.summaries import Summaries
from skerry_service.store.tables import Job, JobEvent, JobUpload, SpecDocument
from skerry_service.store.tokens import Tokens
from skerry_service.store.transitions import FINISHED, UNFINISHED
from skerry_service.store.uploaders import Uploaders

Listener = Callable[[str, list[StoredEvent]], None]
"""Told a job's new events, in order, once they are committed. It must not block."""

_EVENT = (JobEvent.seq, JobEvent.type, JobEvent.step, JobEvent.json)
_JOB_ID = re.compile(r"job-[0-9a-f]{10}")


class NewJob(NamedTuple):
    spec: JobSpec
    reason: str
    key: str | None
    uploads: Iterable[str]
    pinned: JobSpec | None
    """What it runs as."""


class Store:
    """Thread-safe. The jobs that it returns are snapshots."""

    def __init__(self, engine: Engine, *listeners: Listener) -> None:
        self._sessions = sessionmaker(engine, expire_on_commit=False)
        self._listeners = listeners
        self.at_first_start: list[Callable[[timedelta], None]] = []
        """Each is told how long a job has waited since its submission."""
        # The lease makes this process the only writer, so a lock here orders all writes.
        self._writing = threading.Lock()
        self.owners = Owners(self._sessions, self.unfinished)
        self.tokens = Tokens(self._sessions, self._writing, self.owners)
        self.uploaders = Uploaders(self._sessions, self._writing)
        self.aside = Aside(self._sessions, self._writing)
        self.deliveries = Deliveries(self._sessions, self._writing)
        self.reserve = Reserve(engine, self._writing)
        self.listing = Listing(self._sessions)
        with self._sessions() as session:
            unfinished = session.scalars(select(Job).where(Job.state.in_(UNFINISHED)))
            self._unfinished = {job.number: job for job in unfinished}
        self.series = Series(self._sessions)
        self.summaries = Summaries(self._sessions, self.listing, self.owners)

    @contextmanager
    def reading(self) -> Iterator[Session]:
        """A session for other modules' queries. It is never flushed or committed."""
        with self._sessions(autoflush=False) as session:
            yield session

    def get(self, job_id: str) -> Job:
        with self._sessions() as session:
            return _find(session, job_id)

    def with_key(self, key: str | None, spec: JobSpec, owner: str = ADMIN) -> Job | None:
        """The owner's job with this idempotency key, which must be for this spec."""
        if key is None:
            return None
        with self._sessions() as session:
            job = session.scalar(select(Job).where(Job.idempotency_key == key, Job.owner == owner))
        if job is None:
            return None
        first = JobSpec.parse(job.first_spec or job.spec, admitted=True)
        if first.model_dump() != spec.model_dump():
            raise Conflict(f"This Idempotency-Key made {job.id}, from another spec. Use a new key.")
        return job

    def unfinished(self) -> Sequence[Job]:
        """The oldest first. They are shared with other callers."""
        return [job for _, job in sorted(self._unfinished.copy().items())]

    def count_queued(self, owner: str) -> int:
        query = select(func.count()).where(Job.state == JobState.QUEUED, Job.owner == owner)
        with self._sessions() as session:
            return session.scalar(query) or 0

    def needing(self, sha256: str, owners: Collection[str]) -> str | None:
        """The id of an unfinished job of one of these owners that needs this upload."""
        query = select(Job.id).join(JobUpload).where(JobUpload.sha256 == sha256)
        query = query.where(Job.state.in_(UNFINISHED), Job.owner.in_(owners))
        with self._sessions() as session:
            return session.scalar(query.limit(1))

    def without_hidden_jobs(self, job_id: str, reason: str) -> str:
        """A reason for this job, less the ids of jobs that its readers may not know of."""
        job = self.listing.get(job_id)

        def shown(found: re.Match[str]) -> str:
            other = self.listing.get(found[0])
            return found[0] if job and other and may_name(other, job) else "another job"

        return _JOB_ID.sub(shown, reason)

    def events(self, job_id: str, after: int, limit: int) -> tuple[JobState, list[StoredEvent]]:
        """The job's state, and events that are at least as new as that."""
        with self._sessions() as session:
            job = _find(session, job_id)
            query = select(*_EVENT).where(JobEvent.job == job.number, JobEvent.seq > after)
            rows = session.execute(query.order_by(JobEvent.seq).limit(limit))
            return job.state, [StoredEvent(*row) for row in rows]

    def rare_events(self, job: Job, *types: str) -> Sequence[str]:
        """The JSON of the job's events of these types, in order."""
        query = select(JobEvent.json).where(JobEvent.job == job.number, JobEvent.is_rare(*types))
        with self._sessions() as session:
            return session.scalars(query.order_by(JobEvent.seq)).all()

    def saved_step(self, job: Job) -> int:
        """Of the last checkpoint that the job announced, or 0."""
        saves = self.rare_events(job, "checkpoint")
        return CheckpointEvent.model_validate_json(saves[-1]).step if saves else 0

    def metrics(self, job_id: str, after_step: int, limit: int) -> list[StoredEvent]:
        """Each step once, in order; of a step that was redone, the latest. None that was undone."""
        with self._sessions() as session:
            job = _find(session, job_id)
            mine = JobEvent.job == job.number
            latest = (
                select(func.max(JobEvent.seq))
                .where(mine, JobEvent.step > after_step, JobEvent.step <= job.step)
                .group_by(JobEvent.step)
                .order_by(JobEvent.step)
                .limit(limit)
            )
            # Sorted here: with ORDER BY, SQLite would walk all of the job's steps.
            rows = session.execute(select(*_EVENT).where(mine, JobEvent.seq.in_(latest)))
            return sorted((StoredEvent(*row) for row in rows), key=lambda event: event.step or 0)

    def create(
        self,
        spec: JobSpec,
        reason: str,
        key: str | None = None,
        uploads: Iterable[str] = (),
        owner: str = ADMIN,
        pinned: JobSpec | None = None,
    ) -> Job:
        return self.create_all([NewJob(spec, reason, key, uploads, pinned)], owner)[0]

    def create_all(self, wanted: Sequence[NewJob], owner: str) -> list[Job]:
        """Queue all of them or none. If their idempotency keys have jobs, it gives those."""
        with self._writing:
            found = (self.with_key(each.key, each.spec, owner) for each in wanted)
            if earlier := [job for job in found if job]:
                return earlier
            with self._sessions.begin() as session:
                jobs = [_add(session, each, owner) for each in wanted]
            for job in jobs:
                self._committed(job)
        return jobs

    def explain_wait(self, job_id: str, why: str) -> None:
        with self._change(job_id) as journal:
            if journal.job.waiting:
                journal.enter(journal.job.state, journal.job.explained(why))

    def set_dataset(self, job_id: str, dataset: Dataset, spec: SpecDocument | None = None) -> None:
        """The first stands. One that was made for a `spec` which the job has left is dropped."""
        with self._change(job_id) as journal:
            job = journal.job
            if job.state == JobState.QUEUED and job.dataset is None and spec in (None, job.spec):
                lifecycle.set_dataset(journal, dataset)

    def count_overtaking(self, job_id: str) -> None:
        with self._change(job_id) as journal:
            journal.job.overtaken += 1

    def set_launching(self, job_id: str, plan: Plan | None) -> Job:
        with self._change(job_id) as journal:
            journal.job.launching = plan
        return journal.job

    def start(self, job_id: str, plan: Plan) -> Job:
        """Begin the next attempt, under a new supervisor."""
        with self._change(job_id) as journal:
            job, is_first = journal.job, journal.job.started_at is None
            lifecycle.start(journal, plan)
        if is_first and job.started_at:
            for listener in self.at_first_start:
                listener(job.started_at - job.created_at)
        return job

    def relay(
        self,
        job_id: str,
        supervisor: int,
        events: Iterable[tuple[int, SupervisorReport]],
        workers: Sequence[Worker] = (),
    ) -> Job:
        """Take a supervisor's numbered events, less those already taken."""
        with self._change(job_id) as journal:
            job = journal.job
            if job.supervisor != supervisor:
                return job
            if before := job.before_outage:
                job.before_outage = None
                journal.enter(before.state, before.reason)
            if workers:
                job.workers = list(workers)
            for number, report in events:
                if number > job.relayed:
                    job.relayed = number
                    lifecycle.hear(journal, report)
        return job

    def note_outage(self, job_id: str, supervisor: int, reason: str) -> None:
        """The job is `recovering` until its supervisor is heard again, or is known to be lost."""
        with self._change(job_id) as journal:
            job = journal.job
            if job.supervisor == supervisor and job.supervised and not job.before_outage:
                job.before_outage = StateEvent(state=job.state, reason=job.reason)
                journal.enter(JobState.RECOVERING, reason)

    def lose(self, job_id: str, supervisor: int, cause: str) -> Job:
        """Give up on a supervisor."""
        with self._change(job_id) as journal:
            if journal.job.supervisor == supervisor:
                lifecycle.lose(journal, Cause(cause=cause))
        return journal.job

    def head_for(
        self, job_id: str, state: JobState, reason: str | None = None, *, save: bool = False
    ) -> Job:
        """Ask for a state that the job enters with `settle`, once its devices are free."""
        with self._change(job_id) as journal:
            lifecycle.head_for(journal, state, reason, save=save)
        return journal.job

    def preempt(self, job_id: str, reason: str) -> None:
        reason = self.without_hidden_jobs(job_id, reason)
        with self._change(job_id) as journal:
            if journal.job.supervised:
                lifecycle.head_for(journal, JobState.QUEUED, reason, save=True)

    def grow(self, job_id: str, supervisor: int, reason: str) -> None:
        """The job saves and is placed again, ahead of the queue and with no restart used."""
        with self._change(job_id) as journal:
            if journal.job.supervisor == supervisor:
                lifecycle.head_for(journal, JobState.RECOVERING, reason, save=True)

    def move(self, job_id: str, supervisor: int | None, reason: str) -> Job:
        with self._change(job_id) as journal:
            if journal.job.supervisor == supervisor:
                lifecycle.move(journal, reason)
        return journal.job

    def warn(self, job_id: str, message: str) -> None:
        with self._change(job_id) as journal:
            journal.record(WarningEvent(message=message))

    def settle(self, job_id: str) -> None:
        with self._change(job_id) as journal:
            lifecycle.settle(journal)

    def resume(
        self,
        job_id: str,
        spec: JobSpec,
        reason: str,
        warnings: Sequence[str] = (),
        kept: Kept | None = None,
        uploads: Iterable[str] = (),
    ) -> Job:
        """Queue a job that is at rest again, under this spec."""
        with self._change(job_id) as journal:
            lifecycle.resume(journal, spec, reason, warnings, kept or Kept())
            session = object_session(journal.job)
            assert session
            for sha256 in uploads:
                session.merge(JobUpload(job=journal.job.number, sha256=sha256))
        return journal.job

    def delete(self, job_id: str) -> None:
        query = delete(Job).where(Job.id == job_id, Job.state.in_(FINISHED))
        with self._writing:
            with self._sessions.begin() as session:
                deleted = session.connection().execute(query).rowcount
            if deleted:
                self.listing.remove(job_id)

    @contextmanager
    def _change(self, job_id: str) -> Iterator[Journal]:
        with self._writing:
            with self._sessions.begin() as session:
                job = _find(session, job_id)
                journal, spec, plan = Journal(job), job.spec, job.plan
                ran_s, devices, charged = job.ran_s, len(job.workers), None
                yield journal
                if job.ran_s > ran_s:
                    charged = charge(session, job.owner, devices, job.ran_s - ran_s)
                if job.spec is not spec:
                    follow_spec(session, job)
                if journal.events:
                    session.execute(insert(JobEvent), journal.rows())
            if charged:
                self.owners.committed(charged)
            self._committed(job, same_setup=job.spec is spec and job.plan is plan)
            for listener in self._listeners if journal.events else ():
                listener(job_id, journal.events)

    def _committed(self, job: Job, *, same_setup: bool = False) -> None:
        self.listing.put(job, same_setup=same_setup)
        if job.state in UNFINISHED:
            self._unfinished[job.number] = job
        else:
            self._unfinished.pop(job.number, None)


def _add(session: Session, wanted: NewJob, owner: str) -> Job:
    job_id, spec, pinned = f"job-{secrets.token_hex(5)}", wanted.spec, wanted.pinned
    job = Job(
        id=job_id,
        owner=owner,
        shared=spec.visibility == "shared",
        idempotency_key=wanted.key,
        name=spec.name or job_id,
        spec=(pinned or spec).model_dump(mode="json"),
        first_spec=None if pinned in (None, spec) else spec.model_dump(mode="json"),
        state=JobState.QUEUED,
        steps=spec.train.steps,
        created_at=datetime.now(UTC),
    )
    session.add(job)
    session.flush()
    session.add_all(JobUpload(job=job.number, sha256=sha256) for sha256 in wanted.uploads)
    follow_spec(session, job)
    journal = Journal(job)
    journal.enter(JobState.QUEUED, wanted.reason)
    session.execute(insert(JobEvent), journal.rows())
    return job


def _find(session: Session, job_id: str) -> Job:
    job = session.scalar(select(Job).where(Job.id == job_id)) if job_id.isprintable() else None
    if job is None:
        raise NoSuchJob(job_id)
    return job
