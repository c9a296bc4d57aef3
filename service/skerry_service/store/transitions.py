"""The states that a job may move between."""

from skerry.job import JobState

QUEUED, STARTING, RUNNING = JobState.QUEUED, JobState.STARTING, JobState.RUNNING
SUCCEEDED, FAILED, CANCELLED = JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED

TRANSITIONS: dict[JobState, set[JobState]] = {
    QUEUED: {STARTING, FAILED, CANCELLED},
    STARTING: {RUNNING, FAILED, CANCELLED},
    RUNNING: {SUCCEEDED, FAILED, CANCELLED},
}

PLACED = (STARTING, RUNNING, JobState.RECOVERING)
"""The job holds devices and has a supervisor."""
FINISHED = (SUCCEEDED, FAILED, CANCELLED)
UNFINISHED = tuple(state for state in JobState if state not in FINISHED)


def allowed(old: JobState, new: JobState) -> bool:
    return new in TRANSITIONS.get(old, ())
