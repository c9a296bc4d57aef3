"""When a node leaves service and returns, and who is blamed. The clock is the test's."""

import time
from collections import Counter

import pytest

from skerry.cluster import Check, ClusterInfo
from skerry.job import JobState
from skerry_service.errors import NotFound
from skerry_service.scheduling.roster import HOPE_S, RECHECK_S, REST_S, occupied
from tests.cluster.samples import step
from tests.planning.cases import cluster
from tests.service.pretend import PretendCluster, one_database, queue, reach, scheduling, story
from tests.service.process import eventually
from tests.service.records import RUNNING

pytestmark = one_database

ONE, TWO, THREE = "10.0.0.1", "10.0.0.2", "10.0.0.3"
NO_RESTART = {"max_restarts": 0}


class Nodes(PretendCluster):
    """Three nodes of one slot. A job's preflight fails on those that are `broken` or `unfit`."""

    def __init__(self, storage, store):
        super().__init__(storage)
        self.store, self.now = store, time.time()
        self.aside, self.plans, self.broken, self.unfit = {}, {}, set(), set()
        self.nodes, self.fault = cluster([1, 1, 1]), "storage"

    def info(self):
        used = Counter(r.node for id_ in [*self.held] for r in self.plans[id_].ranks)
        nodes = {
            n.address: n.model_copy(update={"free_cpus": 1 - used[n.address]}) for n in self.nodes
        }
        out = [each.model_copy(update={"node": nodes.pop(at)}) for at, each in self.aside.items()]
        return ClusterInfo(blocks=[], nodes=list(nodes.values()), out_of_service=out)

    def set_aside(self, entries):
        self.aside = {entry.address: entry for entry in entries}

    def culprits(self, ifname=None):
        failing = self.broken | (self.unfit if ifname else set())
        fault = Check(name=self.fault, ok=False, nodes=[], detail="It is broken.")
        return dict.fromkeys(failing, fault) if len(failing) < len(self.nodes) else {}

    def launch(self, job_id, name, attempt, spec, plan, *more):
        self.plans[job_id] = plan
        super().launch(job_id, name, attempt, spec, plan, *more)
        self.events[job_id] = [RUNNING | {"from_step": self.store.get(job_id).step}]
        if self.on(job_id) & (self.broken | (self.unfit if spec.network.socket_ifname else set())):
            cause = {"cause": "Preflight failed.", "kind": "preflight"}
            failed = {"state": "failed", "reason": cause["cause"], "cause": cause}
            self.events[job_id] = [RUNNING | failed]

    def on(self, job_id):
        return {rank.node for rank in self.plans[job_id].ranks}

    def runs(self, job_id, launches):
        """Where it runs, once there have been so many launches in all."""
        eventually(lambda: len(self.launches) == launches and self.store.get(job_id).supervised)
        reach(self.store, job_id, "running")
        return self.on(job_id)

    def train(self, job_id, steps):
        last = self.store.get(job_id).step + steps
        self.events[job_id] += [step(n).model_dump() for n in range(last - steps + 1, last + 1)]
        eventually(lambda: self.store.get(job_id).step == last)

    def crash(self, job_id, kind="death", text="It died.", state="recovering"):
        """Of its first rank. The supervisor starts it again in place."""
        attempt = self.store.get(job_id).attempt + 1
        cause = {"cause": text, "kind": kind, "node": self.plans[job_id].ranks[0].node}
        self.events[job_id].append(RUNNING | {"state": state, "attempt": attempt, "cause": cause})
        eventually(lambda: self.store.get(job_id).attempt >= attempt)


@pytest.fixture
def ray(pretend_storage, store):
    return Nodes(pretend_storage, store)


@pytest.fixture
def roster(store, ray):
    with scheduling(store, ray, clock=lambda: ray.now) as scheduler:
        yield scheduler.roster


def fixed(store, workers, **sections):
    return queue(store, workers, parallel={"data": workers}, **sections)


def waits(store, job_id, words):
    return eventually(lambda: words in (store.get(job_id).reason or "") and store.get(job_id))


def test_a_drain_moves_a_job_or_has_it_wait_ahead_of_the_queue_and_outlasts_the_server(store, ray):
    job_id = fixed(store, 2, recovery=NO_RESTART)
    with scheduling(store, ray) as scheduler:
        assert ray.runs(job_id, 1) == {ONE, TWO}
        later, ray.saves = fixed(store, 2), False
        assert scheduler.roster.drain(ONE, "A fan.").workers == 1
        ray.saves = True
        assert ray.runs(job_id, 2) == {TWO, THREE}
        assert occupied(ray.info(), store).out_of_service[0].workers == 0
        scheduler.roster.drain(TWO, "A disk")
        reason = waits(store, job_id, "the cluster has 1").reason
        with pytest.raises(NotFound, match="no node 'one'"):
            scheduler.roster.drain("one", "")
    assert reason.startswith(f"It leaves {TWO}") and reason.endswith("(drained): A disk.")
    ray.aside = {}
    with scheduling(store, ray) as scheduler:
        assert ray.aside.keys() == {ONE, TWO}
        scheduler.roster.undrain(ONE)
        assert ray.runs(job_id, 3) == {ONE, THREE}
    job = store.get(job_id)
    assert (job.restarts, job.cause, job.warnings, store.get(later).state) == (
        0,
        None,
        [],
        "queued",
    )


def test_a_pause_that_meets_a_notice_is_a_pause(store, ray, roster):
    job_id, ray.saves = fixed(store, 1), False
    ray.runs(job_id, 1)
    store.head_for(job_id, JobState.PAUSED, save=True)
    cause = {"cause": "Notice.", "is_fault": False}
    ray.events[job_id].append({"type": "displaced", "cause": cause, "uses_restart": False})
    reach(store, job_id, "paused")
    assert store.get(job_id).warnings == []


def test_a_node_that_fails_preflight_is_checked_ever_more_rarely_until_it_passes(
    store, ray, roster
):
    ray.broken = {ONE}
    job_id = fixed(store, 2, recovery=NO_RESTART)
    assert ray.runs(job_id, 2) == {TWO, THREE}
    assert (ray.aside[ONE].kind, ray.aside[ONE].reason) == ("faulty", "It is broken.")
    pauses = []
    for _ in range(4):
        pauses.append(round((until := ray.aside[ONE].until).timestamp() - ray.now))
        ray.now = until.timestamp() + 0.01
        eventually(lambda until=until: ray.aside[ONE].until != until)
    assert pauses == [RECHECK_S, RECHECK_S, 2 * RECHECK_S, 4 * RECHECK_S]
    ray.broken, ray.now = set(), ray.now + 9 * RECHECK_S
    eventually(lambda: not ray.aside)


def test_a_job_that_needs_a_faulty_node_ends_and_says_why(store, ray, roster):
    ray.broken = {ONE}
    reach(store, first := fixed(store, 3), "failed")
    assert (store.get(first).reason, list(ray.aside)) == ("Preflight failed.", [ONE])
    second, too_large = fixed(store, 3), fixed(store, 4)
    waits(store, second, f"{ONE} is out of service (faulty): It is broken.")
    ray.now += HOPE_S + 1
    reach(store, second, "failed")
    assert "It is broken. Resume it" in store.get(second).reason
    assert store.get(too_large).state == "queued"


def test_a_job_waits_for_any_time_while_packages_differ(store, ray, roster):
    ray.broken, ray.fault = {ONE}, "versions"
    job_id = fixed(store, 3, recovery=NO_RESTART)
    waits(store, job_id, f"{ONE} is out of service (version)")
    until, ray.now = ray.aside[ONE].until, ray.now + 10 * HOPE_S
    eventually(lambda: ray.aside[ONE].until != until)
    ray.broken, ray.now = set(), ray.now + 31
    assert len(ray.runs(job_id, 2)) == 3


def test_a_fault_of_all_nodes_or_of_a_jobs_setting_takes_out_none(store, ray, roster):
    ray.broken = {ONE, TWO, THREE}
    reach(store, fixed(store, 1), "failed")
    ray.broken, ray.unfit, named = set(), {ONE, TWO}, {"socket_ifname": "eth7"}
    reach(store, fixed(store, 2, network=named), "failed")
    assert ray.runs(fixed(store, 1, network=named), 4) == {THREE}
    assert not ray.aside


def test_a_node_rests_ever_longer_once_a_job_that_failed_there_does_well_elsewhere(
    store, ray, roster
):
    for turn, rest_s in enumerate((REST_S, 4 * REST_S)):
        job_id = fixed(store, 1)
        assert ray.runs(job_id, 2 * turn + 1) == {ONE}
        ray.crash(job_id)
        ray.crash(job_id)
        assert ray.runs(job_id, 2 * turn + 2) == {TWO}
        ray.train(job_id, 2)
        assert not ray.aside
        ray.train(job_id, 1)
        assert ray.aside[ONE].until.timestamp() == pytest.approx(ray.now + rest_s, abs=0.01)
        store.head_for(job_id, JobState.CANCELLED)
        reach(store, job_id, "cancelled")
        ray.now += rest_s + 1
        eventually(lambda: not ray.aside)


def test_a_job_that_crashes_now_and_then_wherever_it_runs_takes_out_no_node(store, ray, roster):
    job_id = fixed(store, 1)
    for launches, place in enumerate((ONE, TWO, ONE), 1):
        assert ray.runs(job_id, launches) == {place}
        for _ in range(3):
            ray.train(job_id, 5)
            ray.crash(job_id)
    assert not ray.aside


@pytest.mark.parametrize(
    ("kind", "text", "is_blamed"),
    [
        ("storage", "Stale file handle", False),
        ("environment", "Connection reset", False),
        ("death", "killed by SIGKILL, perhaps for lack of memory", False),
        ("environment", "CUDA error: uncorrectable ECC error encountered", True),
    ],
)
def test_no_node_is_blamed_for_the_storage_the_network_or_its_size(
    store, ray, roster, kind, text, is_blamed
):
    for node, gib in zip(ray.nodes, (32, 64, 32), strict=True):
        node.memory_bytes = gib << 30
    job_id = fixed(store, 2)
    (first, *_) = sorted(ray.runs(job_id, 1))
    for _ in range(2):
        ray.crash(job_id, kind, text)
    assert first not in ray.runs(job_id, 2)
    ray.train(job_id, 3)
    assert list(ray.aside) == [first] * is_blamed


def test_faults_that_have_ended_other_jobs_count_but_those_that_they_outlived_do_not(
    store, ray, roster
):
    for launches, state in enumerate(("recovering", "recovering", "failed", "failed"), 1):
        job_id = fixed(store, 1)
        assert ray.runs(job_id, launches) == {ONE}
        ray.crash(job_id, state=state)
        store.head_for(job_id, JobState.CANCELLED)
        eventually(lambda job_id=job_id: store.get(job_id).finished_at)
    job_id = fixed(store, 1)
    assert ray.runs(job_id, 5) == {ONE}
    ray.crash(job_id)
    assert ray.runs(job_id, 6) == {TWO}


def test_a_job_that_has_nowhere_else_to_go_stays_and_uses_up_its_restarts(store, ray, roster):
    job_id = fixed(store, 3)
    ray.runs(job_id, 1)
    for state in ("recovering", "recovering", "recovering", "failed"):
        ray.crash(job_id, state=state)
    reach(store, job_id, "failed")
    assert (len(ray.launches), ray.aside, story(store, job_id)[-1]) == (1, {}, "failed")
