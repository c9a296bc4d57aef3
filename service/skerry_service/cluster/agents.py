"""The service's agent on each node, and the tasks that run there without a device."""

import pkgutil
import threading
import time
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from skerry.faults import SpecError
from skerry_service.cluster import gcs
from skerry_service.cluster.logs import logs_folder
from skerry_service.cluster.reports import ClusterError

ANSWER_S = 20.0
RETIRE_S = 300.0
"""On an autoscaling cluster, an agent that has been idle so long leaves, and frees its node."""


@cache
def actor_class(name: str) -> Any:
    return ray.remote(pkgutil.resolve_name(f"skerry_worker.actors.{name.lower()}:{name}"))


class Agents:
    def __init__(self, tasks: str, storage: str) -> None:
        self.version = metadata.version("skerry")
        self._tasks = tasks
        self._storage = storage
        self._asked: dict[str, tuple[Any, float]] = {}
        self._hardware: dict[str, dict[str, Any]] = {}
        self._running: dict[Any, str | None] = {}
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
                num_cpus=0,
                max_restarts=-1,  # supervisors keep its handle
                max_task_retries=-1,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
            )
            return options.remote(self._tasks, RETIRE_S if gcs.autoscaling() else None)

    def hardware(self, nodes: list[gcs.RayNode]) -> dict[str, dict[str, Any]]:
        """What agents have said of their nodes. Only a node that has just joined is waited for."""
        with self._lock:
            for node in nodes:
                if node.id not in self._asked:
                    answer = self.on(node.id).hardware.remote()
                    # A GPU's memory decides what fits, so plans should not be made without it.
                    self._asked[node.id] = answer, time.monotonic() + (8 if node.gpus else 0)
            open_questions = {n.id: self._asked[n.id] for n in nodes if n.id not in self._hardware}
        for node_id, (answer, deadline) in open_questions.items():
            if ray.wait([answer], timeout=max(0, deadline - time.monotonic()))[0]:
                try:
                    self._hardware[node_id] = ray.get(answer, timeout=ANSWER_S)
                except RayError:
                    self._hardware[node_id] = {}  # the preflight says why
        return self._hardware

    def dismiss(self) -> None:
        with self._lock:
            self.dismissed = True
            for name in ray.util.list_named_actors():
                if name.startswith("agent "):
                    with suppress(ValueError):
                        ray.kill(ray.get_actor(name))

    def run(self, task: str, spec: dict[str, Any], job_id: str | None, timeout: float) -> Any:
        """Runs `probe` or `prepare`. With `job_id`, what it prints goes to that job's logs."""
        node, agent = self._pick()
        request = {"spec": spec, "storage": self._storage}
        logs = job_id and logs_folder(self._storage, job_id)
        once = agent.run.options(max_task_retries=0)  # the task may be what killed the agent
        call = once.remote(f"{self._tasks}:{task}", request, timeout, logs)
        self._running[call] = job_id
        try:
            outcome = ray.get(call, timeout=timeout + ANSWER_S)
        finally:
            del self._running[call]
        if not (failure := outcome.get("failure")):
            return outcome["result"]
        if failure["kind"] == "input":
            raise SpecError.at(failure["field"], failure["message"])
        field, what = ("model", "the model") if task == "probe" else ("data", "the data")
        message = f"reading {what} failed on {node.address}: {failure['message']}"
        raise SpecError.at(field, message)

    def cancel(self, job_id: str) -> None:
        for call, owner in list(self._running.items()):
            if owner == job_id:
                ray.cancel(call)

    def _pick(self) -> tuple[gcs.RayNode, Any]:
        """The least busy worker that answers. A cluster scaled to zero has only its head."""
        free = gcs.free_resources()
        nodes = gcs.workers() or gcs.live_nodes()
        nodes.sort(key=lambda node: -free.get(node.id, {}).get("CPU", 0))
        calls = {
            agent.fork_server.remote(): (node, agent)
            for node, agent in ((node, self.on(node.id)) for node in nodes[:32])
        }
        deadline = time.monotonic() + ANSWER_S
        ray.wait(list(calls)[:1], timeout=0.2)
        cause = f"no answer in {ANSWER_S:g} s"
        while calls and ray.wait(list(calls), timeout=max(0, deadline - time.monotonic()))[0]:
            answered = ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]
            for call in [call for call in calls if call in answered]:
                choice = calls.pop(call)
                try:
                    ray.get(call, timeout=1)
                except RayError as error:
                    cause = str(error).strip().rpartition("\n")[2]
                else:
                    return choice
        addresses = ", ".join(node.address for node in nodes[:8])
        raise ClusterError(f"No worker node is usable ({addresses}): {cause}. Run skerry doctor.")
