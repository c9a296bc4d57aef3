"""The parts that routes call, and the operations that span several of them."""

import threading
from dataclasses import dataclass, field

from skerry.job import Artifact, JobState
from skerry.spec import JobSpec
from skerry_service.admission import Admission
from skerry_service.cluster import Cluster
from skerry_service.errors import Conflict, NotFound
from skerry_service.feed import Feed
from skerry_service.scheduling.scheduler import Scheduler
from skerry_service.storage import Storage
from skerry_service.store import Job, Store
from skerry_service.store.transitions import FINISHED


@dataclass(frozen=True)
class Service:
    store: Store
    feed: Feed
    storage: Storage
    cluster: Cluster
    admission: Admission
    scheduler: Scheduler
    _uploads: threading.Lock = field(default_factory=threading.Lock)
    """Keeps an upload from being deleted between its check and the making of its job."""

    def submit(self, spec: JobSpec, key: str | None) -> Job:
        if earlier := self.store.with_key(key, spec):
            return earlier
        reason = self.admission.admit(spec)
        with self._uploads:
            job = self.store.create(spec, reason, key, self.admission.uploads(spec))
        self.scheduler.wake()
        return job

    def cancel(self, job_id: str) -> Job:
        """Begin to cancel. The job says so once its devices are free."""
        job = self.store.head_for(job_id, JobState.CANCELLED)
        if job.state in (JobState.SUCCEEDED, JobState.FAILED):
            raise Conflict(f"Job {job.id} has already {job.state}, so there is nothing to cancel.")
        self.scheduler.wake()
        return job

    def delete(self, job_id: str) -> None:
        job = self.store.get(job_id)
        if job.state not in FINISHED:
            raise Conflict(f"Job {job.id} is {job.state}. Cancel it first.")
        self.storage.delete_job(job.id)
        self.store.delete(job.id)

    def delete_upload(self, sha256: str) -> None:
        with self._uploads:
            if job_id := self.store.needing(sha256):
                raise Conflict(f"Job {job_id} needs this upload. Wait for its end, or cancel it.")
            self.storage.delete_upload(sha256)

    def artifacts(self, job_id: str) -> list[Artifact]:
        """None until the job has succeeded: before that an export may be half written."""
        job = self.store.get(job_id)
        return self.storage.artifacts(job.id) if job.state == JobState.SUCCEEDED else []

    def artifact(self, job_id: str, path: str) -> Artifact:
        # Only a listed path is ever opened, so none can lead out of the export.
        for artifact in self.artifacts(job_id):
            if artifact.path == path:
                return artifact
        raise NotFound(f"Job {job_id} has no artifact {path!r}. GET its /artifacts for the list.")
