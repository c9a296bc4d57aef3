"""The service's agent on each node, and the tasks that run there without a device."""

import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from skerry.builds import installed_build, require_build
from skerry.faults import SpecError
from skerry.messages.child import Finished, Progress, Sealed
from skerry.messages.nodes import Hardware
from skerry.messages.tasks import Convert, Pin, Probe, Task
from skerry_service.background import in_background
from skerry_service.cluster import gcs
from skerry_service.cluster.exclusions import Exclusions
from skerry_service.cluster.logs import logs_folder
from skerry_service.cluster.reports import ClusterError, StorageUnusable
from skerry_service.job_folder import LAYOUT_FILE
from skerry_worker.node.actors.agent import Agent
from skerry_worker.node.actors.handles import Handle, Pending, get, is_ready, launcher, named
from skerry_worker.node.preflight.sites import cause_of

R = TypeVar("R")

ANY_AGENT = r"agent .*[0-9a-f]{56}"
"""It ends with a node's id. The actors of a job that is named "agent ..." do not."""
ANSWER_S = 20.0
LATECOMERS_S = 3.0
GLANCE_S = 0.25
MOST_NODES = 32
RETRY_S = 10.0
"""Between looks at a node that has another Skerry."""
SPARE_NODES = 2
"""Of an idle autoscaling cluster, those that run tasks. One may be broken."""
RETIRE_S = 20.0
"""On an autoscaling cluster, an agent that has been idle so long leaves, and frees its node."""

# Each in a new process, which imports what is installed now.
_BUILD_CHECK = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(require_build)


class UsableNode(NamedTuple):
    """Its agent has just answered."""

    address: str
    agent: Handle[Agent]
    idle_cores: int


@dataclass(eq=False)
class TaskRunner:
    """Runs tasks that stop together. What they print goes to the job's logs."""

    agents: "Agents"
    job_id: str | None
    timeout: float
    """For each task."""
    stopped: threading.Event = field(default_factory=threading.Event)

    def check(self) -> None:
        if self.stopped.is_set():
            raise ClusterError("The task was cancelled.")

    def run(
        self,
        task: Task[R],
        node: UsableNode | None = None,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> R:
        """By default on the least busy node."""
        node, name = node or self.agents.usable(enough=1)[0], uuid.uuid4().hex
        logs = self.job_id and logs_folder(self.agents.storage, self.job_id)
        self.check()
        # Only once, since the task may be what killed the agent.
        call = node.agent.once().call(Agent.run, Sealed(task), self.timeout, logs, name)
        deadline = time.monotonic() + self.timeout + ANSWER_S
        asked: Pending[Progress | None] | None = None
        while not is_ready(call, GLANCE_S):
            if self.stopped.is_set() or time.monotonic() > deadline:
                ray.cancel(call)
                self.check()
                raise ClusterError(f"{node.address} did not finish a task in {self.timeout:g} s.")
            if on_progress and (asked is None or is_ready(asked, 0)):
                if asked is not None and (progress := get(asked, ANSWER_S)):
                    on_progress(progress)
                asked = node.agent.call(Agent.progress, name)
        if isinstance(outcome := get(call, 1), Finished):
            return outcome.result.open()
        if outcome.kind == "input":
            raise SpecError.at(outcome.field or "", outcome.message)
        if outcome.kind == "storage":
            raise StorageUnusable(f"{node.address} cannot use the storage: {outcome.message}.")
        what = "model" if isinstance(task, Pin | Probe | Convert) else "data"
        raise SpecError.at(what, f"reading the {what} failed on {node.address}: {outcome.message}")


class Agents:
    def __init__(self, tasks: str, storage: str) -> None:
        self.version = installed_build()
        self.exclusions = Exclusions()
        self.tasks = tasks
        self.storage = storage
        self._asked: dict[str, tuple[Pending[Hardware], float]] = {}
        self._retries: dict[str, float] = {}
        self._hardware: dict[str, Hardware] = {}
        self._runners: set[TaskRunner] = set()
        self._lock = threading.RLock()
        self.dismissed = False

    def on(self, node_id: str) -> Handle[Agent]:
        """The node's agent, started if there is none."""
        name = self._name(node_id)
        with suppress(ValueError):
            return Handle(ray.get_actor(name))
        with self._lock:
            if self.dismissed:
                raise ClusterError("The service is stopping.")
            start = launcher(
                Agent,
                name=name,
                get_if_exists=True,
                lifetime="detached",
                num_cpus=0,
                max_restarts=-1,  # supervisors keep its handle
                max_task_retries=-1,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
            )
            retire_s = RETIRE_S if gcs.autoscaling() else None
            return start(self.tasks, retire_s, self.storage, self.version)

    def hardware(self, nodes: list[gcs.RayNode]) -> dict[str, Hardware]:
        """What agents have said of their nodes. Only a node that has just joined is waited for."""
        with self._lock:
            now = time.monotonic()
            for node in nodes:
                if node.id not in self._asked and now >= self._retries.get(node.id, now):
                    answer = self.on(node.id).once().call(Agent.hardware)
                    # A GPU's memory decides what fits, so plans should not be made without it.
                    self._asked[node.id] = answer, now + (8 if node.gpus else 0)
            unanswered = ({node.id for node in nodes} & self._asked.keys()) - self._hardware.keys()
            open_questions = {node_id: self._asked[node_id] for node_id in unanswered}
        for node_id, (answer, deadline) in open_questions.items():
            if is_ready(answer, max(0, deadline - time.monotonic())):
                try:
                    self._hardware[node_id] = get(answer, ANSWER_S)
                except RayError:
                    with self._lock:
                        if self._asked.pop(node_id, None):
                            self._retries[node_id] = float("inf")
                            in_background(
                                f"build of {node_id}", partial(self._await_build, node_id)
                            )
        return self._hardware

    def mismatch(self, node_id: str) -> str | None:
        """Why the node cannot run this build, if that is so.

        A plain task asks, since an actor whose class is missing crashes without saying why.
        """
        there = NodeAffinitySchedulingStrategy(node_id, soft=False)
        try:
            get(_BUILD_CHECK.options(scheduling_strategy=there).remote(self.version), ANSWER_S)
        except RayTaskError as error:
            cause = (
                cause_of(error).partition("SkerryError: ")[2] or "it has another Skerry, or none"
            )
            return f"The server has Skerry {self.version}, and {cause}. Install the same there."
        except RayError:  # the preflight will say more
            pass
        return None

    def _await_build(self, node_id: str) -> None:
        """For a node whose agent has failed. It is out of service while its build is another."""
        try:
            while not self.dismissed and (reason := self.mismatch(node_id)):
                self.exclusions.foreign[node_id] = reason
                for agent in named(re.escape(self._name(node_id))).values():
                    agent.kill()  # or Ray starts it again and again
                time.sleep(RETRY_S)
        finally:
            is_upgraded = self.exclusions.foreign.pop(node_id, None)
            self._retries[node_id] = time.monotonic() + (0 if is_upgraded else RETRY_S)

    def dismiss(self) -> None:
        with self._lock:
            self.dismissed = True
            for agent in named(ANY_AGENT).values():
                agent.kill()

    def dismiss_other_builds(self) -> None:
        """Ray ends their fork servers with them, and so any ranks that have yet to save."""
        for name, agent in named(ANY_AGENT).items():
            if not name.startswith(self._name("")):
                agent.kill()

    def _name(self, node_id: str) -> str:
        return f"agent {self.version} {node_id}"

    @contextmanager
    def runner(self, job_id: str | None, timeout: float) -> Iterator[TaskRunner]:
        self._runners.add(runner := TaskRunner(self, job_id, timeout))
        try:
            yield runner
        finally:
            self._runners.remove(runner)

    def run(self, task: Task[R], job_id: str | None, timeout: float) -> R:
        with self.runner(job_id, timeout) as runner:
            return runner.run(task)

    def cancel(self, job_id: str) -> None:
        for runner in list(self._runners):
            if runner.job_id == job_id:
                runner.stopped.set()

    def _for_tasks(self) -> list[gcs.RayNode]:
        """Drained nodes are the last resort, so that jobs can be submitted while all are."""
        nodes = gcs.workers() or gcs.live_nodes()
        out, foreign = self.exclusions.among(nodes), self.exclusions.foreign
        able = [node for node in nodes if node.id not in foreign]
        drained = [node for node in able if node.id in out and out[node.id].kind == "drained"]
        staying = [node for node in able if node.id in out and out[node.id].kind != "leaving"]
        if chosen := [node for node in able if node.id not in out] or drained or staying:
            return chosen
        raise ClusterError(f"No worker node is usable. {next(iter(out.values()), '')}")

    def usable(self, enough: int | None = None) -> list[UsableNode]:
        """Workers that answer, the least busy first. A cluster scaled to zero has only its head."""
        free = gcs.free_resources()
        nodes = self._for_tasks()
        idle = {node.id: int(free.get(node.id, {}).get("CPU", 0)) for node in nodes}
        nodes = sorted(nodes, key=lambda node: -idle[node.id])[:MOST_NODES]
        if gcs.autoscaling():  # an agent on each idle node would keep them all up
            left = {node.id: idle[node.id] + free.get(node.id, {}).get("GPU", 0) for node in nodes}
            used = [node for node in nodes if left[node.id] < node.cpus + node.gpus]
            nodes = used or sorted(nodes, key=lambda node: node.id)[:SPARE_NODES]
        calls = {
            agent.call(Agent.cores): (node, agent)
            for node, agent in ((node, self.on(node.id)) for node in nodes)
        }
        deadline = time.monotonic() + ANSWER_S
        favoured = list(calls)[:enough]
        ray.wait(favoured, num_returns=len(favoured), timeout=0.2 if enough else LATECOMERS_S)
        cause, without_storage = f"no answer in {ANSWER_S:g} s", list[UsableNode]()
        while calls and ray.wait(list(calls), timeout=max(0, deadline - time.monotonic()))[0]:
            answered = ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]
            usable = []
            for call in [call for call in calls if call in answered]:
                node, agent = calls.pop(call)
                try:
                    cores = get(call, 1)
                except RayError as error:
                    cause = cause_of(error)
                else:  # Skerry's own Ray can have more slots than cores
                    usable.append(UsableNode(node.address, agent, min(cores, idle[node.id])))
            if sound := self._with_storage(usable, enough) if len(nodes) > 1 else usable:
                return sound
            without_storage += usable
        if without_storage:  # the task will say what is wrong
            return without_storage
        addresses = ", ".join(node.address for node in nodes[:8])
        raise ClusterError(f"No worker node is usable ({addresses}): {cause}. Run skerry doctor.")

    def _with_storage(self, nodes: list[UsableNode], enough: int | None) -> list[UsableNode]:
        """A node that has lost the storage would fail a task, or write where no other reads."""
        known = f"{self.storage}/{LAYOUT_FILE}"
        for group in (nodes[:enough], nodes[enough or len(nodes) :]):
            calls = [(node, node.agent.call(Agent.facts, known)) for node in group]
            sound = []
            for node, call in calls:
                with suppress(RayError):
                    sound += [node] * (not get(call, ANSWER_S).storage_fault)
            if sound:
                return sound
        return []
