"""The client and its jobs, as plain calls."""

from collections.abc import Coroutine, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from skerry.access import NewToken, TokenInfo
from skerry.cluster import ClusterInfo, Diagnosis
from skerry.events import Event, StepEvent
from skerry.job import Artifact, JobInfo, LogLine
from skerry.plan import Plan
from skerry.preview import SAMPLES, DataPreview
from skerry.sdk.asynchronous import RECONNECT_S, AsyncClient, AsyncJob
from skerry.sdk.io import BlockingIo, finish, iterate
from skerry.sdk.local import SpecLike
from skerry.sdk.places import Target, located


class Job(JobInfo):
    """A job as last seen. The methods that return it, and the end of `events`, update it."""

    _job: AsyncJob

    def __repr__(self) -> str:
        return repr(self._job)

    def refresh(self) -> Self:
        return self._run(self._job.refresh())

    def events(self, after: int = 0) -> Iterator[Event]:
        """Every event after the `seq` given, live, each once. The last is `end`.

        A dropped connection is made again, and is never taken for the end.
        """
        for event in iterate(self._job.events(after)):
            vars(self).update(self._job)
            yield event

    def wait(self, timeout: float | None = None) -> Self:
        """Return once the job is at rest, whether or not it succeeded."""
        return self._run(self._job.wait(timeout))

    def metrics(self) -> list[StepEvent]:
        """Each step so far, once and in order."""
        return finish(self._job.metrics())

    def logs(self, rank: int | None = None) -> list[LogLine]:
        """What the workers have printed so far."""
        return finish(self._job.logs(rank))

    def artifacts(self) -> list[Artifact]:
        """The traces, and the files of the exported model."""
        return finish(self._job.artifacts())

    def download(self, folder: Target) -> Path | str:
        """Put the model in a folder or at a URI. Raises `JobError` unless the job succeeded."""
        self._run(self._job.download(folder))
        return located(folder)

    def download_traces(self, folder: Target) -> list[Path | str]:
        """Put the traces of `train.profile` so far in `folder`, whatever the job's state."""
        return finish(self._job.download_traces(folder))

    def download_csv(self, file: Target) -> Path | str:
        """Write each step so far, with the held-out loss, to `file`."""
        return finish(self._job.download_csv(file))

    def download_tensorboard(self, folder: Target) -> Path | str:
        """Make `folder` a TensorBoard run of the steps so far. Returns the event file's path."""
        return finish(self._job.download_tensorboard(folder))

    def cancel(self) -> Self:
        return self._run(self._job.cancel())

    def pause(self, timeout: float | None = None) -> Self:
        """Save the job and free its devices. Returns once that is done."""
        return self._run(self._job.pause(timeout))

    def resume(self, changes: Mapping[str, Any] | None = None) -> Self:
        """Queue a paused, failed or cancelled job again. Raises `SpecError`.

        `changes`, such as `{"parallel": {"data": 4}}`, are merged into its spec.
        """
        return self._run(self._job.resume(changes))

    def delete(self) -> None:
        """Remove a finished job and its files."""
        finish(self._job.delete())

    def _run(self, call: Coroutine[Any, Any, Any]) -> Self:
        try:
            finish(call)
        finally:
            vars(self).update(self._job)
        return self


def _blocking(job: AsyncJob) -> Job:
    blocking = Job(**dict(job))
    blocking._job = job
    return blocking


class _NeverSuspends(AsyncClient):
    _io = BlockingIo


class Client:
    """A connection to the service.

    `url` and `token` default to `SKERRY_URL` and `SKERRY_TOKEN`, then to those of a local
    `skerry serve`. A job's `events()` and `wait()` outlast an outage of `reconnect_s` seconds.
    """

    def __init__(
        self, url: str | None = None, token: str | None = None, *, reconnect_s: float = RECONNECT_S
    ) -> None:
        self._client = _NeverSuspends(url, token, reconnect_s=reconnect_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        finish(self._client.close())

    def submit(
        self, spec: SpecLike, *, idempotency_key: str | None = None, upload: bool = True
    ) -> Job:
        """Upload the spec's local files and queue the job. Raises `SpecError`.

        The same `idempotency_key` gives the same job. Without `upload`, paths are the cluster's.
        """
        call = self._client.submit(spec, idempotency_key=idempotency_key, upload=upload)
        return _blocking(finish(call))

    def plan(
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
        call = self._client.plan(spec, cluster=cluster, link=link, rehearse=rehearse, upload=upload)
        return finish(call)

    def preview(
        self, spec: SpecLike, *, samples: int = SAMPLES, upload: bool = True
    ) -> DataPreview:
        """The first samples of each source, with their targets marked. Nothing trains."""
        return finish(self._client.preview(spec, samples=samples, upload=upload))

    def job(self, job_id: str) -> Job:
        return _blocking(finish(self._client.job(job_id)))

    def jobs(self, state: str | None = None, limit: int | None = None) -> list[Job]:
        """Newest first."""
        return [_blocking(job) for job in finish(self._client.jobs(state, limit))]

    def cluster(self) -> ClusterInfo:
        """Blocks, nodes, devices, and what is free."""
        return finish(self._client.cluster())

    def doctor(self) -> Diagnosis:
        """Check the cluster's versions, storage, interfaces and links."""
        return finish(self._client.doctor())

    def create_token(
        self,
        name: str,
        *,
        admin: bool = False,
        viewer: bool = False,
        max_priority: int | None = None,
    ) -> NewToken:
        """For admins. The result's `token` cannot be had again."""
        return finish(
            self._client.create_token(name, admin=admin, viewer=viewer, max_priority=max_priority)
        )

    def tokens(self) -> list[TokenInfo]:
        """For admins."""
        return finish(self._client.tokens())

    def revoke_token(self, name: str) -> TokenInfo:
        """For admins. The token's jobs go on."""
        return finish(self._client.revoke_token(name))
