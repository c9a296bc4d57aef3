"""Jobs as rows of a table, without their specs and plans."""

import json
from bisect import bisect_right
from collections.abc import Collection
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import Row, bindparam, select
from sqlalchemy.orm import Session, sessionmaker

from skerry.access import TokenInfo
from skerry.job import JobState, Page
from skerry.response import Response
from skerry_service.rights import Right, for_watchers, right_to
from skerry_service.store.listing import Entry, Listing, Wanted
from skerry_service.store.owners import Owners
from skerry_service.store.tables import Job, JobEvent
from skerry_service.store.turns import Precedence, Turn, turn

PLACE_IN_QUEUE = r"^[012]_-?[0-9]{1,10}_[0-9]{1,10}_[a-z0-9._@-]{1,64}$"
"""The queue's cursor: the last job's `_Place`, which outlasts that job."""


class Summary(Response):
    id: str
    name: str
    owner: str
    tags: list[str]
    state: JobState
    reason: str | None
    priority: int
    step: int
    steps: int | None
    loss: float | None
    """Of the last step, as is `tokens_per_s`."""
    eval_loss: float | None
    """The held-out loss at the last evaluation."""
    eval_sources: dict[str, float | None] = {}
    """That of each named source."""
    tokens_per_s: float | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    ran_s: float
    running_since: datetime | None


class SummaryPage(Page[Summary]):
    total: int
    """On all pages."""
    offset: int = 0
    """How many jobs now come before this page."""
    previous: str | None = None
    """The `cursor` of the jobs just before this page. Null on the first, and in the queue."""


class _Place(NamedTuple):
    precedence: Precedence
    priority: int
    number: int
    owner: str


_NEWEST_EVENTS = select(JobEvent.json).order_by(JobEvent.seq.desc())
_EVALUATIONS = _NEWEST_EVENTS.where(JobEvent.is_rare("eval"))
_ITS = JobEvent.job == Job.number
_ROWS = select(
    Job.number,
    Job.shared,
    Job.evaluated,
    *(getattr(Job, name) for name in Summary.model_fields if name in Job.__table__.columns),
    _NEWEST_EVENTS.where(_ITS, JobEvent.step == Job.step).limit(1).label("last_step"),
    _EVALUATIONS.where(_ITS).limit(1).label("last_evaluation"),
).where(Job.number.in_(bindparam("numbers", expanding=True)))


class Summaries:
    def __init__(self, sessions: sessionmaker[Session], listing: Listing, owners: Owners) -> None:
        self._sessions, self._listing, self._owners = sessions, listing, owners

    def newest(
        self, caller: TokenInfo, wanted: Wanted, cursor: int | None, limit: int
    ) -> SummaryPage:
        page = self._listing.page(caller, wanted, cursor, limit)
        return SummaryPage(items=self._rows(page.entries, caller), **page._asdict())

    def queue(
        self, caller: TokenInfo, after: str | None, limit: int, resizing: Collection[str] = ()
    ) -> SummaryPage:
        """Jobs that wait for devices, in the scheduler's order. `resizing` are ids from there."""
        use = self._owners.use()

        def place(entry: Entry) -> _Place:
            precedence = Precedence.QUEUED
            if entry.state == JobState.RECOVERING:
                precedence = Precedence.RESIZING if entry.id in resizing else Precedence.RECOVERING
            return _Place(precedence, entry.priority, entry.number, entry.owner)

        def turn_of(place: _Place) -> Turn:
            return turn(place.precedence, place.priority, use[place.owner], place.number)

        found = self._listing.find(caller, Wanted([JobState.QUEUED, JobState.RECOVERING]))
        waiting = [each for each in found if each.state == JobState.QUEUED or not each.placed]
        waiting.sort(key=(key := lambda entry: turn_of(place(entry))))
        start = 0
        if after:
            precedence, priority, number, owner = after.split("_", 3)
            last = _Place(Precedence(int(precedence)), int(priority), int(number), owner)
            start = bisect_right(waiting, turn_of(last), key=key)
        page, more = waiting[start : start + limit], len(waiting) > start + limit
        return SummaryPage(
            items=self._rows(page, caller),
            next="_".join(map(str, place(page[-1]))) if more else None,
            offset=start,
            total=len(waiting),
        )

    def _rows(self, entries: list[Entry], caller: TokenInfo) -> list[Summary]:
        """Less the jobs that were deleted meanwhile."""
        with self._sessions() as session:
            found = session.connection().execute(_ROWS, {"numbers": [e.number for e in entries]})
            rows = {row.number: row for row in found}
            return [
                _summary(session, e, rows[e.number], caller) for e in entries if e.number in rows
            ]


def _summary(
    session: Session, entry: Entry, row: Row[*tuple[Any, ...]], caller: TokenInfo
) -> Summary:
    last, evaluation = json.loads(row.last_step or "{}"), json.loads(row.last_evaluation or "{}")
    stands = min(row.step, row.evaluated)
    if evaluation and evaluation["step"] > stands:  # of weights that a fall back has undone
        texts = session.scalars(_EVALUATIONS.where(JobEvent.job == row.number)).all()
        evaluation = next((each for each in map(json.loads, texts) if each["step"] <= stands), {})
    fields = row._asdict()
    fields |= {"tags": entry.tags, "priority": entry.priority}
    if right_to(row, caller) < Right.READ:
        fields["reason"] = for_watchers(row.reason)
    return Summary(
        **fields,
        loss=last.get("loss"),
        eval_loss=evaluation.get("loss"),
        eval_sources=evaluation.get("sources", {}),
        tokens_per_s=last.get("tokens_per_s"),
    )
