"""The service's agent on each node, and the tasks that run there without a device."""

import pkgutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from skerry.faults import SpecError
from skerry_service.cluster import gcs
from skerry_service.cluster.logs import logs_folder
from skerry_service.cluster.reports import ClusterError, StorageUnusable

ANSWER_S = 20.0
LATECOMERS_S = 3.0
GLANCE_S = 0.25
MOST_NODES = 32
RETIRE_S = 300.0
"""On an autoscaling cluster, an agent that has been idle so long leaves, and frees its node."""


@cache
def actor_class(name: str) -> Any:
    return ray.remote(pkgutil.resolve_name(f"skerry_worker.node.actors.{name.lower()}:{name}"))


class Site(NamedTuple):
    """A node whose agent has just answered."""

    address: str
    agent: Any
    idle_cores: int


@dataclass(eq=False)
class Errand:
    """Tasks for one spec, which stop together. What they print goes to the job's logs."""

    agents: "Agents"
    spec: dict[str, Any]
    job_id: str | None
    timeout: float
    """For each task."""
    common: dict[str, Any] = field(default_factory=dict)
    """Joins the request of each task."""
    stopped: threading.Event = field(default_factory=threading.Event)

    def check(self) -> None:
        if self.stopped.is_set():
            raise ClusterError("The task was cancelled.")

    def run(
        self,
        task: str,
        request: dict[str, Any],
        site: Site | None = None,
        on_progress: Callable[[dict[str, Any]], None] | None = None,
    ) -> Any:
        """Runs a function of the tasks' module, by default on the least busy node."""
        site, storage = site or self.agents.usable(enough=1)[0], self.agents.storage
        request = self.common | request | {"spec": self.spec, "storage": storage}
        logs, name = self.job_id and logs_folder(storage, self.job_id), uuid.uuid4().hex
        self.check()
        once = site.agent.run.options(max_task_retries=0)  # the task may be what killed the agent
        call = once.remote(f"{self.agents.tasks}:{task}", request, self.timeout, logs, name)
        deadline, asked = time.monotonic() + self.timeout + ANSWER_S, None
        while not ray.wait([call], timeout=GLANCE_S)[0]:
            if self.stopped.is_set() or time.monotonic() > deadline:
                ray.cancel(call)
                self.check()
                raise ClusterError(f"{site.address} did not answer `{task}` in {self.timeout:g} s.")
            if on_progress and (asked is None or ray.wait([asked], timeout=0)[0]):
                if asked is not None and (event := ray.get(asked, timeout=ANSWER_S)):
                    on_progress(event)
                asked = site.agent.progress.remote(name)
        outcome = ray.get(call, timeout=1)
        if not (failure := outcome.get("failure")):
            return outcome["result"]
        if failure["kind"] == "input":
            raise SpecError.at(failure["field"], failure["message"])
        if failure["kind"] == "storage":
            raise StorageUnusable(f"{site.address} cannot use the storage: {failure['message']}.")
        what = "model" if task in ("pin", "probe") else "data"
        raise SpecError.at(
            what, f"reading the {what} failed on {site.address}: {failure['message']}"
        )


class Agents:
    def __init__(self, tasks: str, storage: str) -> None:
        self.version = metadata.version("skerry")
        self.tasks = tasks
        self.storage = storage
        self._asked: dict[str, tuple[Any, float]] = {}
        self._retries: dict[str, float] = {}
        self._hardware: dict[str, dict[str, Any]] = {}
        self._errands: set[Errand] = set()
        self._lock = threading.RLock()
        self.dismissed = False

    def on(self, node_id: str) -> Any:
        """The node's agent, started if there is none."""
        name = f"agent {self.version} {node_id}"
        with suppress(ValueError):
            return ray.get_actor(name)
        with self._lock:
            if self.dismissed:
                raise ClusterError("The service is stopping.")
            options = actor_class("Agent").options(
                name=name,
                get_if_exists=True,
                lifetime="detached",
                enable_task_events=False,
                num_cpus=0,
                max_restarts=-1,  # supervisors keep its handle
                max_task_retries=-1,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
            )
            return options.remote(self.tasks, RETIRE_S if gcs.autoscaling() else None, self.storage)

    def hardware(self, nodes: list[gcs.RayNode]) -> dict[str, dict[str, Any]]:
        """What agents have said of their nodes. Only a node that has just joined is waited for."""
        with self._lock:
            now = time.monotonic()
            for node in nodes:
                if node.id not in self._asked and now >= self._retries.get(node.id, now):
                    answer = self.on(node.id).hardware.remote()
                    # A GPU's memory decides what fits, so plans should not be made without it.
                    self._asked[node.id] = answer, now + (8 if node.gpus else 0)
            unanswered = ({node.id for node in nodes} & self._asked.keys()) - self._hardware.keys()
            open_questions = {node_id: self._asked[node_id] for node_id in unanswered}
        for node_id, (answer, deadline) in open_questions.items():
            if ray.wait([answer], timeout=max(0, deadline - time.monotonic()))[0]:
                try:
                    self._hardware[node_id] = ray.get(answer, timeout=ANSWER_S)
                except RayError:
                    self._ask_later(node_id)  # the preflight says why
        return self._hardware

    def _ask_later(self, node_id: str) -> None:
        with self._lock:
            self._asked.pop(node_id, None)
            self._retries[node_id] = time.monotonic() + ANSWER_S

    def dismiss(self) -> None:
        with self._lock:
            self.dismissed = True
            for name in ray.util.list_named_actors():
                if name.startswith("agent "):
                    with suppress(ValueError):
                        ray.kill(ray.get_actor(name))

    @contextmanager
    def errand(self, spec: dict[str, Any], job_id: str | None, timeout: float) -> Iterator[Errand]:
        self._errands.add(errand := Errand(self, spec, job_id, timeout))
        try:
            yield errand
        finally:
            self._errands.remove(errand)

    def run(
        self, task: str, spec: Any, request: dict[str, Any], job_id: str | None, timeout: float
    ) -> Any:
        """An errand of one task."""
        with self.errand(spec, job_id, timeout) as errand:
            return errand.run(task, request)

    def cancel(self, job_id: str) -> None:
        for errand in list(self._errands):
            if errand.job_id == job_id:
                errand.stopped.set()

    def usable(self, enough: int | None = None) -> list[Site]:
        """Workers that answer, the least busy first. A cluster scaled to zero has only its head."""
        free = gcs.free_resources()
        nodes = gcs.workers() or gcs.live_nodes()
        idle = {node.id: int(free.get(node.id, {}).get("CPU", 0)) for node in nodes}
        nodes = sorted(nodes, key=lambda node: -idle[node.id])[:MOST_NODES]
        calls = {
            agent.cores.remote(): (node, agent)
            for node, agent in ((node, self.on(node.id)) for node in nodes)
        }
        deadline = time.monotonic() + ANSWER_S
        favoured = list(calls)[:enough]
        ray.wait(favoured, num_returns=len(favoured), timeout=0.2 if enough else LATECOMERS_S)
        cause, sites = f"no answer in {ANSWER_S:g} s", []
        while calls and ray.wait(list(calls), timeout=max(0, deadline - time.monotonic()))[0]:
            answered = ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]
            for call in [call for call in calls if call in answered]:
                node, agent = calls.pop(call)
                try:
                    cores = ray.get(call, timeout=1)
                except RayError as error:
                    cause = str(error).strip().rpartition("\n")[2]
                else:  # Skerry's own Ray can have more slots than cores
                    sites.append(Site(node.address, agent, min(cores, idle[node.id])))
            if sites:
                return sites
        addresses = ", ".join(node.address for node in nodes[:8])
        raise ClusterError(f"No worker node is usable ({addresses}): {cause}. Run skerry doctor.")
