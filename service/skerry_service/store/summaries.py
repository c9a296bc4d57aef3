"""Jobs as rows of a table, without their specs and plans."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Row, and_, false, func, or_, select, true
from sqlalchemy.orm import Session, sessionmaker

from skerry.access import TokenInfo
from skerry.job import JobState, Page
from skerry.response import Response
from skerry_service.rights import Right, for_watchers, right_to
from skerry_service.store.tables import Job, JobEvent


class Summary(Response):
    id: str
    name: str
    owner: str
    state: JobState
    reason: str | None
    priority: int
    step: int
    steps: int | None
    loss: float | None
    """Of the last step, as is `tokens_per_s`."""
    tokens_per_s: float | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None


class SummaryPage(Page[Summary]):
    total: int
    """On all pages."""


_PRIORITY = Job.spec[("resources", "priority")].as_float()
_LAST_STEP = (
    select(JobEvent.json)
    .where(JobEvent.job == Job.number, JobEvent.step == Job.step)
    .order_by(JobEvent.seq.desc())
    .limit(1)
    .scalar_subquery()
)
_ROWS = select(
    Job.number,
    Job.shared,
    *(getattr(Job, name) for name in Summary.model_fields if name in Job.__table__.columns),
    _PRIORITY.label("priority"),
    _LAST_STEP.label("last_step"),
)


class Summaries:
    def __init__(self, sessions: sessionmaker[Session]) -> None:
        self._sessions = sessions

    def newest(
        self,
        caller: TokenInfo,
        states: Sequence[JobState],
        search: str,
        before: int | None,
        limit: int,
    ) -> SummaryPage:
        wanted = [_seen_by(caller), Job.state.in_(states) if states else true()]
        if "\0" in search:  # PostgreSQL refuses it, and no name has it
            wanted.append(false())
        elif search:
            fields = Job.name, Job.id, Job.owner
            wanted.append(or_(*(field.icontains(search, autoescape=True) for field in fields)))
        query = _ROWS.where(*wanted).order_by(Job.number.desc()).limit(limit + 1)
        if before is not None:
            query = query.where(Job.number < before)
        with self._sessions() as session:
            rows, total = session.execute(query).all(), _count(session, *wanted)
        following = str(rows[limit - 1].number) if len(rows) > limit else None
        return SummaryPage(
            items=[_summary(row, caller) for row in rows[:limit]], next=following, total=total
        )

    def queue(self, caller: TokenInfo, start: int, limit: int) -> SummaryPage:
        """Jobs that wait for devices, in the order in which the scheduler looks at them."""
        displaced = and_(Job.state == JobState.RECOVERING, Job.supervisor.is_(None))
        waiting = and_(_seen_by(caller), or_(Job.state == JobState.QUEUED, displaced))
        order = Job.state == JobState.QUEUED, _PRIORITY.desc(), Job.number
        query = _ROWS.where(waiting).order_by(*order).offset(start).limit(limit)
        with self._sessions() as session:
            rows, total = session.execute(query).all(), _count(session, waiting)
        following = str(start + limit) if start + limit < total else None
        return SummaryPage(
            items=[_summary(row, caller) for row in rows], next=following, total=total
        )


def _seen_by(caller: TokenInfo) -> ColumnElement[bool]:
    """The jobs to which `right_to` gives any right."""
    return true() if caller.sees_every_job else or_(Job.owner == caller.name, Job.shared)


def _count(session: Session, *wanted: ColumnElement[bool]) -> int:
    return session.scalar(select(func.count()).select_from(Job).where(*wanted)) or 0


def _summary(row: Row[*tuple[Any, ...]], caller: TokenInfo) -> Summary:
    last = json.loads(row.last_step or "{}")
    fields = row._asdict()
    if right_to(row, caller) < Right.READ:
        fields["reason"] = for_watchers(row.reason)
    return Summary(**fields, loss=last.get("loss"), tokens_per_s=last.get("tokens_per_s"))
