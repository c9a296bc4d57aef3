"""A row for each job on the Jobs page of Ray's dashboard.

Ray reads an actor's `__repr__` only once, but that page reloads its rows from the control store.
So it is where a job's step and loss are live.
"""

import json
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import ray

from skerry.events import StepEvent
from skerry.messages.reports import Displaced, StateChange, SupervisorReport
from skerry.redaction import redact
from skerry_service.cluster import gcs
from skerry_service.cluster.reports import Outcome

WRITE_S = 2.0
STATUS = {"succeeded": "SUCCEEDED", "failed": "FAILED"}
"""Ray calls any other end STOPPED."""


@dataclass
class _Row:
    entry: dict[str, Any]
    """As Ray's Jobs API stores it."""
    state: str = "running"
    reason: str | None = None
    progress: str = ""
    written: float = 0.0

    @property
    def message(self) -> str:
        state = None if self.state == "running" and self.progress else self.state
        summary = ", ".join(filter(None, [state, self.progress]))
        return f"{summary}: {redact(self.reason)}" if self.reason else summary


class DashboardRows:
    """Writes on a thread of its own, so that no job waits for it or fails by it."""

    def __init__(self) -> None:
        self._table = gcs.job_rows()
        self._rows: dict[str, _Row] = {}
        self._thread = ThreadPoolExecutor(1, "dashboard-rows")

    def ids(self) -> set[str]:
        return set(self._table.keys())

    def add(self, job_id: str, name: str) -> None:
        entry = {
            "status": "RUNNING",
            "entrypoint": f"skerry show {job_id}",
            "metadata": {"job_name": name},
            "start_time": _now_ms(),
            "driver_node_id": ray.get_runtime_context().get_node_id(),  # for the supervisor's log
        }
        self._thread.submit(self._rows.update, {job_id: _Row(entry, "starting")})
        self.hear(job_id, [])

    def hear(self, job_id: str, events: Iterable[SupervisorReport]) -> None:
        self._thread.submit(self._update, job_id, events)

    def end(self, job_id: str, outcome: Outcome | None) -> None:
        if outcome:
            self.hear(job_id, [StateChange(state=outcome.state, reason=outcome.reason)])
        self._thread.submit(self._finish, job_id)

    def close(self) -> None:
        self._thread.shutdown()

    def _update(self, job_id: str, events: Iterable[SupervisorReport]) -> None:
        if not (row := self._row(job_id)):
            return
        for event in events:
            if isinstance(event, StepEvent):
                figures = {"loss": event.loss, **event.metrics}.items()
                told = (f"{name} {'-' if n is None else f'{n:.4f}'}" for name, n in figures)
                row.progress = f"step {event.step}, {', '.join(told)}"
            elif isinstance(event, StateChange):
                row.state, row.reason, row.written = event.state, event.reason, 0.0
            elif isinstance(event, Displaced):
                row.state, row.reason, row.written = "recovering", event.cause.cause, 0.0
        if row.message != row.entry.get("message") and time.monotonic() - row.written > WRITE_S:
            self._write(job_id, row)

    def _finish(self, job_id: str) -> None:
        if row := self._row(job_id):
            del self._rows[job_id]
            if row.state in ("starting", "running"):
                row.state, row.reason = "stopped", None
            row.entry |= {"status": STATUS.get(row.state, "STOPPED"), "end_time": _now_ms()}
            self._write(job_id, row)

    def _row(self, job_id: str) -> _Row | None:
        """A new server takes up the rows of the jobs that went on without one."""
        if job_id not in self._rows:
            entry = json.loads(self._table.get(job_id) or "{}")
            if entry and not entry.get("end_time"):
                self._rows[job_id] = _Row(entry)
        return self._rows.get(job_id)

    def _write(self, job_id: str, row: _Row) -> None:
        try:
            self._table.put(job_id, json.dumps(row.entry | {"message": row.message}))
            row.entry["message"] = row.message
        finally:
            row.written = time.monotonic()


def _now_ms() -> int:
    return time.time_ns() // 10**6
