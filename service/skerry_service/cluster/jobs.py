"""A job's place in Ray: a placement group and a supervisor, both named and detached."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import ActorDiedError, ActorUnschedulableError, RayError

from skerry.messages.reports import SERVER_LEAVES, Displaced, PlainReports, Reports
from skerry.messages.tasks import Launch
from skerry.plan import Plan
from skerry.spec import JobSpec
from skerry.storage import names
from skerry_service.cluster import gcs
from skerry_service.cluster.agents import RETRY_S, Agents
from skerry_service.cluster.autoscaler import RESOURCE
from skerry_service.cluster.dashboard_rows import DashboardRows
from skerry_service.cluster.handover import left_reports, moved, read_reports
from skerry_service.cluster.links import Links
from skerry_service.cluster.logs import logs_folder
from skerry_service.cluster.marker import place_marker, remove_marker
from skerry_service.cluster.node_monitor import NodeMonitor
from skerry_service.cluster.reports import ClusterError, DevicesTaken, Outcome, SupervisorLost
from skerry_worker.node.actors.handles import Handle, Pending, get, is_ready, launcher, named
from skerry_worker.node.actors.rank import Rank
from skerry_worker.node.actors.supervisor import Supervisor
from skerry_worker.node.actors.worker_group import START_S, WorkerGroup
from skerry_worker.node.notice import own_node
from skerry_worker.node.preflight.sites import Site

RESERVE_S = 2.0
LATE_S = 2.0
FROZEN_S = 16.0
STOP_S = 4.0
FREE_S = 3.0


class Jobs:
    def __init__(self, agents: Agents, monitor: NodeMonitor, service: str) -> None:
        self._agents = agents
        self._monitor = monitor
        self._storage = agents.storage
        # Written before anything is reserved and removed last, so that nothing can be orphaned.
        self._titles = gcs.Table(f"{service}-jobs")
        self.rows = DashboardRows()
        self._supervisors: dict[str, Handle[Supervisor]] = {}
        self._starting: dict[str, float] = {}
        """Until when a supervisor that has yet to answer may be starting, and not frozen."""
        self._rescues: dict[str, list[Pending[None]]] = {}
        self._mismatch: str | None = None
        """Why the server's own node cannot run a supervisor, as found at `_checked`."""
        self._checked = 0.0
        self._inherited = set(self._titles.keys())
        """The jobs that may still need agents from before an upgrade."""
        if not self._inherited:
            agents.dismiss_other_builds()

    def launch(self, job: Launch) -> None:
        self.release(job.id)  # whatever an earlier attempt left
        self._check_nodes(job.task.plan)
        self._rescues.pop(job.id, None)  # a poll that outlasted a release may have made one
        plan, title = job.task.plan, f"{job.name} ({job.id})"
        places = [place.node_id for place in plan.ranks]
        sites = sites_of(plan, job.task.spec, self._agents)
        attempt = max(job.task.attempt, _last_attempt(job.task.checkpoints) + 1)
        self._titles.put(job.id, title)
        try:
            group = self._reserve(title, RESOURCE[plan.device], places)
            marker = place_marker(self._storage, job.id)
            (workers := WorkerGroup(title, plan, group, sites, marker)).fill(attempt)
            self._supervisors[job.id] = launcher(
                Supervisor,
                name=f"{title} supervisor",
                lifetime="detached",
                num_cpus=0,
                label_selector=gcs.selector_of(own_node()),  # no cut then parts it from the server
            )(
                replace(job, task=replace(job.task, attempt=attempt)),
                workers,
                self._agents.tasks,
                logs_folder(self._storage, job.id),
                self._agents.version,
            )
        except BaseException:
            self.release(job.id)
            raise
        self._starting[job.id] = time.monotonic() + START_S
        self.rows.add(job.id, job.name)
        _wait(lambda: _holders(group) >= set(places), 1.0)

    def links(self) -> Links:
        return Links(gcs.dashboard_url(), self.rows.ids())

    def poll(self, job_id: str, after: int, timeout: float) -> Reports:
        try:
            answer: PlainReports | None = self._answer(job_id, after, timeout)
        except (ValueError, ActorDiedError, ActorUnschedulableError):
            if job_id in self._starting and self._check_own_build():
                return Reports([(after + 1, moved("Its supervisor did not start."))], [])
            answer = left_reports(self._storage, job_id)
        if answer is None:
            if not self._rescued(job_id, timeout):
                return Reports([], [])
            raise SupervisorLost(f"The supervisor of job {job_id} is gone.")
        if answer.get("build") != self._agents.version:
            self.pause(job_id)  # its next restart would meet the new code
        else:
            self._disinherit(job_id)
        report = read_reports(answer, self._agents.version)
        self.rows.hear(job_id, events := [event for _, event in report.events])
        for event in events:
            if isinstance(event, Displaced):
                self._monitor.note_absent(event.lost_nodes)
        return report

    def pause(self, job_id: str) -> None:
        with suppress(ValueError):  # the next poll tells of a lost supervisor
            self._supervisor(job_id).call(Supervisor.pause)

    def release(self, job_id: str, outcome: Outcome | None = None) -> None:
        self._agents.cancel(job_id)
        if (title := self._titles.get(job_id)) is None:
            remove_marker(self._storage, job_id)  # of a Ray that has gone
            return
        with suppress(ValueError):
            supervisor = self._supervisor(job_id)
            with suppress(RayError):
                get(supervisor.call(Supervisor.stop), STOP_S)
            supervisor.kill()
        for rank in _ranks(title):
            rank.kill()  # its child ends with it
        with suppress(ValueError):
            group = ray.util.get_placement_group(title)
            ray.util.remove_placement_group(group)
            _wait(lambda: all(map(self._monitor.is_absent, _holders(group))), FREE_S)
        remove_marker(self._storage, job_id)
        self.rows.end(job_id, outcome)
        self._titles.remove(job_id)
        self._disinherit(job_id)
        self._supervisors.pop(job_id, None)
        self._starting.pop(job_id, None)
        self._rescues.pop(job_id, None)

    def supervised(self) -> list[str]:
        return self._titles.keys()

    def _disinherit(self, job_id: str) -> None:
        if job_id in self._inherited:
            self._inherited.discard(job_id)
            if not self._inherited:
                self._agents.dismiss_other_builds()

    def _check_nodes(self, plan: Plan) -> None:
        if self._mismatch and (
            time.monotonic() - self._checked < RETRY_S or self._check_own_build()
        ):
            raise ClusterError(f"Ray on the server's node is out of date. {self._mismatch}")
        out = self._agents.exclusions.among(gcs.live_nodes())
        if (own := out.get(own_node())) and own.kind == "leaving":
            raise ClusterError(SERVER_LEAVES)
        for place in plan.ranks:
            if place.node_id in out:
                raise DevicesTaken(str(out[place.node_id]))

    def _check_own_build(self) -> str | None:
        self._mismatch, self._checked = self._agents.mismatch(own_node()), time.monotonic()
        return self._mismatch

    def _answer(self, job_id: str, after: int, timeout: float) -> PlainReports:
        supervisor = self._supervisor(job_id)
        # By name: Ray takes no other arguments for an earlier build's class, which it cannot load.
        call = supervisor.call(Supervisor.poll, after=after, timeout=timeout)
        for patience_s in (timeout + LATE_S, FROZEN_S):
            if is_ready(call, patience_s):
                answer = get(call, LATE_S)
                self._starting.pop(job_id, None)
                return answer
            self._titles.get(job_id)  # raises if Ray's head is why
        if time.monotonic() < self._starting.get(job_id, 0):
            return Reports([], []).plain(self._agents.version)
        supervisor.kill()  # its ranks then rescue their state
        return get(call, FROZEN_S)

    def _supervisor(self, job_id: str) -> Handle[Supervisor]:
        """Raises ValueError if there is none."""
        if supervisor := self._supervisors.get(job_id):
            return supervisor
        return Handle(ray.get_actor(f"{self._titles.get(job_id)} supervisor"))

    def _rescued(self, job_id: str, timeout: float) -> bool:
        """Has the ranks of a dead supervisor save what they hold. Returns whether all are done."""
        if (title := self._titles.get(job_id)) is None:
            return True
        if job_id not in self._rescues:
            self._rescues[job_id] = [rank.call(Rank.abort) for rank in _ranks(title)]
        calls = self._rescues.get(job_id)
        return not calls or not ray.wait(calls, num_returns=len(calls), timeout=timeout)[1]

    def _reserve(self, title: str, resource: str, places: list[str]) -> Any:
        group = ray.util.placement_group(
            [{resource: 1} for _ in places],
            name=title,
            lifetime="detached",
            bundle_label_selector=list(map(gcs.selector_of, places)),
        )
        if not group.wait(RESERVE_S):
            progress = ray.util.placement_group_table(group)["stats"]["scheduling_state"]
            if progress in ("NO_RESOURCES", "INFEASIBLE", "FAILED_TO_COMMIT_RESOURCES"):
                raise DevicesTaken("The plan's devices were taken before they could be reserved.")
            # Otherwise Ray is waiting for a node, and the preflight will name it.
        return group


def sites_of(plan: Plan, spec: JobSpec, agents: Agents) -> dict[str, Site]:
    """By node id."""
    places = {place.node_id: place for place in plan.ranks}
    ports = {node.id: node.port for node in gcs.live_nodes()}
    if not ports.keys() >= places.keys():
        raise DevicesTaken("A node of the plan has left the cluster.")
    return {
        node_id: Site(
            agents.on(node_id),
            place.node,
            ports[node_id],
            place.block,
            place.block_ifname,
            place.socket_ifname,
            spec.network.socket_ifname,
        )
        for node_id, place in places.items()
    }


def _last_attempt(checkpoints: str) -> int:
    """A supervisor may have restarted its job and died, all while the service was away."""
    found = (re.match(r"attempt-(\d+)-", name) for name in names(checkpoints))
    return max((int(match[1]) for match in found if match), default=0)


def _ranks(title: str) -> list[Handle[Rank]]:
    return list(named(f"{re.escape(title)} rank .*").values())


def _holders(group: Any) -> set[str]:
    """The nodes whose last report to Ray, and so whose free counts, include the group."""
    mark = f"bundle_group_{group.id.hex()}"
    return {node_id for node_id, totals in gcs.total_resources().items() if mark in totals}


def _wait(condition: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
