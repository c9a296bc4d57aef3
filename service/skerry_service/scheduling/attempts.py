"""What is done with a job's supervisor: launch it, follow it, and end it."""

import logging
import threading
import time
from contextlib import suppress

from skerry.events import StepEvent
from skerry.faults import SpecError
from skerry.job import JobState
from skerry.messages.reports import Cause, StateChange, SupervisorReport
from skerry.messages.tasks import Reported
from skerry.plan import Plan
from skerry.spec import JobSpec
from skerry_service.cluster import Cluster, ClusterError, Outcome, SupervisorLost
from skerry_service.scheduling.preparation import Confine
from skerry_service.scheduling.suspects import Suspects
from skerry_service.store import Job, Store

POLL_S = 4.0
"""How long a supervisor with no news keeps a poll waiting."""
RETRY_S = 0.25
GATHER_S = 0.1
"""The pause after a step, so that very quick steps share a transaction and a frame."""
SAVE_GRACE_S = 15.0
"""How long Ray may be silent before a job that is to pause does so without saving."""

SILENT = "Ray does not answer. The job waits until it does."
HEAD_LOST = "Ray's head was lost."
SUPERVISOR_LOST = "The job's supervisor was lost."
GROWTH = Cause(cause="It grows.", is_fault=False)

log = logging.getLogger(__name__)


class Attempts:
    def __init__(
        self, store: Store, cluster: Cluster, confine: Confine, suspects: Suspects
    ) -> None:
        self._store, self._cluster = store, cluster
        self._confine, self._suspects = confine, suspects
        self._stopping = threading.Event()

    def leave(self) -> None:
        """Stop following and asking. The supervisors go on."""
        self._stopping.set()

    def launch(self, job: Job, spec: JobSpec, plan: Plan) -> None:
        """The plan is stored first, so that `adopt` can finish a launch that is cut short."""
        assert job.dataset is not None
        self._confine(spec, True)
        self._store.set_launching(job.id, plan)
        self._cluster.launch(
            job.id,
            job.name,
            job.attempt + 1,
            spec,
            plan,
            job.dataset,
            job.restart_count,
            Reported(job.step, job.evaluated, self._store.saved_step(job)),
            job.cause or (GROWTH if job.state == JobState.RECOVERING else None),
            job.course,
        )
        self._store.start(job.id, plan)

    def adopt(self, job: Job, plan: Plan) -> Job:
        """Keep a launch that reached its supervisor, which may have trained since. Undo others."""
        try:
            self._cluster.poll(job.id, 0, 0)
        except SupervisorLost:
            self._cluster.release(job.id)
            return self._store.set_launching(job.id, None)
        return self._store.start(job.id, plan)

    def follow(self, job_id: str) -> None:
        """Relay the supervisor's events for as long as it has work.

        A poll acknowledges only what is committed, so a server killed at any point loses no event.
        """
        store, stopping = self._store, self._stopping
        job = store.get(job_id)
        supervisor, heard = job.supervisor or 0, time.monotonic()
        while job.supervised and job.supervisor == supervisor and not stopping.is_set():
            try:
                report = self._cluster.poll(job.id, job.relayed, POLL_S)
            except SupervisorLost:
                job = store.lose(job.id, supervisor, self._cause_of_loss(job))
            except ClusterError:
                if stopping.is_set():  # the server did not wait for this poll
                    return
                # The job may well be training, so it keeps its supervisor until Ray says otherwise.
                store.note_outage(job.id, supervisor, SILENT)
                if job.saving and time.monotonic() - heard > SAVE_GRACE_S:
                    store.lose(job.id, supervisor, "Ray does not answer.")
                stopping.wait(RETRY_S)
                job = store.get(job.id)
            else:
                if stopping.is_set():
                    return
                heard = time.monotonic()
                vetted = [self._vetted(job, event) for _, event in report.events]
                numbers = (number for number, _ in report.events)
                events = zip(numbers, self._suspects.review(job, vetted), strict=True)
                job = store.relay(job.id, supervisor, events, report.workers)
                if vetted and isinstance(vetted[-1], StepEvent):
                    stopping.wait(GATHER_S)

    def ask_to_save(self, job_id: str) -> None:
        """Asks until the job has saved, since an outage can swallow a request."""
        while self._store.get(job_id).saving and not self._stopping.is_set():
            with suppress(ClusterError):
                self._cluster.pause(job_id)
            self._stopping.wait(RETRY_S)

    def end(self, job_id: str) -> bool:
        """Free the job's devices, then let it enter its next state. False if Ray did not answer."""
        released = True
        if (job := self._store.get(job_id)).next_state and job.ending:
            try:
                self._cluster.release(job_id, Outcome(job.next_state, job.next_reason))
            except ClusterError as error:
                log.warning("Job %s will be released once Ray answers: %s", job_id, error)
                released = False
            self._store.settle(job_id)
        return released

    def _vetted(self, job: Job, event: SupervisorReport) -> SupervisorReport:
        """An export copies files from the model's folder, whose links may have changed by now."""
        if isinstance(event, StateChange) and event.state == JobState.SUCCEEDED:
            try:
                self._confine(JobSpec.parse(job.spec, admitted=True), True)
            except SpecError as error:
                event.state, event.reason = JobState.FAILED, str(error)
        return event

    def _cause_of_loss(self, job: Job) -> str:
        try:
            return SUPERVISOR_LOST if job.id in self._cluster.supervised() else HEAD_LOST
        except ClusterError:
            return HEAD_LOST
