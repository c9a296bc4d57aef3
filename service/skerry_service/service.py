"""The parts that routes call, and the operations that span several of them."""

import threading
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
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
from skerry_service.storage import Incoming, Storage
from skerry_service.store import Job, Store
from skerry_service.store.lifecycle import check_resumable, steps_under
from skerry_service.store.transitions import FINISHED


def _check_priority(spec: JobSpec, caller: TokenInfo) -> None:
    priority, most = spec.resources.priority, caller.max_priority
    if most is not None and priority > most:
        raise SpecError.at(
            "resources.priority",
            f"{priority} is over {caller.name}'s limit of {most}. Write {most} or less, or ask an "
            "admin for a token with a higher --max-priority.",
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

    def admission_for(self, caller: TokenInfo) -> Admission:
        return self.admission.with_uploads(partial(self.store.uploaders.open_to, caller))

    def submit(self, spec: JobSpec, key: str | None, caller: TokenInfo) -> Job:
        owner, admission = caller.name, self.admission_for(caller)
        if earlier := self.store.with_key(key, spec, owner):
            return earlier
        _check_priority(spec, caller)
        self._check_room(owner)  # before the probe too, which takes seconds
        pinned, reason = admission.admit(spec)
        with self._uploads:
            self._check_room(owner)
            # A job's owner owns what it needs, so that nobody else's delete can hurt it.
            self.store.uploaders.add(owner, uploads := admission.uploads(spec))
            job = self.store.create(spec, reason, key, uploads, owner, pinned)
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

    def resume(self, job_id: str, changes: Any, caller: TokenInfo) -> Job:
        """Queue a paused, failed or cancelled job again. A refusal leaves it as it was."""
        job = self.store.get(job_id)
        check_resumable(job)
        self._check_room(job.owner)
        spec, warnings = apply_changes(job.spec, changes)
        if changes:
            _check_priority(spec, caller)
        if (steps := steps_under(spec, job)) and steps < job.step:
            raise SpecError.at(
                "train.steps" if spec.train.steps else "train.epochs",
                f"the job would end at step {steps}, and has done {job.step}. Make it longer.",
            )
        has_data = job.dataset is not None
        admission = self.admission_for(TokenInfo(name=job.owner))
        spec, reason = admission.admit(spec, has_data=has_data)
        with self._resting, self._uploads:
            self._check_room(job.owner)
            self.store.uploaders.add(job.owner, admission.uploads(spec, has_data=has_data))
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
            self.scheduler.token_cache.delete_job(job)

    def keep_upload(self, sha256: str, incoming: Incoming, caller: TokenInfo) -> None:
        incoming.verify()  # only the bytes themselves make an owner
        with self._uploads:  # before the commit, so that another owner's delete cannot undo that
            self.store.uploaders.add(caller.name, [sha256])
        incoming.commit()

    def missing_uploads(self, hashes: Collection[str], caller: TokenInfo) -> list[str]:
        usable = self.store.uploaders.open_to(caller, hashes)
        return [h for h in hashes if h not in usable or self.storage.upload_size(h) is None]

    def upload_size(self, sha256: str, caller: TokenInfo) -> int:
        usable = self.store.uploaders.open_to(caller, [sha256])
        size = self.storage.upload_size(sha256) if usable else None
        if size is None:
            raise NotFound(f"There is no upload {sha256}.")
        return size

    def delete_upload(self, sha256: str, caller: TokenInfo) -> None:
        """An owner gives it up, and its bytes go with the last. Any other admin ends it for all."""
        with self._uploads:
            self.upload_size(sha256, caller)
            owners = self.store.uploaders.owners(sha256)
            if caller.name not in owners and not caller.admin:
                raise Forbidden("This upload is a shared job's. Only its owner may delete it.")
            leaving = owners & {caller.name} or owners
            if job_id := self.store.needing(sha256, leaving):
                raise Conflict(f"Job {job_id} needs this upload. Wait for its end, or cancel it.")
            if leaving == owners:
                self.scheduler.token_cache.delete_upload(sha256)
                self.storage.delete_upload(sha256)
            self.store.uploaders.remove(sha256, leaving)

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
