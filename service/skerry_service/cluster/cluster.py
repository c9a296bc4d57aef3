"""The service's handle on Ray. Calls block, have timeouts, and may come from any thread."""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from skerry.cluster import Check, ClusterInfo, Diagnosis, NodeGroup, OutOfService
from skerry.messages.child import Progress
from skerry.messages.course import Course
from skerry.messages.dataset import Dataset
from skerry.messages.reports import Cause, Reports
from skerry.messages.shape import ModelShape
from skerry.messages.tasks import (
    Bounds,
    Convert,
    Launch,
    Pin,
    Prepare,
    Preview,
    Probe,
    Rehearse,
    Reported,
    Task,
    Train,
)
from skerry.plan import Plan
from skerry.preview import DataPreview
from skerry.rules.restarts import Restarts
from skerry.spec import JobSpec
from skerry.spec.paths import is_hub_id
from skerry_service.background import in_background
from skerry_service.cluster.channel import Channel
from skerry_service.cluster.demand import Demand
from skerry_service.cluster.head import CALM, QUIET, Head, credentials
from skerry_service.cluster.links import Links, overriding_url
from skerry_service.cluster.reports import ClusterError, Outcome
from skerry_service.job_folder import job_folder
from skerry_service.planning import Speeds

if TYPE_CHECKING:
    from skerry_service.cluster.driver import Driver

R = TypeVar("R")

TASKS = "skerry_worker.tasks"
"""The module whose `run` does the workers' tasks."""

CALL_S = 30.0
HEAD_S = 0.5
RECONNECT_S = 2.0
EXAMINE_S = 300.0
PROBE_S = 300.0
PREPARE_S = 24 * 3600.0
PROGRESS_S = 2.0
SHAPE_S = 60.0
"""How long a shape stands whose folder may have changed since."""

log = logging.getLogger(__name__)


class Cluster:
    def __init__(
        self,
        address: str,
        storage: str,
        home: Path,
        identity: str,
        tasks: str,
        head: Head | None = None,
    ) -> None:
        """`identity` is the Ray namespace, which keeps services on one cluster apart."""
        self._head = head
        self._folder = _folder(home)
        self._address = address
        self._storage = storage.rstrip("/")
        self._arguments = (identity, self._storage, tasks)
        self._shapes: dict[str, tuple[ModelShape, float]] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._refusal, self._refused_until = "", 0.0
        self._aside: list[OutOfService] = []
        self.links = Links()
        self.bounds: Bounds | None = None
        self.node_groups: list[NodeGroup] = []
        (self._folder / "driver.log").unlink(missing_ok=True)
        self._channel = self._connect()

    @classmethod
    def start(
        cls,
        home: Path,
        slots: int,
        storage: str,
        *,
        identity: str = "skerry",
        tied: bool = False,
        tasks: str = TASKS,
    ) -> Self:
        """Runs Skerry's own Ray. Unless `tied`, it outlives a killed server, for the next one."""
        overriding_url()  # a bad one is refused before Ray starts
        owner = _folder(home) / "identity"
        if head := Head.find(_folder(home)):
            if owner.exists() and owner.read_text() != identity:
                raise ClusterError(
                    f"A server with another database left its Ray running in {home}, perhaps with "
                    f"jobs. Give the same --database as then, or end that Ray: kill {head.pid}"
                )
            with suppress(ClusterError):
                cluster = cls(head.address, storage, home, identity, tasks, head)
                if cluster.supervised():
                    if head.slots != slots:
                        log.warning("Jobs are running, so Ray keeps its %d slots.", head.slots)
                    return cluster._reviving(slots, tied)
                cluster.close()  # it has the old server's slots, environment and code
            head.stop()
        owner.write_text(identity)
        head = Head.start(_folder(home), slots, tied=tied, tasks=tasks)
        try:
            return cls(head.address, storage, home, identity, tasks, head)._reviving(slots, tied)
        except BaseException:
            head.stop()
            raise

    @classmethod
    def join(
        cls, address: str, storage: str, home: Path, *, identity: str = "skerry", tasks: str = TASKS
    ) -> Self:
        if address != "auto" and ("://" in address or not address.rpartition(":")[2].isdigit()):
            raise ClusterError(f"{address!r} is not a Ray address. Give the head's HOST:PORT.")
        overriding_url()
        try:
            return cls(address, storage, home, identity, tasks)
        except ClusterError as error:
            raise ClusterError(
                f"Cannot join Ray at {address}: {str(error).rstrip('.')}. Check the address and "
                "RAY_AUTH_TOKEN, and that this machine is one of the cluster's nodes."
            ) from None

    def close(self) -> None:
        """Stops Skerry's own Ray. On a joined cluster, running jobs go on."""
        self._closed.set()
        if not self._head:
            with suppress(ClusterError):
                self._channel.driver(5).leave()
        with self._lock:
            self._channel.close()
        if self._head:
            self._head.stop()

    def info(self) -> ClusterInfo:
        """Counts the nodes that answer, and each `launch` and `release` that has returned."""
        info = self._driver().nodes.info()
        if groups := self.node_groups:
            info.autoscaling, info.node_groups = True, groups
            info.gpus_on_demand = any(group.gpu_name for group in groups)
        return info

    def demand(self, demand: Demand) -> set[str]:
        """Replaces the last one. Returns the jobs whose devices the autoscaler has refused."""
        return self._driver().autoscaler.ask(demand)

    def set_aside(self, entries: list[OutOfService]) -> None:
        """From now on no launch takes these nodes. It replaces the last such list."""
        self._aside = entries
        with suppress(ClusterError):  # the next driver is told as it connects
            self._driver().agents.exclusions.set_aside(entries)

    def speeds(self, device: str = "auto") -> Speeds:
        """Measured at the first call, and again when the nodes have changed."""
        return self._driver(EXAMINE_S).diagnostics.speeds(device)

    def doctor(self) -> Diagnosis:
        return self._driver(EXAMINE_S).diagnostics.doctor()

    def examine(self, spec: JobSpec, plan: Plan) -> list[Check]:
        """The faults that a start with this plan would find. It leaves the nodes warm for one."""
        return self._driver(EXAMINE_S).diagnostics.examine(spec, plan)

    def culprits(self, socket_ifname: str | None = None) -> dict[str, Check]:
        """By address, the nodes that fail a check which others pass, with this setting of a job."""
        return self._driver(EXAMINE_S).diagnostics.culprits(socket_ifname)

    def pin(self, spec: JobSpec) -> JobSpec:
        """With the commit of each Hub repository that it names. Workers have the Hub's token."""
        adapter = spec.lora.adapter if spec.lora else None
        if not any(map(is_hub_id, (spec.model.name, spec.model.tokenizer, adapter))):
            return spec
        return self._run(Pin(spec=spec, storage=self._storage, bounds=self.bounds))

    def probe(self, spec: JobSpec, job_id: str | None = None) -> ModelShape:
        """Raises `SpecError`. With `job_id`, output goes to its logs, and `release` ends it."""
        key, now = spec.model_dump_json(include={"model", "lora", "objective"}), time.monotonic()
        shape, expiry = self._shapes.get(key, (None, 0.0))
        if shape is None or expiry < now:
            shape = self._run(Probe(spec=spec, storage=self._storage, bounds=self.bounds), job_id)
            if len(self._shapes) >= 1000:
                self._shapes.clear()
            name = spec.model.name
            fixed = name is None or name.startswith("upload://") or spec.model.revision
            if (lora := spec.lora) and lora.adapter:
                fixed = fixed and (lora.adapter.startswith("upload://") or lora.adapter_revision)
            self._shapes[key] = shape, float("inf") if fixed else time.monotonic() + SHAPE_S
        return shape

    def prepare(
        self,
        spec: JobSpec,
        job_id: str | None = None,
        progress: Callable[[Progress], None] = lambda progress: None,
    ) -> Dataset:
        """Tokenizes the data, and tells `progress` now and then. Otherwise like `probe`."""
        task = Prepare(spec=spec, storage=self._storage, bounds=self.bounds)
        call = partial(self._driver(PREPARE_S + CALL_S).tokenizing.prepare, task, job_id, PREPARE_S)
        dataset = in_background(f"tokenize {job_id}", call)
        while not wait([dataset], PROGRESS_S).done:
            with suppress(ClusterError):
                if so_far := self._driver().tokenizing.progress(job_id):
                    progress(so_far)
        return dataset.result()

    def preview(self, spec: JobSpec, samples: int) -> DataPreview:
        """Reads the start of each source on a worker. Raises `SpecError`."""
        return self._run(
            Preview(spec=spec, storage=self._storage, bounds=self.bounds, samples=samples)
        )

    def rehearse(self, spec: JobSpec, plan: Plan) -> int:
        """The most bytes that tensors would take on a GPU. It runs on a worker's CPU."""
        return self._run(Rehearse(spec=spec, storage=self._storage, bounds=self.bounds, plan=plan))

    def convert(self, task: Convert) -> None:
        """On a worker's CPU, however long it takes. Raises `SpecError`."""
        self._driver(PREPARE_S + CALL_S).agents.run(task, None, PREPARE_S)

    def launch(
        self,
        job_id: str,
        name: str,
        attempt: int,
        spec: JobSpec,
        plan: Plan,
        dataset: Dataset,
        restarts: Restarts,
        reported: Reported,
        cause: Cause | None = None,
        course: Course | None = None,
    ) -> None:
        """Reserves the plan's devices and starts a supervisor. Raises `DevicesTaken`."""
        task = Train(
            spec=spec,
            storage=self._storage,
            bounds=self.bounds,
            plan=plan,
            dataset=dataset,
            checkpoints=job_folder(self._storage, job_id, "checkpoints"),
            output=job_folder(self._storage, job_id, "model"),
            attempt=attempt,
            reported=reported,
            course=course or Course(),
        )
        self._driver().jobs.launch(Launch(job_id, name, task, restarts, cause))
        self.links.listed.add(job_id)

    def poll(self, job_id: str, after: int, timeout: float) -> Reports:
        """Acknowledges events up to `after`, and waits for later ones. Raises `SupervisorLost`."""
        return self._driver(timeout + CALL_S).jobs.poll(job_id, after, timeout)

    def pause(self, job_id: str) -> None:
        """Returns at once. The job ends as `paused`, unless it succeeds or fails first."""
        self._driver().jobs.pause(job_id)

    def release(self, job_id: str, outcome: Outcome | None = None) -> None:
        """Writes the last logs and frees all that the job holds, whatever state it is in."""
        self._driver().jobs.release(job_id, outcome)

    def supervised(self) -> list[str]:
        """This service's jobs that were launched and not released."""
        return self._driver().jobs.supervised()

    def _run(self, task: Task[R], job_id: str | None = None) -> R:
        return self._driver(PROBE_S + 2 * CALL_S).agents.run(task, job_id, PROBE_S)

    def _driver(self, timeout: float = CALL_S) -> "Driver":
        with self._lock:
            if self._closed.is_set():
                raise ClusterError("The connection to Ray is closed.")
            if self._head and not self._head.is_alive():
                raise ClusterError("Ray's head has died, and is being started again.")
            if not self._channel.open:
                self._reconnect()
        return self._channel.driver(timeout)

    def _reconnect(self) -> None:
        """Callers that have waited behind a failed try share its result."""
        if time.monotonic() < self._refused_until:
            raise ClusterError(self._refusal)
        try:
            self._channel = self._connect()
        except ClusterError as error:
            self._refusal, self._refused_until = str(error), time.monotonic() + RECONNECT_S
            raise

    def _reviving(self, slots: int, tied: bool) -> Self:
        """From now on, starts another head whenever this one dies."""

        def watch() -> None:
            while not self._closed.wait(HEAD_S):
                if self._head:
                    self._head.wait()
                with self._lock:
                    if not self._head or self._head.is_alive() or self._closed.is_set():
                        continue
                    log.warning("Ray's head has died. Starting another.")
                    self._channel.close()  # its calls would wait for the old head
                    self._head.stop()
                    try:
                        self._head = Head.start(self._folder, slots, tied=tied)
                        self._address = self._head.address
                        self._channel = self._connect()
                    except (ClusterError, OSError) as error:
                        log.error("%s", error)

        threading.Thread(target=watch, name="ray-head", daemon=True).start()
        return self

    def _connect(self) -> Channel:
        environment = dict(os.environ) | QUIET
        if self._head:
            environment = CALM | environment | credentials(self._head.token)
        channel = Channel(environment, self._folder / "driver.log")
        try:
            channel.driver(CALL_S if self._head else 20).connect(self._address, *self._arguments)
            channel.driver(CALL_S).agents.exclusions.set_aside(self._aside)
            self.links = channel.driver(CALL_S).jobs.links()
        except BaseException:
            channel.close()
            raise
        return channel


def _folder(home: Path) -> Path:
    folder = home.absolute() / "ray"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds Ray's token
    return folder
