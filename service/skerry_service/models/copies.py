"""Makes a job's model of one step, once for all who ask, and removes it when nobody needs it.

A copy's folder holds all that is known of it, so a new server goes on where the last one stopped.
"""

import logging
import math
import threading
import time
from collections.abc import Collection, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext
from functools import partial

from sqlalchemy import Text, cast, select

from skerry import storage
from skerry.faults import SpecError
from skerry.job import Artifact
from skerry.messages.tasks import Convert
from skerry.rules.checkpoints import COMMITTED, hold_uri
from skerry.rules.model_copies import MODELS, Form, ModelCopy, copies_in
from skerry.spec import JobSpec
from skerry.spec.paths import JOB_SCHEME
from skerry_service.background import in_background
from skerry_service.cluster import Cluster
from skerry_service.errors import Conflict, NotFound
from skerry_service.job_folder import job_folder
from skerry_service.models.choosing import CHECKPOINTS, CONFIG, KeptSteps, Origin
from skerry_service.storage import files_in, read_part
from skerry_service.store import Job, Store
from skerry_service.store.tables import JobUpload

ORDER, WHOLE = ".order", ".whole"
"""In a copy: the folder that it is made from, and the mark that it is done."""
KEPT, KEPT_S, BRIEF_S = 2, 3600.0, 300.0
"""Of the copies that no job names, a job's last two stay an hour after their last use."""
AT_ONCE = 4
HOLD_TRIES = 20
DELETE_WAIT_S = 20.0

log = logging.getLogger(__name__)


class Copies:
    def __init__(self, store: Store, storage_uri: str, cluster: Cluster) -> None:
        self._store, self._storage, self._cluster = store, storage_uri, cluster
        self._lock, self._turns = threading.RLock(), threading.Semaphore(AT_ONCE)
        self._work: dict[tuple[ModelCopy, bool], Future[None]] = {}
        """By whether it includes the weights. A failure stays until somebody has been told."""
        self._used: dict[ModelCopy, float] = {}
        """Those that may have to go, and when each was last wanted."""
        self._is_new = True

    def steps_of(self, job: Job) -> KeptSteps:
        return KeptSteps(job, self._store, self._storage)

    def order(self, job_id: str, which: str | None, form: Form, origin: str | None) -> ModelCopy:
        """The copy that is meant. From now on, what it is made from is not pruned."""
        with self._lock:
            for _ in range(HOLD_TRIES):
                kept = self.steps_of(self._store.get(job_id))
                step = kept.step(which)
                # A copy will do in place of a checkpoint that has gone.
                choices: list[tuple[ModelCopy, Origin | None]] = [
                    (ModelCopy(job_id, step, each.name, form), each)
                    for each in kept.origins(step, form, is_final=which is None)
                ]
                alike = (c for c in self._of(job_id) if (c.step, c.form) == (step, form))
                choices += ((copy, None) for copy in alike if self._has(copy, ORDER))
                if not (choices := [pair for pair in choices if origin in (None, pair[0].origin)]):
                    raise NotFound(kept.why_not(step, form))
                copy, source = choices[0]
                if self._has(copy, ORDER) or (source and self._place_order(copy, source)):
                    self._used[copy] = time.monotonic()
                    return copy
        raise Conflict(f"Job {job_id} prunes its checkpoints faster than one can be held.")

    def make(self, copy: ModelCopy, wait_s: float, *, weights: bool = True) -> bool:
        """Whether it is there by then. Raises `SpecError` if it cannot be made."""
        key = copy, copy.form == "adapter" or (weights and copy.form == "model")
        if work := self._start(*key):
            if not wait([work], wait_s).done:
                return False
            if error := work.exception():
                self._work.pop(key, None)
                raise error
        return True

    def files(self, copy: ModelCopy) -> list[Artifact]:
        """Empty until it is whole."""
        if not self._has(copy, WHOLE):
            return []
        self._used[copy] = time.monotonic()
        return files_in(copy.uri(self._storage))

    def read(self, copy: ModelCopy, artifact: Artifact, part: range) -> Iterator[bytes]:
        for chunk in read_part(copy.uri(self._storage, artifact.path), part):
            self._used[copy] = time.monotonic()
            yield chunk

    def named(self, owner: str | None = None) -> set[ModelCopy]:
        """Those that jobs start from, or one owner's do. Any job may be resumed."""
        query = select(Job.spec).where(cast(Job.spec, Text).contains(JOB_SCHEME))
        with self._store.reading() as session:
            specs = session.scalars(query.where(Job.owner == owner) if owner else query)
            return {copy for spec in specs for copy in copies_in(spec).values()}

    @contextmanager
    def naming(self, specs: Collection[JobSpec]) -> Iterator[None]:
        """Around the making of jobs, so that their copies are there until they name them."""
        copies = {c: field for spec in specs for field, c in copies_in(spec.model_dump()).items()}
        with self._lock if copies else nullcontext():
            for copy, field in copies.items():
                is_alive = self._store.listing.get(copy.job) and self._has(copy, ORDER)
                if not (is_alive or self._has(copy, WHOLE)):
                    raise SpecError.at(field, f"job {copy.job} has just been removed.")
            yield
        for copy in copies:
            self.make_later(copy)

    def make_later(self, copy: ModelCopy) -> None:
        self._start(copy, copy.form != "tokenizer")

    @contextmanager
    def deleting(self, job: Job) -> Iterator[None]:
        """Around a job's removal. Its copies go with it, but for those that other jobs name."""
        owed = self._owed_by(job.id)
        deadline, hopeless = time.monotonic() + DELETE_WAIT_S, set()
        for copy in owed:
            try:
                self.make(copy, max(0, deadline - time.monotonic()))
            except SpecError:
                hopeless.add(copy)
        with self._lock:
            if self._owed_by(job.id) - hopeless:
                raise Conflict(
                    f"Another job starts from job {job.id}, and is still taking its copy of the "
                    "model. Try again in some minutes."
                )
            yield
            for copy in (*self._of(job.id), *copies_in(job.spec).values()):
                self._used.setdefault(copy, -math.inf)
            self._expire()

    def reads_upload(self, sha256: str) -> bool:
        """Whether a copy is being made of a job that needs it, as a LoRA job needs its base."""
        if not (jobs := {copy.job for copy in self._under_way()}):
            return False
        query = select(Job.id).join(JobUpload).where(JobUpload.sha256 == sha256, Job.id.in_(jobs))
        with self._store.reading() as session:
            return session.scalar(query.limit(1)) is not None

    def tidy(self) -> None:
        try:
            with self._lock:
                if self._is_new:
                    self._take_over()
                self._expire()
        except Exception as error:  # each fsspec backend and database has errors of its own
            log.warning("Copies of models cannot be removed yet: %s", error)

    def _take_over(self) -> None:
        """Not those of unknown jobs, which may be another database's."""
        jobs = filter(self._store.listing.get, storage.names(storage.join(self._storage, MODELS)))
        copies = [copy for job_id in jobs for copy in self._of(job_id)]
        self._used = dict.fromkeys(copies, time.monotonic()) | self._used
        for copy in self.named().intersection(copies) if copies else ():
            self.make_later(copy)
        self._is_new = False

    def _expire(self) -> None:
        due = set(filter(self._is_idle, list(self._used))) - self._under_way()
        for copy in due - self.named() if due else ():
            storage.remove(copy.uri(self._storage, WHOLE))  # first, in case of a crash
            self._release(copy)
            storage.remove(copy.uri(self._storage))
            if not storage.names(folder := storage.join(self._storage, MODELS, copy.job)):
                storage.remove(folder)
        for copy in due:
            del self._used[copy]
        self._work = {key: work for key, work in self._work.items() if key[0] not in due}

    def _is_idle(self, copy: ModelCopy) -> bool:
        used = self._used[copy]
        if (idle_s := time.monotonic() - used) > KEPT_S or not self._store.listing.get(copy.job):
            return True
        later = sum(other.job == copy.job and at > used for other, at in list(self._used.items()))
        return idle_s > BRIEF_S and (later >= KEPT or not self._has(copy, WHOLE))

    def _place_order(self, copy: ModelCopy, origin: Origin) -> bool:
        """False if the checkpoint was pruned before it could be held."""
        if hold := self._hold(copy):
            _write(hold, "")
            if COMMITTED not in storage.names(self._in_job(copy, origin.folder)):
                self._release(copy)
                return False
        try:
            _write(copy.uri(self._storage, ORDER), origin.folder)
        except OSError:
            self._release(copy)
            raise
        return True

    def _start(self, copy: ModelCopy, weights: bool) -> Future[None] | None:
        """None if that is done already."""
        with self._lock:
            if self._has(copy, WHOLE if weights or copy.form == "tokenizer" else CONFIG):
                return None
            work = self._work.get((copy, weights))
            if not work or (work.done() and not work.exception()):
                call = partial(self._make, copy, weights)
                work = self._work[copy, weights] = in_background(f"copy {copy.name}", call)
            return work

    def _make(self, copy: ModelCopy, weights: bool) -> None:
        try:
            job = self._store.get(copy.job)
            with storage.open_file(copy.uri(self._storage, ORDER)) as file:
                origin = self._in_job(copy, file.read().decode())
        except (NotFound, FileNotFoundError):
            raise SpecError.at("", "its copy is gone from the storage.") from None
        try:
            if self._hold(copy):
                with self._turns if weights and copy.form == "model" else nullcontext():
                    self._convert(job, copy, origin if weights else None)
            else:
                _copy_export(origin, copy.uri(self._storage), weights)
        finally:
            self._used[copy] = time.monotonic()
        if weights or copy.form == "tokenizer":
            _write(copy.uri(self._storage, WHOLE), "")
            self._release(copy)

    def _convert(self, job: Job, copy: ModelCopy, checkpoint: str | None) -> None:
        spec = JobSpec.parse(job.spec, admitted=True)
        precision = job.plan.precision if job.plan else spec.train.precision
        task = Convert(
            spec=spec,
            storage=self._storage,
            bounds=self._cluster.bounds,
            checkpoint=checkpoint,
            output=copy.uri(self._storage),
            merge=copy.form != "adapter",
            precision="bf16" if precision == "bf16" else "fp32",
            model_digest=job.dataset.model_digest if job.dataset else None,
        )
        self._cluster.convert(task)

    def _owed_by(self, job_id: str) -> set[ModelCopy]:
        begun = {copy for copy in self._of(job_id) if not self._has(copy, WHOLE)}
        return begun & self.named() if begun else set()

    def _under_way(self) -> set[ModelCopy]:
        return {copy for (copy, _), work in list(self._work.items()) if not work.done()}

    def _of(self, job_id: str) -> list[ModelCopy]:
        folders = storage.names(storage.join(self._storage, MODELS, job_id))
        return list(filter(None, (ModelCopy.in_folder(job_id, name) for name in folders)))

    def _has(self, copy: ModelCopy, file: str) -> bool:
        return storage.exists(copy.uri(self._storage, file))

    def _in_job(self, copy: ModelCopy, folder: str) -> str:
        return storage.join(job_folder(self._storage, copy.job), folder)

    def _hold(self, copy: ModelCopy) -> str | None:
        """None for that of a final model, which is never pruned."""
        if copy.attempt is None:
            return None
        return hold_uri(self._in_job(copy, CHECKPOINTS), copy.attempt, copy.step, copy.form)

    def _release(self, copy: ModelCopy) -> None:
        if hold := self._hold(copy):
            storage.remove(hold)


def _copy_export(origin: str, target: str, weights: bool) -> None:
    names = [each.path for each in files_in(origin) if not each.is_trace]
    if not names:
        raise SpecError.at("", "its final model is gone from the storage.")
    for name in sorted(names, key=lambda name: name == CONFIG):  # which says that the rest is there
        if weights or not name.endswith(".safetensors"):
            storage.copy_file(storage.join(origin, name), storage.join(target, name))


def _write(uri: str, text: str) -> None:
    with storage.publish(uri) as path:
        path.write_text(text)
