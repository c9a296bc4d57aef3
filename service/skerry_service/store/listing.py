"""Jobs as the JSON that is sent, kept in memory so that listing them needs no query.

The lease makes this process the only writer, and the store reports each commit here.
"""

import threading
from bisect import bisect_left, insort
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple, Self

from pydantic_core import to_json
from sqlalchemy import Row, select
from sqlalchemy.orm import Session, sessionmaker

from skerry.access import TokenInfo
from skerry.job import JobInfo, JobState
from skerry_service.rights import visible
from skerry_service.store.tables import Job

MAX_BYTES = 128 * 2**20
"""Beyond this, the jobs that were read or changed longest ago are left to the database."""

_BATCH = 100
_PROGRESS = {name for name in JobInfo.model_fields if hasattr(Job, name)} - {"spec", "plan"}
_LEAST_OF_AN_ID = 4
_NUMBER = attrgetter("number")


class Rendered(NamedTuple):
    """The members of a `JobInfo` object, without its braces."""

    progress: bytes
    setup: bytes
    """The spec and the plan: most of the bytes, and seldom changed."""


@dataclass(eq=False, slots=True)
class Entry:
    """One version of a job. A change makes a new entry."""

    number: int
    id: str
    state: JobState
    owner: str
    shared: bool
    priority: int
    placed: bool
    tags: tuple[str, ...]
    labels: str
    """What a search reads: the name, the owner and the tags, in lower case, a line each."""
    rendered: Rendered | None = None

    @classmethod
    def of(cls, job: Job | Row[*tuple[Any, ...]]) -> Self:
        tags, placed = tuple(job.tags or ()), job.supervisor is not None
        labels = "\n".join([job.name, job.owner, *tags]).casefold()
        seen = job.number, job.id, job.state, job.owner, job.shared
        return cls(*seen, int(job.priority), placed, tags, labels)


@dataclass(frozen=True)
class Wanted:
    """Jobs in any of the states, with all of the tags and all words of `search`."""

    states: Sequence[JobState] = ()
    search: str = ""
    owner: str | None = None
    tags: Sequence[str] = ()


class Found(NamedTuple):
    """A page of jobs, the newest first. The other fields are those of a `SummaryPage`."""

    entries: list[Entry]
    next: str | None
    previous: str | None
    offset: int
    total: int


class Listing:
    def __init__(self, sessions: sessionmaker[Session], max_bytes: int = MAX_BYTES) -> None:
        self._sessions, self._room = sessions, max_bytes
        self._lock = threading.Lock()  # never held over a query, so the event loop may take it
        self._entries: dict[str, Entry] = {}
        self._by_state: dict[JobState | None, list[Entry]] = defaultdict(list)
        self._kept: OrderedDict[Entry, int] = OrderedDict()
        query = select(
            *(Job.number, Job.id, Job.state, Job.owner, Job.shared, Job.name, Job.supervisor),
            Job.spec[("resources", "priority")].as_float().label("priority"),
            Job.spec["tags"].label("tags"),
        ).order_by(Job.number)
        with sessions() as session:
            for row in session.execute(query):
                self._add(Entry.of(row))

    def get(self, job_id: str) -> Entry | None:
        return self._entries.get(job_id)

    def find(self, caller: TokenInfo, wanted: Wanted) -> list[Entry]:
        """Those that the caller may see, the oldest first."""
        with self._lock:
            return self._matching(caller, wanted).copy()

    def page(self, caller: TokenInfo, wanted: Wanted, cursor: int | None, limit: int) -> Found:
        """The newest of those that are older than the cursor."""
        with self._lock:
            found = self._matching(caller, wanted)
            stop = len(found) if cursor is None else bisect_left(found, cursor, key=_NUMBER)
            older, newer = found[max(0, stop - limit) : stop], found[stop : stop + limit]
            return Found(
                entries=older[::-1],
                next=str(older[0].number) if stop > limit else None,
                previous=str(newer[-1].number + 1) if newer else None,
                offset=len(found) - stop,
                total=len(found),
            )

    def at_hand(self, entries: list[Entry]) -> dict[Entry, Rendered]:
        """Those that need no query."""
        with self._lock:
            for entry in entries:
                if entry in self._kept:
                    self._kept.move_to_end(entry)
            return {entry: entry.rendered for entry in entries if entry.rendered}

    def load(self, entries: list[Entry]) -> dict[Entry, Rendered]:
        """From the database, less the jobs that were deleted meanwhile."""
        found: dict[Entry, Rendered] = {}
        for start in range(0, len(entries), _BATCH):
            batch = {entry.number: entry for entry in entries[start : start + _BATCH]}
            with self._sessions() as session:
                jobs = session.scalars(select(Job).where(Job.number.in_(batch))).all()
            for job in jobs:
                entry = batch[job.number]
                found[entry] = _render(job)
                with self._lock:
                    if self._entries.get(job.id) is entry and not entry.rendered:
                        self._keep(entry, found[entry])
        return found

    def put(self, job: Job, *, same_setup: bool = False) -> None:
        """Take a job as it was just committed. Calls come in the order of the commits."""
        last = self._entries.get(job.id)
        earlier = last.rendered if last and same_setup else None
        entry = Entry.of(job)
        rendered = _render(job, earlier)
        with self._lock:
            self._remove(job.id)
            self._add(entry)
            self._keep(entry, rendered)

    def remove(self, job_id: str) -> None:
        with self._lock:
            self._remove(job_id)
            self._entries.pop(job_id, None)

    def _matching(self, caller: TokenInfo, wanted: Wanted) -> list[Entry]:
        """With nothing to filter, it is the listing's own list. A pass for each is fastest."""
        lists = [self._by_state[state] for state in {*wanted.states}] or [self._by_state[None]]
        found = sorted(chain(*lists), key=_NUMBER) if len(lists) > 1 else lists[0]
        if wanted.owner:
            found = [each for each in found if each.owner == wanted.owner]
        for tag in wanted.tags:
            found = [each for each in found if tag in each.tags]
        for word in wanted.search.casefold().split():
            # An id's random digits would match a short word, such as the 4 of "run 4", by chance.
            if len(word) < _LEAST_OF_AN_ID:
                found = [each for each in found if word in each.labels]
            else:
                found = [each for each in found if word in each.labels or word in each.id]
        return visible(found, caller)

    def _add(self, entry: Entry) -> None:
        self._entries[entry.id] = entry
        for state in (None, entry.state):
            insort(self._by_state[state], entry, key=_NUMBER)

    def _remove(self, job_id: str) -> None:
        if entry := self._entries.get(job_id):
            self._room += self._kept.pop(entry, 0)
            for entries in (self._by_state[None], self._by_state[entry.state]):
                del entries[bisect_left(entries, entry.number, key=_NUMBER)]

    def _keep(self, entry: Entry, rendered: Rendered) -> None:
        entry.rendered = rendered
        self._kept[entry] = size = sum(map(len, rendered))
        self._room -= size
        while self._room < 0:
            oldest, size = self._kept.popitem(last=False)
            oldest.rendered = None
            self._room += size


def _render(job: Job, earlier: Rendered | None = None) -> Rendered:
    info = JobInfo(spec={}, **{name: getattr(job, name) for name in _PROGRESS})
    progress = to_json(info, include=_PROGRESS)[1:-1]
    if earlier:
        return Rendered(progress, earlier.setup)
    return Rendered(progress, to_json({"spec": job.spec, "plan": job.plan})[1:-1])
