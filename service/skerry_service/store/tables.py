"""The schema. A change here needs a migration, and a test holds the two together."""

from datetime import UTC, datetime
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import (
    JSON,
    BigInteger,
    Column,
    ColumnElement,
    DateTime,
    Dialect,
    Enum,
    ForeignKey,
    Index,
    MetaData,
    PrimaryKeyConstraint,
    String,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
    and_,
    false,
    or_,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from skerry.cluster import OutOfService
from skerry.events import StateEvent
from skerry.job import JobInfo, JobState, Worker
from skerry.messages.course import Course, model_suffix
from skerry.messages.dataset import Dataset
from skerry.messages.reports import Cause
from skerry.plan import Plan
from skerry.rules.restarts import Restarts

REVISION = "0004"
"""Of the last migration, which gives this schema."""
VERSION = Table(
    "alembic_version",
    MetaData(),
    Column("version_num", String(32)),
    PrimaryKeyConstraint("version_num", name="alembic_version_pkc"),
)
"""As Alembic makes it."""

SpecDocument = dict[str, Any]
"""As the API shows it. It is parsed only where it is run, since that takes milliseconds."""


class UtcTime(TypeDecorator[datetime]):
    """SQLite forgets time zones, so times are stored without one, in UTC."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value.astimezone(UTC).replace(tzinfo=None) if value else None

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value.replace(tzinfo=UTC) if value else None


class Typed(TypeDecorator[Any]):
    """A model as JSON. What an earlier version wrote gets the defaults of the fields it lacks."""

    impl = JSON(none_as_null=True)
    cache_ok = True

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self._adapter = model, TypeAdapter(model)

    def process_bind_param(self, value: Any, dialect: Dialect) -> Any:
        return None if value is None else self._adapter.dump_python(value, mode="json")

    def process_result_value(self, value: Any, dialect: Dialect) -> Any:
        return None if value is None else self._adapter.validate_python(value)


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_name)s",
            "ix": "ix_%(table_name)s_%(column_0_name)s",
        }
    )
    type_annotation_map = {
        str: Text,
        datetime: UtcTime,
        SpecDocument: JSON(none_as_null=True),
        list[str]: JSON,
        Plan: Typed(Plan),
        Dataset: Typed(Dataset),
        Course: Typed(Course),
        Cause: Typed(Cause),
        OutOfService: Typed(OutOfService),
        StateEvent: Typed(StateEvent),
        list[Worker]: Typed(list[Worker]),
        JobState: Enum(
            JobState, native_enum=False, length=16, values_callable=lambda e: list(map(str, e))
        ),
    }


class Job(Base):
    __tablename__ = "jobs"
    __table_args__ = (
        Index("ix_jobs_state", "state", "number"),
        UniqueConstraint("idempotency_key", "owner"),
        {"sqlite_autoincrement": True},
    )

    number: Mapped[int] = mapped_column(primary_key=True)
    """The order of submission."""
    id: Mapped[str] = mapped_column(unique=True)
    owner: Mapped[str]
    shared: Mapped[bool] = mapped_column(default=False, server_default=false())
    """The spec's `visibility`, where a query can filter by it."""
    idempotency_key: Mapped[str | None]
    name: Mapped[str]
    spec: Mapped[SpecDocument]
    first_spec: Mapped[SpecDocument | None]
    """As submitted, once a Hub commit or a resume may have changed it."""
    state: Mapped[JobState]
    reason: Mapped[str | None]
    next_state: Mapped[JobState | None]
    """Where the job goes once its devices are free. Stored, so that a restart finishes the move."""
    next_reason: Mapped[str | None]
    saving: Mapped[bool] = mapped_column(default=False)
    """Whether the supervisor is to save before that, and has not yet."""
    launching: Mapped[Plan | None]
    """The plan of a launch that Ray may or may not have made."""
    supervisor: Mapped[int | None]
    """While the job holds devices: the attempt with which its supervisor began."""
    before_outage: Mapped[StateEvent | None]
    """What holds again if Ray returns with the supervisor alive."""
    cause: Mapped[Cause | None]
    """Of a recovery that is under way."""
    preempted: Mapped[str | None]
    """Why it is in the queue again."""
    restarts: Mapped[int] = mapped_column(default=0)
    """Since the last new step."""
    dataset: Mapped[Dataset | None]
    course: Mapped[Course] = mapped_column(default=Course(), server_default="{}")
    plan: Mapped[Plan | None]
    step: Mapped[int] = mapped_column(BigInteger, default=0)
    steps: Mapped[int | None] = mapped_column(BigInteger)
    furthest: Mapped[int] = mapped_column(BigInteger, default=0)
    """The highest step so far. `step` is lower after a fall back to a checkpoint."""
    evaluated: Mapped[int] = mapped_column(BigInteger, default=-1)
    """The step of the last `eval` or `sample` event."""
    attempt: Mapped[int] = mapped_column(default=0)
    workers: Mapped[list[Worker]] = mapped_column(default=list)
    warnings: Mapped[list[str]] = mapped_column(default=list)
    overtaken: Mapped[int] = mapped_column(default=0)
    """How many jobs have gone ahead while this one was first in line."""
    last_seq: Mapped[int] = mapped_column(BigInteger, default=0)
    relayed: Mapped[int] = mapped_column(BigInteger, default=0)
    """The present supervisor's own number for the last of its events that is stored."""
    created_at: Mapped[datetime]
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]
    ran_s: Mapped[float] = mapped_column(default=0.0, server_default="0")
    running_since: Mapped[datetime | None]

    @property
    def priority(self) -> int:
        return int(self.spec["resources"]["priority"])

    @property
    def tags(self) -> list[str]:
        return list(self.spec.get("tags", ()))

    @property
    def models(self) -> dict[int, str]:
        """The folder of each whole final model, by its step. The oldest first."""
        steps = [*self.course.finishes, *[self.step] * (self.state == JobState.SUCCEEDED)]
        return {step: f"model{model_suffix(earlier)}" for earlier, step in enumerate(steps)}

    @property
    def model_step(self) -> int | None:
        return next(reversed(self.models), None)

    @property
    def restart_count(self) -> Restarts:
        return Restarts(self.spec["recovery"]["max_restarts"], self.restarts, self.furthest)

    @restart_count.setter
    def restart_count(self, count: Restarts) -> None:
        self.restarts, self.furthest = count.used, count.furthest_step

    @property
    def steps_left(self) -> int:
        return (self.steps or 0) - self.step

    @property
    def waiting(self) -> bool:
        """Whether it wants devices and has none."""
        return not (self.state.at_rest or self.supervisor or self.next_state)

    @property
    def supervised(self) -> bool:
        """Whether it has a supervisor that is still at work."""
        return self.supervisor is not None and not self.ending

    @property
    def ending(self) -> bool:
        """Whether all that is left is to free its devices."""
        return self.next_state is not None and not self.saving

    def explained(self, why: str) -> str:
        """The `reason` of a waiting job: what stopped it, if anything did, and why it waits."""
        stopped = self.preempted or (self.cause and self.cause.cause)
        return f"{stopped} {why}" if stopped else why

    def info(self) -> JobInfo:
        return JobInfo.model_validate(self, from_attributes=True)


class Identity(Base):
    """One row: the name under which Ray knows this database's jobs, whichever server runs them."""

    __tablename__ = "identity"

    name: Mapped[str] = mapped_column(primary_key=True)


class JobEvent(Base):
    __tablename__ = "events"
    __table_args__ = (Index("ix_events_step", "job", "step", "seq"),)

    job: Mapped[int] = mapped_column(ForeignKey(Job.number, ondelete="CASCADE"), primary_key=True)
    seq: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    type: Mapped[str]
    step: Mapped[int | None] = mapped_column(BigInteger)
    """Of `step` events alone."""
    json: Mapped[str]
    """As it is sent, so that a stream parses nothing."""

    @classmethod
    def is_rare(cls, *types: str) -> ColumnElement[bool]:
        """For any types but `step`. `step IS NULL` lets the index pass over the steps."""
        return and_(cls.step.is_(None), or_(*(cls.type == each for each in types)))


class JobUpload(Base):
    """An upload that a job's spec names, directly or through a folder."""

    __tablename__ = "job_uploads"

    job: Mapped[int] = mapped_column(ForeignKey(Job.number, ondelete="CASCADE"), primary_key=True)
    sha256: Mapped[str] = mapped_column(primary_key=True, index=True)


class Delivery(Base):
    """One of the spec's `report_to`."""

    __tablename__ = "deliveries"

    job: Mapped[int] = mapped_column(ForeignKey(Job.number, ondelete="CASCADE"), primary_key=True)
    tracker: Mapped[str] = mapped_column(primary_key=True)
    sent: Mapped[int] = mapped_column(BigInteger, default=0)
    """The `seq` up to which the tracker safely has the job's events."""
    open: Mapped[bool] = mapped_column(index=True)
    """False once it has all of a finished job, so that the search for work passes over those."""


class Upload(Base):
    """One of an upload's owners."""

    __tablename__ = "uploads"

    sha256: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str] = mapped_column(primary_key=True)


class Owner(Base):
    """It outlasts the owner's jobs and token, so that removing those forgives and lifts nothing."""

    __tablename__ = "owners"

    name: Mapped[str] = mapped_column(primary_key=True)
    max_devices: Mapped[int | None]
    device_s: Mapped[float]
    """What its jobs had used by `as_of`, the older use discounted."""
    as_of: Mapped[datetime]


class NodeAside(Base):
    """A node that is drained, or was found faulty."""

    __tablename__ = "nodes_aside"

    address: Mapped[str] = mapped_column(primary_key=True)
    entry: Mapped[OutOfService]


class Token(Base):
    __tablename__ = "tokens"

    sha256: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    admin: Mapped[bool]
    viewer: Mapped[bool] = mapped_column(server_default=false())
    max_priority: Mapped[int | None]
    created_at: Mapped[datetime]
