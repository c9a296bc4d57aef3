"""Whether a job's faults are its own or a node's. A node is blamed only after a control.

After a failed preflight, the control is the same checks on all nodes, without the job's settings.
After repeated faults on one node, it is the job itself: it moves, and must do well elsewhere.
"""

import re
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from skerry.cluster import ClusterInfo, Node
from skerry.events import StepEvent
from skerry.faults import SpecError
from skerry.job import JobState
from skerry.messages.reports import Cause, Displaced, StateChange, SupervisorReport
from skerry.plan import Plan
from skerry.rules.restarts import is_elastic
from skerry.spec import JobSpec
from skerry_service.cluster import Cluster, ClusterError
from skerry_service.planning import Shortage, idle
from skerry_service.scheduling.claims import Running, Waiting, free_devices, freed
from skerry_service.scheduling.roster import Roster, capacity, every_node
from skerry_service.store import Job

STRIKES = 3
"""So many faults in a row make a node suspect. Two do, if the job made no step between them."""
STRIKES_AMONG = {2: 5, 3: 4}
"""For a job on so few nodes, where three fall on the same one by chance too often."""
MEMORY_S = 3600.0
"""For how long a fault counts, and a job keeps off a suspect."""
PROOF_STEPS = 3
"""Elsewhere the job must pass its last fault by so many steps, and by thrice its faults' span."""

_COUNTED = ("death", "hang", "node", "placement", "environment", "storage")
_OF_A_DEVICE = re.compile(r"CUDA error|CUBLAS_STATUS|CUDNN_STATUS|\bECC\b")


class _Strike(NamedTuple):
    time: float
    address: str
    job_id: str
    step: int
    is_fatal: bool


@dataclass(frozen=True)
class _Shunned:
    addresses: frozenset[str]
    time: float
    proof_step: int | None = None
    """With this step the job has shown that the node was at fault. None if nothing would."""


class Suspects:
    """A restart of the server forgets its suspicions, which costs a job a few more faults."""

    def __init__(self, cluster: Cluster, roster: Roster, clock: Callable[[], float]) -> None:
        self._cluster, self._roster, self._clock = cluster, roster, clock
        self._lock = threading.Lock()
        self._strikes: list[_Strike] = []
        self._shunned: dict[str, _Shunned] = {}
        """By job."""

    def review(self, job: Job, reports: Iterable[SupervisorReport]) -> list[SupervisorReport]:
        """The reports to store. A failure that is a node's becomes a move."""
        reviewed, step = [], job.step
        for report in reports:
            if isinstance(report, StepEvent):
                self._note_step(job, step := report.step)
            elif isinstance(report, StateChange | Displaced) and (cause := report.cause):
                with suppress(ClusterError):  # with no control, nobody is blamed
                    if cause.kind == "preflight" and isinstance(report, StateChange):
                        report = self._after_preflight(job, report)
                    elif cause.kind in _COUNTED and cause.node and not cause.is_cut:
                        is_fatal = isinstance(report, StateChange) and report.state.at_rest
                        strike = _Strike(self._clock(), cause.node, job.id, step, is_fatal)
                        self._count(job, cause, strike, isinstance(report, StateChange))
            reviewed.append(report)
        return reviewed

    def steer(self, job: Job, claim: Waiting) -> Waiting:
        """Keeps the job off its suspects, unless it could never run without them."""
        if not (shunned := self._avoids(job.id) - (_addresses(job) if job.supervisor else set())):
            return claim

        def place(nodes: list[Node]) -> Plan:
            try:
                return claim.place([node for node in nodes if node.address not in shunned])
            except (Shortage, SpecError) as error:
                if isinstance(error, Shortage) and error.ever:
                    raise
            return claim.place(nodes)

        return replace(claim, place=place)

    def _after_preflight(self, job: Job, report: StateChange) -> StateChange | Displaced:
        assert job.plan
        own, spec = _addresses(job), JobSpec.parse(job.spec, admitted=True)
        self._check_nodes_of(job)
        info = self._cluster.info()
        faulty = {entry.address for entry in info.out_of_service if entry.kind == "faulty"}
        gone = own - {node.address for node in info.nodes}
        if not gone and (ifname := spec.network.socket_ifname) and not self._avoids(job.id):
            # The job's own setting fails on some nodes. They may serve other jobs well.
            unfit = frozenset(self._cluster.culprits(ifname))
            if own & unfit and capacity(info, job.plan.device, unfit) >= len(job.plan.ranks):
                self._shunned[job.id], gone = _Shunned(unfit, self._clock()), own & unfit
        if not gone:
            return report
        reason = f"It leaves {min(gone)}, where its preflight has failed."
        if report.state != JobState.FAILED:  # it would wait in place for a repair
            self._roster.move(job, reason)
            return report
        has_room = capacity(info, job.plan.device, faulty) >= len(job.plan.ranks)
        if gone & faulty and not (has_room or job.furthest or info.autoscaling):
            return report
        return Displaced(cause=Cause(cause=reason, is_fault=False), uses_restart=False)

    def _count(self, job: Job, cause: Cause, strike: _Strike, in_place: bool) -> None:
        now, address = strike.time, strike.address
        with self._lock:
            # A job that fails on two nodes is no witness against the first.
            self._strikes = [
                each
                for each in (*self._strikes, strike)
                if now - each.time < MEMORY_S and (each.job_id != job.id or each.address == address)
            ]
            strikes = [each for each in self._strikes if each.address == address]
            for job_id, shunned in list(self._shunned.items()):
                if now - shunned.time > MEMORY_S or (job_id == job.id and shunned.proof_step):
                    self._shunned.pop(job_id, None)  # `_note_step` takes no lock
        steps = [each.step for each in strikes if each.job_id == job.id]
        is_stuck = len(steps) > 1 and steps[-2] >= strike.step
        ended = sum(each.is_fatal for each in strikes if each.job_id != job.id)
        enough = STRIKES_AMONG.get(len(_addresses(job)), STRIKES)
        if strike.is_fatal or not (is_stuck or len(steps) + ended >= enough):
            return
        info = self._cluster.info()
        if not _has_room(job, address, info.nodes, is_stuck):
            return
        proof_step = max(steps) + max(PROOF_STEPS, 3 * (max(steps) - min(steps)))
        may_blame = _may_be_the_nodes(cause, address, info)
        self._shunned[job.id] = _Shunned(
            frozenset([address]), now, proof_step if may_blame else None
        )
        if in_place:
            self._roster.move(job, f"It leaves {address}, where faults recur.")
        self._check_nodes_of(job)  # the move may spare it the preflight that would find the cause

    def _check_nodes_of(self, job: Job) -> None:
        for address, fault in self._cluster.culprits().items():
            if address in _addresses(job):
                self._roster.set_aside(address, fault)

    def _note_step(self, job: Job, step: int) -> None:
        shunned = self._shunned.get(job.id)
        if not (shunned and shunned.proof_step and step >= shunned.proof_step):
            return
        self._shunned.pop(job.id, None)
        for address in shunned.addresses - _addresses(job):
            # No word of the job's own, which other users may not read.
            reason = "Ranks failed there again and again, and their job then ran well elsewhere."
            self._roster.rest(address, reason)

    def _avoids(self, job_id: str) -> frozenset[str]:
        shunned = self._shunned.get(job_id)
        is_fresh = shunned and self._clock() - shunned.time < MEMORY_S
        return shunned.addresses if shunned and is_fresh else frozenset()


def _addresses(job: Job) -> set[str]:
    return {rank.node for rank in job.plan.ranks} if job.plan else set()


def _has_room(job: Job, address: str, nodes: list[Node], is_stuck: bool) -> bool:
    """A job that still advances moves only to free devices. Any other would wait, or shrink."""
    assert job.plan
    spec, needed = JobSpec.parse(job.spec, admitted=True), len(job.plan.ranks)
    if is_stuck:
        nodes, needed = idle(nodes), spec.least_workers() if is_elastic(spec) else needed
    else:
        nodes = freed(nodes, [Running(job.id, job.priority, job.number, 0, job.plan)])
    return free_devices((n for n in nodes if n.address != address), job.plan.device) >= needed


def _may_be_the_nodes(cause: Cause, address: str, info: ClusterInfo) -> bool:
    """Storage and network can fail for all and then recover, and a job can outgrow a small node."""
    if cause.kind in ("storage", "environment"):
        return bool(_OF_A_DEVICE.search(cause.cause))
    sizes = {node.address: node.memory_bytes or 0 for node in every_node(info)}
    is_small = sizes.get(address, 0) < 0.95 * max(sizes.values(), default=0)
    return not (is_small and "memory" in cause.cause)
