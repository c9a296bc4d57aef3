"""The two things done to a placed job, each on a thread: follow it, and end it."""

import logging
import threading
import time

from skerry.job import JobState
from skerry_service.cluster import Cluster, ClusterError, SupervisorLost
from skerry_service.store import Job, Store
from skerry_service.store.transitions import PLACED

POLL_S = 1.0
GATHER_S = 0.1
"""The pause after a step, so that very quick steps share a transaction and a frame."""
RAY_GRACE_S = 20.0
"""How long Ray may be unreachable before its jobs count as lost."""

log = logging.getLogger(__name__)


def follow(store: Store, cluster: Cluster, job: Job, stopping: threading.Event) -> None:
    """Relay the supervisor's events until the attempt is over.

    A poll acknowledges only what is committed, so a server killed at any point loses no event.
    """
    attempt, heard = job.attempt, time.monotonic()
    while job.attempt == attempt and job.state in PLACED and job.next_state is None:
        if stopping.is_set():
            return
        try:
            report = cluster.poll(job.id, job.relayed, POLL_S)
        except SupervisorLost:
            job = _lose(store, job, "The job's supervisor is gone: it, its node or Ray has died.")
        except ClusterError as error:
            if time.monotonic() - heard > RAY_GRACE_S:
                job = _lose(store, job, f"Ray was lost while the job ran. {error}")
            else:
                stopping.wait(POLL_S)
        else:
            heard = time.monotonic()
            job = store.relay(job.id, attempt, report.events, report.workers)
            if report.events and report.events[-1][1]["type"] == "step":
                stopping.wait(GATHER_S)


def end(store: Store, cluster: Cluster, job_id: str) -> bool:
    """Free the job's devices, then let it enter its next state. False if Ray did not answer."""
    try:
        cluster.release(job_id)
    except ClusterError as error:
        log.warning("Job %s will be released once Ray answers: %s", job_id, error)
        released = False
    else:
        released = True
    store.settle(job_id)
    return released


def _lose(store: Store, job: Job, cause: str) -> Job:
    return store.head_for(job.id, JobState.FAILED, cause)
