"""A job's place in Ray: a placement group and a supervisor, both named and detached."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import ActorDiedError, ActorUnschedulableError, RayError

from skerry.job import Worker
from skerry.storage import names
from skerry_service.cluster import gcs
from skerry_service.cluster.agents import Agents, actor_class
from skerry_service.cluster.dashboard_rows import Listing
from skerry_service.cluster.links import Links
from skerry_service.cluster.logs import logs_folder
from skerry_service.cluster.marker import place_marker, remove_marker
from skerry_service.cluster.node_monitor import NodeMonitor
from skerry_service.cluster.nodes import RESOURCE
from skerry_service.cluster.reports import DevicesTaken, Outcome, Report, SupervisorLost

RESERVE_S = 2.0
LATE_S = 2.0
FROZEN_S = 16.0
STOP_S = 4.0
FREE_S = 3.0


class Jobs:
    def __init__(
        self, agents: Agents, monitor: NodeMonitor, service: str, storage: str, tasks: str
    ) -> None:
        self._agents = agents
        self._monitor = monitor
        self._storage = storage
        self._tasks = tasks
        # Written before anything is reserved and removed last, so that nothing can be orphaned.
        self._titles = gcs.Table(f"{service}-jobs")
        self.listing = Listing()
        self._supervisors: dict[str, Any] = {}
        self._rescues: dict[str, list[Any]] = {}

    def launch(
        self, name: str, request: dict[str, Any], restarts: int, cause: dict[str, Any] | None
    ) -> None:
        job_id, plan = request["job_id"], request["plan"]
        self.release(job_id)  # whatever an earlier attempt left
        self._rescues.pop(job_id, None)  # a poll that outlasted a release may have made one
        places = [place["node_id"] for place in sorted(plan["ranks"], key=lambda p: p["rank"])]
        ports = {node.id: node.port for node in gcs.live_nodes()}
        if not ports.keys() >= set(places):
            raise DevicesTaken("A node of the plan has left the cluster.")
        title, folder = f"{name} ({job_id})", f"{self._storage}/jobs/{job_id}"
        uris = {"output": f"{folder}/model", "checkpoints": f"{folder}/checkpoints"}
        attempt = max(request["attempt"], _last_attempt(uris["checkpoints"]) + 1)
        self._titles.put(job_id, title)
        try:
            group = self._reserve(title, RESOURCE[plan["device"]], places)
            options = actor_class("Supervisor").options(
                name=f"{title} supervisor",
                lifetime="detached",
                enable_task_events=False,  # Ray would record every poll
                num_cpus=0,
                label_selector=gcs.own_node(),
            )
            self._supervisors[job_id] = options.remote(
                name=name,
                title=title,
                tasks=self._tasks,
                request=request | uris | {"storage": self._storage, "attempt": attempt},
                restarts=restarts,
                cause=cause,
                logs=logs_folder(self._storage, job_id),
                group=group,
                nodes={n: {"agent": self._agents.on(n), "port": ports[n]} for n in set(places)},
                marker=place_marker(self._storage, job_id),
                version=self._agents.version,
            )
        except BaseException:
            self.release(job_id)
            raise
        self.listing.add(job_id, name)
        _wait(lambda: _holders(group) >= set(places), 1.0)

    def links(self) -> Links:
        return Links(gcs.dashboard_url(), self.listing.ids())

    def poll(self, job_id: str, after: int, timeout: float) -> Report:
        try:
            report = self._answer(job_id, after, timeout)
        except (ValueError, ActorDiedError, ActorUnschedulableError) as error:
            if not self._rescued(job_id, timeout):
                return Report([], [])
            raise SupervisorLost(f"The supervisor of job {job_id} is gone.") from error
        self.listing.hear(job_id, events := [event for _, event in report["events"]])
        for event in events:
            if event["type"] == "displaced":
                self._monitor.note_absent(event["lost_nodes"])
        return Report(report["events"], [Worker(**worker) for worker in report["workers"]])

    def pause(self, job_id: str) -> None:
        with suppress(ValueError):  # the next poll tells of a lost supervisor
            self._supervisor(job_id).pause.remote()

    def release(self, job_id: str, outcome: Outcome | None = None) -> None:
        self._agents.cancel(job_id)
        if (title := self._titles.get(job_id)) is None:
            return
        with suppress(ValueError):
            supervisor = self._supervisor(job_id)
            with suppress(RayError):
                ray.get(supervisor.stop.remote(), timeout=STOP_S)
            ray.kill(supervisor)
        for rank in _ranks(title):
            ray.kill(rank)  # its child ends with it
        with suppress(ValueError):
            group = ray.util.get_placement_group(title)
            ray.util.remove_placement_group(group)
            _wait(lambda: all(map(self._monitor.is_absent, _holders(group))), FREE_S)
        remove_marker(self._storage, job_id)
        self.listing.end(job_id, outcome)
        self._titles.remove(job_id)
        self._supervisors.pop(job_id, None)
        self._rescues.pop(job_id, None)

    def supervised(self) -> list[str]:
        return self._titles.keys()

    def _answer(self, job_id: str, after: int, timeout: float) -> dict[str, Any]:
        supervisor = self._supervisor(job_id)
        call = supervisor.poll.remote(after, timeout)
        for patience_s in (timeout + LATE_S, FROZEN_S):
            if ray.wait([call], timeout=patience_s)[0]:
                return ray.get(call, timeout=LATE_S)
            self._titles.get(job_id)  # raises if Ray's head is why
        ray.kill(supervisor)  # its ranks' lease has run out by now, so it has nothing to lose
        return ray.get(call, timeout=FROZEN_S)

    def _supervisor(self, job_id: str) -> Any:
        """Raises ValueError if there is none."""
        if supervisor := self._supervisors.get(job_id):
            return supervisor
        return ray.get_actor(f"{self._titles.get(job_id)} supervisor")

    def _rescued(self, job_id: str, timeout: float) -> bool:
        """Has the ranks of a dead supervisor save what they hold. Returns whether all are done."""
        if (title := self._titles.get(job_id)) is None:
            return True
        if job_id not in self._rescues:
            self._rescues[job_id] = [rank.abort.remote() for rank in _ranks(title)]
        calls = self._rescues.get(job_id)
        return not calls or not ray.wait(calls, num_returns=len(calls), timeout=timeout)[1]

    def _reserve(self, title: str, resource: str, places: list[str]) -> Any:
        group = ray.util.placement_group(
            [{resource: 1} for _ in places],
            name=title,
            lifetime="detached",
            bundle_label_selector=[{gcs.NODE_ID_LABEL: node_id} for node_id in places],
        )
        if not group.wait(RESERVE_S):
            progress = ray.util.placement_group_table(group)["stats"]["scheduling_state"]
            if progress in ("NO_RESOURCES", "INFEASIBLE", "FAILED_TO_COMMIT_RESOURCES"):
                raise DevicesTaken("The plan's devices were taken before they could be reserved.")
            # Otherwise Ray is waiting for a node, and the preflight will name it.
        return group


def _last_attempt(checkpoints: str) -> int:
    """A supervisor may have restarted its job and died, all while the service was away."""
    found = (re.match(r"attempt-(\d+)-", name) for name in names(checkpoints))
    return max((int(match[1]) for match in found if match), default=0)


def _ranks(title: str) -> list[Any]:
    actors = []
    for name in ray.util.list_named_actors():
        if name.startswith(f"{title} rank "):
            with suppress(ValueError):
                actors.append(ray.get_actor(name))
    return actors


def _holders(group: Any) -> set[str]:
    """The nodes whose last report to Ray, and so whose free counts, include the group."""
    mark = f"bundle_group_{group.id.hex()}"
    return {node_id for node_id, totals in gcs.total_resources().items() if mark in totals}


def _wait(condition: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
