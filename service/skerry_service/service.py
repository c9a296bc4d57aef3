"""The parts that routes call, and the operations that span several of them."""

import hashlib
import secrets
import threading
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from skerry.access import Limits, TokenInfo
from skerry.faults import SpecError
from skerry.job import Artifact, JobState
from skerry.rules.checkpoints import states_in
from skerry.spec import JobSpec
from skerry.spec.changes import apply_changes
from skerry.spec.merging import gives, nested
from skerry.spec.variants import copied, for_each_run, in_sweep, runs
from skerry_service.admission import Admission
from skerry_service.cluster import Cluster
from skerry_service.errors import Conflict, Forbidden, NoSuchJob, NotFound, QueueFull
from skerry_service.feed import Feed
from skerry_service.job_folder import job_folder
from skerry_service.models.copies import Copies
from skerry_service.models.references import References
from skerry_service.rights import Right, right_to
from skerry_service.scheduling.fair_use import check_size
from skerry_service.scheduling.scheduler import Scheduler
from skerry_service.storage import Incoming, Storage
from skerry_service.store import Job, Store
from skerry_service.store.jobs import NewJob
from skerry_service.store.lifecycle import check_resumable
from skerry_service.store.resumes import Kept, check_length, plan_resume
from skerry_service.store.transitions import FINISHED
from skerry_service.trackers import Couriers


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
    copies: Copies
    couriers: Couriers = field(default_factory=Couriers)
    _uploads: threading.Lock = field(default_factory=threading.Lock)
    """Keeps an upload from being deleted between its check and the making of its job.

    So it also orders the jobs that join the queue.
    """
    _resting: threading.Lock = field(default_factory=threading.Lock)
    """Keeps a job from being resumed while its files are deleted."""

    def admission_for(self, caller: TokenInfo) -> Admission:
        resolve = References(self.copies, self.store, caller).resolve
        return self.admission.for_request(partial(self.store.uploaders.open_to, caller), resolve)

    def submit(self, spec: JobSpec, key: str | None, caller: TokenInfo) -> Job:
        [job] = self._queue([spec], [""], key, caller)
        return job

    def sweep(
        self, document: Any, values: Any, key: str | None, caller: TokenInfo
    ) -> tuple[str, list[Job]]:
        """A new tag, and under it a job for each combination of the values, or none at all."""
        labels, documents = zip(*runs(document, values), strict=True)
        specs = for_each_run(labels, documents, self.admission_for(caller).parse)
        # A retry must come to the same specs, and any other sweep under its key must not.
        seed = [caller.name, key or secrets.token_hex(), *(s.model_dump_json() for s in specs)]
        tag = f"sweep-{hashlib.sha256(str(seed).encode()).hexdigest()[:8]}"
        specs = [in_sweep(spec, label, tag) for spec, label in zip(specs, labels, strict=True)]
        return tag, self._queue(specs, labels, key, caller)

    def spec_from(self, job_id: str | None, changes: Any, caller: TokenInfo) -> Any:
        """That job's spec with these changes, unchecked. Without a job they are the spec."""
        if job_id is None:
            return changes
        if right_to(job := self.store.get(job_id), caller) < Right.READ:
            raise NoSuchJob(job_id)
        return copied(job.spec, changes, is_own=job.owner == caller.name)

    def _queue(
        self, specs: Sequence[JobSpec], labels: Sequence[str], key: str | None, caller: TokenInfo
    ) -> list[Job]:
        owner, admission = caller.name, self.admission_for(caller)
        # No header holds a line break, so none of these is another request's key.
        keys = [key, *(key and f"{key}\n{at}" for at in range(1, len(specs)))]
        found = map(partial(self.store.with_key, owner=owner), keys, specs)
        if earlier := [job for job in found if job]:
            return earlier
        for_each_run(labels, specs, partial(_check_priority, caller=caller))
        self._check_room(owner, len(specs))  # before the probe too, which takes seconds
        within_limit = partial(check_size, owner, self.store.owners.limits())
        admitted = for_each_run(labels, specs, partial(admission.admit, check_size=within_limit))
        with self._uploads:
            self._check_room(owner, len(specs))
            new = [
                NewJob(spec, reason, own_key, admission.uploads(spec), pinned)
                for spec, own_key, (pinned, reason) in zip(specs, keys, admitted, strict=True)
            ]
            # A job's owner owns what it needs, so that nobody else's delete can hurt it.
            self.store.uploaders.add(owner, {sha256 for each in new for sha256 in each.uploads})
            with self.copies.naming([pinned for pinned, _ in admitted]):
                jobs = self.store.create_all(new, owner)
        self.scheduler.wake()
        return jobs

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
        """Queue a job that is at rest again. A refusal leaves it as it was."""
        job = self.store.get(job_id)
        check_resumable(job)
        self._check_room(job.owner)
        spec, notes = apply_changes(job.spec, changes)
        if changes:
            _check_priority(spec, caller)
        within_limit = partial(check_size, job.owner, self.store.owners.limits())
        with self.scheduler.token_cache.preparing():  # so that tokens which are found stay
            kept = self._kept(job)
            check_length(job, spec, way := plan_resume(job, spec, kept))
            has_data = way.dataset is not None
            # An admin may give the job data of its own, but nothing that the owner has given up.
            gives_data = not has_data and gives(nested(changes), "data")
            admission = self.admission_for(caller if gives_data else TokenInfo(name=job.owner))
            spec, reason = admission.admit(spec, within_limit, has_data=has_data)
            with self._resting, self._uploads:
                self._check_room(job.owner)
                uploads = admission.uploads(spec, has_data=has_data)
                self.store.uploaders.add(job.owner, uploads)
                job = self.store.resume(job.id, spec, reason, notes, kept, uploads)
        self.scheduler.wake()
        return job

    def delete(self, job_id: str) -> None:
        if self.store.get(job_id).state in FINISHED:
            self.couriers.flush(job_id)  # its events go with it
        with self._resting:
            job = self.store.get(job_id)
            if job.state not in FINISHED:
                raise Conflict(f"Job {job.id} is {job.state}. Cancel it first.")
            with self.copies.deleting(job):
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
                if self.copies.reads_upload(sha256):
                    raise Conflict("A checkpoint is being converted with this upload. Try later.")
                self.scheduler.token_cache.delete_upload(sha256)
                self.storage.delete_upload(sha256)
            self.store.uploaders.remove(sha256, leaving)

    def artifacts(self, job_id: str) -> list[Artifact]:
        """The traces, and the last whole model: a later one may be half written."""
        job = self.store.get(job_id)
        traces = [each for each in self.storage.artifacts(job.id, "model") if each.is_trace]
        if job.model_step is None:
            return traces
        model = self.storage.artifacts(job.id, job.models[job.model_step])
        return sorted({each.path: each for each in model + traces}.values(), key=lambda a: a.path)

    def read_artifact(self, job_id: str, artifact: Artifact, part: range) -> Iterator[bytes]:
        job = self.store.get(job_id)
        folder = "model" if artifact.is_trace else [*job.models.values()][-1]
        return self.storage.read_artifact(job.id, folder, artifact, part)

    def artifact(self, job_id: str, path: str) -> Artifact:
        # Only a listed path is ever opened, so none can lead out of the export.
        for artifact in self.artifacts(job_id):
            if artifact.path == path:
                return artifact
        raise NotFound(f"Job {job_id} has no artifact {path!r}. GET its /artifacts for the list.")

    def _kept(self, job: Job) -> Kept:
        states = cache(partial(states_in, job_folder(self.storage.uri, job.id, "checkpoints")))
        at_risk = job.dataset if job.state == JobState.SUCCEEDED else None  # any other job's stay
        has_tokens = at_risk is None or self.scheduler.token_cache.holds(at_risk)
        return Kept(states, has_tokens, self.store.saved_step(job))

    def _check_room(self, owner: str, jobs: int = 1) -> None:
        if self.store.count_queued(owner) + jobs > self.limits.queued_jobs:
            passes = "has reached" if jobs == 1 else f"would, with {jobs} more, pass"
            raise QueueFull(
                f"{owner} {passes} the limit of {self.limits.queued_jobs:,} queued jobs. Wait "
                "for one to start, cancel one, or ask the operator to raise --max-queued."
            )
