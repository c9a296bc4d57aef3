"""The parts that routes call, and the operations that span several of them."""

import threading
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from skerry.access import Limits, TokenInfo
from skerry.faults import SpecError
from skerry.job import Artifact, JobState
from skerry.spec import JobSpec
from skerry.spec.changes import apply_changes
from skerry_service.admission import Admission
from skerry_service.cluster import Cluster
from skerry_service.errors import Conflict, Forbidden, NotFound, QueueFull
from skerry_service.feed import Feed
from skerry_service.scheduling.scheduler import Scheduler
from skerry_service.storage import Storage
from skerry_service.store import Job, Store
from skerry_service.store.lifecycle import check_resumable, steps_under
from skerry_service.store.transitions import FINISHED
from skerry_service.token_cache import TokenCache


def check_owner(caller: TokenInfo, owner: str | None, what: str) -> None:
    if not caller.admin and caller.name != owner:
        raise Forbidden(
            f"{what} belongs to {owner or 'someone else'}, and this token is {caller.name}'s. "
            "Only its owner or an admin may change it."
        )


@dataclass(frozen=True)
class Service:
    store: Store
    feed: Feed
    storage: Storage
    cluster: Cluster
    admission: Admission
    scheduler: Scheduler
    limits: Limits
    _uploads: threading.Lock = field(default_factory=threading.Lock)
    """Keeps an upload from being deleted between its check and the making of its job.

    So it also orders the jobs that join the queue.
    """
    _resting: threading.Lock = field(default_factory=threading.Lock)
    """Keeps a job from being resumed while its files are deleted."""

    @cached_property
    def token_cache(self) -> TokenCache:
        return TokenCache(self.store, self.storage, self._uploads)

    def submit(self, spec: JobSpec, key: str | None, owner: str) -> Job:
        if earlier := self.store.with_key(key, spec, owner):
            return earlier
        self._check_room(owner)  # before the probe too, which takes seconds
        reason = self.admission.admit(spec)
        with self._uploads:
            self._check_room(owner)
            job = self.store.create(spec, reason, key, self.admission.uploads(spec), owner)
        self.scheduler.wake()
        return job

    def cancel(self, job_id: str) -> Job:
        """Begin to cancel. The job says so once its devices are free."""
        job = self.store.head_for(job_id, JobState.CANCELLED)
        if job.state in (JobState.SUCCEEDED, JobState.FAILED):
            raise Conflict(f"Job {job.id} has already {job.state}, so there is nothing to cancel.")
        self.scheduler.wake()
        return job

    def pause(self, job_id: str) -> Job:
        """Begin to pause. The job says so once it has saved and its devices are free."""
        job = self.store.head_for(job_id, JobState.PAUSED, save=True)
        if job.state in FINISHED:
            raise Conflict(f"Job {job.id} has ended as {job.state}, so there is nothing to pause.")
        self.scheduler.wake()
        return job

    def resume(self, job_id: str, changes: Any) -> Job:
        """Queue a paused, failed or cancelled job again. A refusal leaves it as it was."""
        job = self.store.get(job_id)
        check_resumable(job)
        self._check_room(job.owner)
        spec, warnings = apply_changes(job.spec, changes)
        if (steps := steps_under(spec, job)) and steps < job.step:
            raise SpecError.at(
                "train.steps" if spec.train.steps else "train.epochs",
                f"the job would end at step {steps}, and has done {job.step}. Make it longer.",
            )
        has_data = job.dataset is not None
        reason = self.admission.admit(spec, has_data=has_data)
        with self._resting, self._uploads:
            self._check_room(job.owner)
            self.admission.uploads(spec, has_data=has_data)
            job = self.store.resume(job.id, spec, reason, warnings)
        self.scheduler.wake()
        return job

    def delete(self, job_id: str) -> None:
        with self._resting:
            job = self.store.get(job_id)
            if job.state not in FINISHED:
                raise Conflict(f"Job {job.id} is {job.state}. Cancel it first.")
            self.storage.delete_job(job.id)
            self.store.delete(job.id)
            with self._uploads:
                self.token_cache.delete_job(job)

    def delete_upload(self, sha256: str, caller: TokenInfo) -> None:
        with self._uploads:
            if self.storage.upload_size(sha256) is None:
                raise NotFound(f"There is no upload {sha256}.")
            check_owner(caller, self.store.uploaders.owner(sha256), "This upload")
            if job_id := self.store.needing(sha256):
                raise Conflict(f"Job {job_id} needs this upload. Wait for its end, or cancel it.")
            self.token_cache.delete_upload(sha256)
            self.storage.delete_upload(sha256)
            self.store.uploaders.forget(sha256)

    def artifacts(self, job_id: str) -> list[Artifact]:
        """Only traces until the job has succeeded: before that an export may be half written."""
        job = self.store.get(job_id)
        is_whole = job.state == JobState.SUCCEEDED
        found = self.storage.artifacts(job.id)
        return [each for each in found if is_whole or each.is_trace]

    def artifact(self, job_id: str, path: str) -> Artifact:
        # Only a listed path is ever opened, so none can lead out of the export.
        for artifact in self.artifacts(job_id):
            if artifact.path == path:
                return artifact
        raise NotFound(f"Job {job_id} has no artifact {path!r}. GET its /artifacts for the list.")

    def _check_room(self, owner: str) -> None:
        if self.store.count_queued(owner) >= self.limits.queued_jobs:
            raise QueueFull(
                f"{owner} has reached the limit of {self.limits.queued_jobs:,} queued jobs. Wait "
                "for one to start, cancel one, or ask the operator to raise --max-queued."
            )
