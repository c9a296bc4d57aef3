"""The client and its jobs, for asyncio. `Client` runs this same code."""

import re
import time
import uuid
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, ClassVar, Self
from urllib.parse import quote

from skerry.access import NewToken, TokenInfo
from skerry.checkpoints import Checkpoint, StepModel
from skerry.cluster import ClusterInfo, Diagnosis, OutOfService
from skerry.events import ChangeEvent, EvalEvent, Event, SampleEvent, StepEvent
from skerry.faults import SkerryError, SpecError
from skerry.job import Artifact, JobInfo, JobState, LogLine, Page, Sweep
from skerry.plan import Plan
from skerry.preview import SAMPLES, DataPreview
from skerry.sdk.connection import Connection, Model, timeout_within
from skerry.sdk.downloads import download_all, download_file, download_into, download_model
from skerry.sdk.errors import ApiError, JobError, NotFoundError, WaitTimeoutError
from skerry.sdk.io import AsyncIo, Io
from skerry.sdk.local import SpecLike, absent_paths, given_fields, given_part
from skerry.sdk.places import Target, place_at
from skerry.sdk.settings import find_settings
from skerry.sdk.stream import stream_events
from skerry.sdk.uploads import Uploader
from skerry.spec import JobSpec
from skerry.spec.merging import value_at
from skerry.spec.variants import for_each_run, runs
from skerry.usage import Collection, StorageUse

RECONNECT_S = 600.0
POLL_S = 0.25


def _path(kind: str, name: str) -> str:
    if not name.strip("."):  # as a path, it would name another route
        raise NotFoundError(404, f"There is no {kind} {name!r}.")
    return f"/{kind}s/{quote(name, safe='')}"


def _submission(idempotency_key: str | None, from_job: str | None) -> Mapping[str, Any]:
    return {
        "headers": {"Idempotency-Key": quote(idempotency_key or uuid.uuid4().hex)},
        "params": {"from": from_job},
    }


@contextmanager
def _naming_absent_paths(documents: Sequence[Any]) -> Iterator[None]:
    """The service takes a mistyped local path for one on the cluster, and says only that."""
    try:
        yield
    except SpecError as error:
        refused = {fault.field for fault in error.errors}
        absent = dict.fromkeys(fault for each in documents for fault in absent_paths(each))
        raise SpecError([each for each in absent if each.field in refused] + error.errors) from None


class AsyncJob(JobInfo):
    """`Job`, with methods to await."""

    _connection: Connection

    def __repr__(self) -> str:
        return f"<Job {self.id} {self.name!r} {self.state}>"

    async def refresh(self) -> Self:
        return await self._update("GET")

    async def events(self, after: int = 0) -> AsyncGenerator[Event, None]:
        """Every event after the `seq` given, live, each once. The last is `end`.

        A dropped connection is made again, and is never taken for the end.
        """
        path = f"{self._route}/events"
        async with aclosing(stream_events(self._connection, path, after)) as stream:
            async for event in stream:
                if event.type == "end":
                    await self._update("GET", patience_s=self._connection.reconnect_s)
                yield event

    async def wait(self, timeout: float | None = None) -> Self:
        """Return once the job is at rest, whether or not it succeeded."""
        # Polling costs the same for any job, where the stream would replay every step.
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            left_s = deadline - time.monotonic()
            patience_s = min(self._connection.reconnect_s, left_s)
            await self._update("GET", patience_s=patience_s, timeout=timeout_within(left_s))
            if self.state.at_rest:
                return self
            if time.monotonic() >= deadline:
                raise WaitTimeoutError(f"After {timeout:g} s, {self._standing()}")
            await self._connection.io.sleep(POLL_S)

    async def metrics(self) -> list[StepEvent]:
        """Each step so far, once and in order."""
        return await self._connection.collect(Page[StepEvent], f"{self._route}/metrics")

    async def evaluations(self) -> list[EvalEvent]:
        """The held-out losses so far, by step."""
        return await self._connection.collect(Page[EvalEvent], f"{self._route}/evaluations")

    async def samples(self, step: int | None = None) -> list[SampleEvent]:
        """How the model has continued `train.sample_prompts` so far, or after that step."""
        path = f"{self._route}/samples"
        return await self._connection.collect(Page[SampleEvent], path, step=step)

    async def changes(self) -> list[ChangeEvent]:
        """What each resume has changed in the spec."""
        return await self._connection.collect(Page[ChangeEvent], f"{self._route}/changes")

    async def logs(self, rank: int | None = None) -> list[LogLine]:
        """What the workers have printed so far."""
        return await self._connection.collect(Page[LogLine], f"{self._route}/logs", rank=rank)

    async def artifacts(self) -> list[Artifact]:
        """The traces, and the files of the exported model."""
        return await self._connection.collect(Page[Artifact], f"{self._route}/artifacts")

    async def checkpoints(self) -> list[Checkpoint]:
        """Those that are in the storage now, by step."""
        return await self._connection.collect(Page[Checkpoint], f"{self._route}/checkpoints")

    async def convert(self, step: int | str) -> StepModel:
        """Have the server make the model of a step, `best` or `latest`, and wait until it has."""
        if not re.fullmatch(r"[\w-]+", str(step)):  # it could name another route
            raise SpecError.at("step", "expected a step, best or latest.")
        connection, models = self._connection, f"{self._route}/models"
        try:
            model = await connection.fetch(StepModel, "GET", f"{models}/{step}")
            while not model.ready:  # also through a restart of the server
                await connection.io.sleep(POLL_S)
                path, patience_s = f"{models}/{model.id}", connection.reconnect_s
                model = await connection.fetch(StepModel, "GET", path, patience_s=patience_s)
        except ApiError as error:
            if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise JobError(error.detail) from None
            raise
        return model

    async def download(self, folder: Target, step: int | str | None = None) -> Path | str:
        """Put the model in a folder or at a URI. Raises `JobError` unless it has succeeded once.

        With `step`, a number, `best` or `latest`, it is a checkpoint's, and the job may still run.
        """
        if step is not None:
            place = place_at(folder)
            await self._connection.io.offload(place.check)  # before the wait
            model = await self.convert(step)
            path = f"{self._route}/models/{model.id}"
            await download_model(self._connection, path, model.files, place)
            return place.at()
        await self.refresh()
        if self.state != JobState.SUCCEEDED and self.model_step is None:
            raise JobError(f"There is no model to download: {self._standing()}")
        if not (artifacts := await self.artifacts()):
            raise JobError(f"The model of job {self.id} is gone from the service's storage.")
        place, path, meant = place_at(folder), f"{self._route}/artifacts", self.model_step

        async def confirm() -> None:  # or the files might be of two models
            if (await self.refresh()).model_step != meant:
                raise JobError(f"Job {self.id} has got a newer model meanwhile. Download it again.")

        await download_model(self._connection, path, artifacts, place, confirm)
        return place.at()

    async def download_traces(self, folder: Target) -> list[Path | str]:
        """Put the traces of `train.profile` so far in `folder`, whatever the job's state."""
        traces, place = [each for each in await self.artifacts() if each.is_trace], place_at(folder)
        await download_all(self._connection, f"{self._route}/artifacts", traces, place)
        return [place.at(trace.path) for trace in traces]

    async def download_csv(self, file: Target) -> Path | str:
        """Write each step so far, with the held-out loss, to `file`."""
        return await download_file(self._connection, f"{self._route}/metrics.csv", file)

    async def download_tensorboard(self, folder: Target) -> Path | str:
        """Make `folder` a TensorBoard run of the steps so far. Returns the event file's path."""
        # Always one name, so that a second download does not give TensorBoard each step twice.
        place, name = place_at(folder), f"events.out.tfevents.{quote(self.id, safe='')}"
        await download_into(self._connection, f"{self._route}/metrics.tfevents", place, name)
        return place.at(name)

    async def cancel(self) -> Self:
        return await self._update("POST", "/cancel")

    async def pause(self, timeout: float | None = None) -> Self:
        """Save the job and free its devices. Returns once that is done."""
        await self._update("POST", "/pause")
        return self if self.state.at_rest else await self.wait(timeout)

    async def resume(
        self, changes: Mapping[str, Any] | None = None, *, upload: bool = True
    ) -> Self:
        """Queue a job that is at rest again. Raises `SpecError`.

        `changes`, such as `{"train.steps": 2000}`, are merged into its spec. Other `data` is
        uploaded as by `submit`.
        """
        part = given_part(changes)
        data = {"data": value_at(part, "data")} if upload else {}
        await Uploader(self._connection).upload(data, but_for=self.spec)
        with _naming_absent_paths([data]):
            return await self._update("POST", "/resume", json=part)

    async def delete(self) -> None:
        """Remove a finished job and its files."""
        await self._connection.send("DELETE", self._route)

    @property
    def _route(self) -> str:
        return _path("job", self.id)

    async def _update(self, method: str, action: str = "", **options: Any) -> Self:
        info = await self._connection.fetch(JobInfo, method, self._route + action, **options)
        vars(self).update(info)
        return self

    def _standing(self) -> str:
        state = "failed" if self.state == JobState.FAILED else f"is {self.state}"
        return f"job {self.id} {state}. {self.reason or ''}".strip()


class AsyncClient:
    """`Client`, with methods to await."""

    _io: ClassVar[type[Io]] = AsyncIo

    def __init__(
        self, url: str | None = None, token: str | None = None, *, reconnect_s: float = RECONNECT_S
    ) -> None:
        self._connection = Connection(self._io, find_settings(url, token), reconnect_s)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._connection.io.close()

    async def submit(
        self,
        spec: SpecLike | None = None,
        *,
        from_job: str | None = None,
        idempotency_key: str | None = None,
        upload: bool = True,
    ) -> AsyncJob:
        """Upload the spec's local files and queue the job. Raises `SpecError`.

        With `from_job`, a job's id, `spec` holds only the changes to that job's spec.
        The same `idempotency_key` gives the same job. Without `upload`, paths are the cluster's.
        """
        uploader = Uploader(self._connection) if upload else None
        fields = given_fields(spec or {}) if from_job is None else given_part(spec)
        options = _submission(idempotency_key, from_job)
        return self._attach(await self._post(AsyncJob, "/jobs", fields, uploader, **options))

    async def sweep(
        self,
        spec: SpecLike | None,
        values: Mapping[str, Iterable[Any]],
        *,
        from_job: str | None = None,
        idempotency_key: str | None = None,
        upload: bool = True,
    ) -> list[AsyncJob]:
        """Queue a job for each combination of `values`, such as `{"optimizer.lr": [1e-4, 3e-4]}`.

        If one is refused, none is made. Each job's last tag is the sweep's. Otherwise as `submit`.
        """
        base, parts = given_part(spec), {}
        for field, listed in values.items():
            if isinstance(listed, str | Mapping) or not isinstance(listed, Iterable):
                raise SpecError.at(field, "expected a list of the values to try.")
            parts[field] = [given_part({field: value}) for value in listed]

        def swept() -> dict[str, list[object]]:
            return {field: [value_at(each, field) for each in parts[field]] for field in parts}

        labels, documents = zip(*runs(base, swept()), strict=True)
        if from_job is None:  # before any file is sent
            for_each_run(labels, documents, JobSpec.parse)
        uploaded = [base, *(each for field in parts for each in parts[field])] if upload else []
        uploader = Uploader(self._connection)
        for document in uploaded:
            await uploader.upload(document)
        body, options = {"spec": base, "sweep": swept()}, _submission(idempotency_key, from_job)
        with _naming_absent_paths(uploaded):
            made = await self._connection.fetch(
                Sweep[AsyncJob], "POST", "/sweeps", json=body, **options
            )
        return [self._attach(job) for job in made.jobs]

    async def plan(
        self,
        spec: SpecLike,
        *,
        cluster: str | None = None,
        link: str | None = None,
        rehearse: bool = False,
        upload: bool = True,
    ) -> Plan:
        """The layout that the spec would get. Nothing trains.

        `cluster`, such as `2x8xH100`, and `link`, such as `10Gbit`, replace the server's own.
        `rehearse` runs the GPU code on the meta device, for `rehearsed_memory_bytes`.
        """
        uploader = Uploader(self._connection, data=False, weights=False) if upload else None
        params = {"cluster": cluster, "link": link, "rehearse": rehearse or None}
        return await self._post(Plan, "/plans", given_fields(spec), uploader, params=params)

    async def preview(
        self, spec: SpecLike, *, samples: int = SAMPLES, upload: bool = True
    ) -> DataPreview:
        """The first samples of each source, with their targets marked. Nothing trains."""
        uploader = Uploader(self._connection, weights=False) if upload else None
        fields, params = given_fields(spec), {"samples": samples}
        return await self._post(DataPreview, "/previews", fields, uploader, params=params)

    async def job(self, job_id: str) -> AsyncJob:
        return self._attach(await self._connection.fetch(AsyncJob, "GET", _path("job", job_id)))

    async def jobs(
        self,
        state: str | None = None,
        limit: int | None = None,
        *,
        owner: str | None = None,
        tag: str | Sequence[str] | None = None,
        search: str | None = None,
    ) -> list[AsyncJob]:
        """Newest first. A job must have every tag, and every word of `search`."""
        filters = {"state": state, "owner": owner, "tag": tag, "search": search}
        jobs = await self._connection.collect(Page[AsyncJob], "/jobs", limit, **filters)
        return [self._attach(job) for job in jobs]

    async def cluster(self) -> ClusterInfo:
        """Blocks, nodes, devices, and what is free."""
        return await self._connection.fetch(ClusterInfo, "GET", "/cluster")

    async def drain(
        self,
        node: str,
        reason: str | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
    ) -> OutOfService:
        """For admins. The jobs at this address save and move. With `wait`, until they have left."""
        path = f"{_path('node', node)}/drain"
        entry = await self._connection.fetch(OutOfService, "POST", path, json={"reason": reason})
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while wait and entry.workers:
            if time.monotonic() >= deadline:
                raise WaitTimeoutError(f"After {timeout:g} s, ranks are still on {node}.")
            await self._connection.io.sleep(2 * POLL_S)
            found = [each for each in (await self.cluster()).out_of_service if each.address == node]
            if not found:
                raise SkerryError(f"{node} was put back into service before it was empty.")
            entry = found[0]
        return entry

    async def undrain(self, node: str) -> ClusterInfo:
        """For admins. A drained or faulty node takes jobs again."""
        return await self._connection.fetch(ClusterInfo, "POST", f"{_path('node', node)}/undrain")

    async def doctor(self) -> Diagnosis:
        """Check the cluster's versions, storage, interfaces and links."""
        return await self._connection.fetch(Diagnosis, "POST", "/doctor")

    async def du(self, owner: str | None = None) -> StorageUse:
        """The storage's use by kind, owner and job. Only an admin is told of others'."""
        return await self._connection.fetch(StorageUse, "GET", "/storage", params={"owner": owner})

    async def gc(
        self, *, dry_run: bool = False, unused_upload_days: int | None = None
    ) -> Collection:
        """For admins. Removes abandoned drafts, and the tokens that pass the cache's limit.

        With `unused_upload_days`, also the uploads of that age which no job names.
        """
        params = {"dry_run": dry_run, "unused_upload_days": unused_upload_days}
        return await self._connection.fetch(Collection, "POST", "/storage/gc", params=params)

    async def create_token(
        self,
        name: str,
        *,
        admin: bool = False,
        viewer: bool = False,
        max_priority: int | None = None,
        max_devices: int | None = None,
    ) -> NewToken:
        """For admins. The result's `token` cannot be had again."""
        wanted = {"name": name, "admin": admin, "viewer": viewer, "max_priority": max_priority}
        wanted["max_devices"] = max_devices
        return await self._connection.fetch(NewToken, "POST", "/tokens", json=wanted)

    async def tokens(self) -> list[TokenInfo]:
        """For admins."""
        return await self._connection.collect(Page[TokenInfo], "/tokens")

    async def revoke_token(self, name: str) -> TokenInfo:
        """For admins. The token's jobs go on."""
        return await self._connection.fetch(TokenInfo, "DELETE", _path("token", name))

    def _attach(self, job: AsyncJob) -> AsyncJob:
        job._connection = self._connection
        return job

    async def _post(
        self,
        answer: type[Model],
        path: str,
        fields: Any,
        uploader: Uploader | None,
        **options: Any,
    ) -> Model:
        if uploader:
            await uploader.upload(fields)
        with _naming_absent_paths([fields] if uploader else []):
            return await self._connection.fetch(answer, "POST", path, json=fields, **options)
