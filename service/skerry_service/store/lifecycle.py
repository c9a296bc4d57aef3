"""What starts, stops, faults and resumes do to a job. Each runs in one transaction."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from skerry.events import DataEvent, PlanEvent, StateEvent, WarningEvent, parse_event
from skerry.faults import SpecError
from skerry.job import JobState
from skerry.plan import Plan
from skerry.spec import JobSpec
from skerry.spec.limits import MOST_STEPS
from skerry_service.errors import Conflict
from skerry_service.store.journal import Journal, storable
from skerry_service.store.tables import Job
from skerry_service.store.transitions import RESUMABLE, allowed, overrides


def set_dataset(journal: Journal, dataset: dict[str, Any]) -> None:
    """Take the prepared data, at the length that the job's spec now gives."""
    spec = JobSpec.parse(journal.job.spec, admitted=True)
    steps = _length(spec, dataset["samples"])
    had = (journal.job.dataset or {}).get("steps", 0)
    if spec.train.epochs and steps > max(MOST_STEPS, had):
        raise SpecError.at(
            "train.epochs",
            f"{spec.train.epochs:,} epochs of {dataset['samples']:,} samples are {steps:,} steps, "
            f"over the limit of {MOST_STEPS:,}. Write fewer.",
        )
    if (dataset := dataset | {"steps": steps}) != journal.job.dataset:
        journal.job.dataset = dataset
        told = dataset.keys() & DataEvent.model_fields.keys()
        journal.record(DataEvent(**{name: dataset[name] for name in told}))
        for message in dataset.get("warnings", ()):
            journal.record(WarningEvent(message=message))


def start(journal: Journal, plan: Plan) -> None:
    job = journal.job
    journal.record(PlanEvent(plan=plan))
    for message in plan.warnings:
        journal.record(WarningEvent(message=message))
    if job.state == JobState.RECOVERING and job.cause:
        journal.enter(JobState.RECOVERING, job.cause["cause"])
    else:
        journal.enter(JobState.STARTING)
    job.supervisor = job.attempt = job.attempt + 1
    job.launching, job.preempted, job.relayed, job.overtaken = None, None, 0, 0
    job.saving = job.next_state == JobState.PAUSED
    job.workers = [rank.model_dump(include={"rank", "node", "block"}) for rank in plan.ranks]


def hear(journal: Journal, data: dict[str, Any]) -> None:
    """Take one event from the job's supervisor."""
    job = journal.job
    if data["type"] == "displaced":
        job.restarts = data["restarts"]
        lose(journal, f"{data['cause'].rstrip('.')}.", data["rank"])
    elif data["type"] != "state":
        journal.record(parse_event(data))
    else:
        event = StateEvent(state=data["state"], reason=data.get("reason"), time=data.get("time"))
        attempt = max(job.attempt, data.get("attempt", 0))
        if attempt > job.attempt and event.state == JobState.RECOVERING:
            job.restarts += 1
        job.attempt = attempt
        job.step = min(job.step, data.get("from_step", job.step))
        if not event.state.at_rest:
            journal.record(event)
            return
        job.saving = False
        if event.state != JobState.PAUSED or job.next_state is None:  # a preemption pauses too
            head_for(journal, event.state, event.reason)


def head_for(journal: Journal, state: JobState, reason: str | None, *, save: bool = False) -> None:
    job = journal.job
    if allowed(job.state, state) and overrides(state, job.next_state):
        job.saving = save and job.supervised
        job.next_state, job.next_reason = state, storable(reason)


def lose(journal: Journal, cause: str, rank: int | None = None) -> None:
    """The supervisor cannot go on. Unless the job was to stop anyway, it restarts or fails."""
    job, limit = journal.job, journal.job.spec["recovery"]["max_restarts"]
    if job.saving:
        message = f"{cause} The job stops with what was already saved."
        journal.record(WarningEvent(message=message))
        job.saving = False
    elif job.next_state is None and job.restarts >= limit:
        advice = f"No restart is left (recovery.max_restarts is {limit}). It can be resumed."
        head_for(journal, JobState.FAILED, f"{cause} {advice}")
    elif job.next_state is None:
        job.restarts, job.cause = job.restarts + 1, {"cause": cause, "rank": rank}
        head_for(journal, JobState.RECOVERING, cause)
        journal.enter(JobState.RECOVERING, cause)


def settle(journal: Journal) -> None:
    job = journal.job
    if job.next_state is None:
        return
    journal.enter(job.next_state, job.next_reason)
    job.preempted = job.reason if job.state == JobState.QUEUED else None
    job.next_state = job.next_reason = job.supervisor = job.launching = job.before_outage = None
    job.saving = False
    if not job.finished_at:
        job.workers = []


def resume(journal: Journal, spec: JobSpec, reason: str, warnings: Sequence[str]) -> None:
    job = journal.job
    check_resumable(job)
    document = spec.model_dump(mode="json")
    if spec.resources.device == "auto" and job.plan and job.plan["device"] == "cuda":
        document["resources"]["device"] = "cuda"  # or it would take CPUs while the GPUs are away
    job.first_spec, job.spec = job.first_spec or job.spec, document
    job.name, job.steps = spec.name or job.id, steps_under(spec, job)
    job.shared = spec.visibility == "shared"
    job.plan = job.cause = None
    job.restarts, job.workers = 0, []
    journal.enter(JobState.QUEUED, reason)
    for message in warnings:
        journal.record(WarningEvent(message=message))
    if job.dataset:
        set_dataset(journal, job.dataset)


def check_resumable(job: Job) -> None:
    if job.state == JobState.SUCCEEDED:
        raise Conflict(f"Job {job.id} has succeeded, so there is nothing to resume.")
    if job.next_state and job.next_state.at_rest:
        raise Conflict(f"Job {job.id} is still stopping. Resume it once it is {job.next_state}.")
    if job.state not in RESUMABLE:
        raise Conflict(f"Job {job.id} is {job.state}. To change it, pause it first.")


def steps_under(spec: JobSpec, job: Job) -> int | None:
    """The job's length if it had this spec. None for epochs of data that is not read yet."""
    return _length(spec, job.dataset["samples"]) if job.dataset else spec.train.steps


def _length(spec: JobSpec, samples: int) -> int:
    train = spec.train
    # As the decimal that the user wrote: in floating point, 1.1 x 100 rounds up to 111.
    return train.steps or math.ceil(Fraction(str(train.epochs)) * samples / train.global_batch_size)
