"""When an elastic job shrinks and grows. The scheduler's clock is the test's."""

import json
import time
from collections import Counter
from datetime import UTC, datetime

import pytest

from skerry.cluster import Check, ClusterInfo
from skerry.job import JobState
from skerry_service.scheduling.resizing import REJOIN_S, STEADY_S, VERDICT_S
from tests.cluster.samples import step
from tests.planning.cases import cluster
from tests.service.pretend import PretendCluster, one_database, queue, reach, scheduling
from tests.service.process import eventually
from tests.service.records import CHIEF, RUNNING

pytestmark = one_database

FAR = {"n2", "n3"}


class Blocks(PretendCluster):
    """Two blocks of two nodes. A job takes `start_s` to start, and then does one step of 1 s."""

    def __init__(self, storage, store):
        super().__init__(storage)
        self.store, self.now, self.start_s = store, int(time.time()), 5
        self.away, self.unfit, self.plans, self.looks = set(), set(), {}, 0
        self.head = ""
        """Ends each node's id, which is another under a new head."""

    def info(self):
        self.looks += 1
        used = Counter(r.node_id for id_ in [*self.held] for r in self.plans[id_].ranks)
        nodes = [
            node.model_copy(update={"id": (id_ := node.id + self.head), "free_cpus": 1 - used[id_]})
            for node in cluster([1, 1], [1, 1])
            if node.id not in self.away
        ]
        return ClusterInfo(blocks=[], nodes=nodes, autoscaling=True)

    def launch(self, job_id, name, attempt, spec, plan, *more):
        self.plans[job_id] = plan
        super().launch(job_id, name, attempt, spec, plan, *more)
        ready = RUNNING | {"time": datetime.fromtimestamp(time.time() + self.start_s, UTC)}
        recovery = {"type": "recovery", "cause": "Gone", "rank": 2, "from_step": attempt - 1}
        recoveries = [recovery] * bool((cause := more[-2]) and cause.is_fault)
        self.events[job_id] = [*recoveries, ready, step(attempt, attempt).model_dump()]

    def examine(self, spec, plan):
        nodes = [rank.node for rank in plan.ranks if rank.node_id in self.unfit]
        return [Check(name="storage", ok=False, nodes=nodes, detail="No storage.")] * bool(nodes)

    def train(self, workers=4, steps=10**6, **sections):
        job_id = queue(self.store, workers, train={"steps": steps}, **sections)
        eventually(lambda: self.store.get(job_id).step, 30)
        return job_id

    def lose(self, job_id, *, is_cut=True):
        self.away = set(FAR)
        eventually(lambda: (job := self.store.get(job_id)).step == job.attempt)
        lost_at = datetime.fromtimestamp(self.now, UTC)
        cause = {"cause": "Gone", "lost_at": lost_at, "is_cut": is_cut}
        self.events[job_id].append({"type": "displaced", "cause": cause})

    def shrink(self, job_id):
        self.lose(job_id, is_cut=False)
        self.expect({job_id: 2})

    def bring_back(self):
        self.away = set()
        self.rest()

    def expect(self, workers, after_s=0):
        """So much later, these jobs come to have so many workers, and then keep them."""
        self.now += after_s
        eventually(lambda: self.scheduler.wake() or self.sizes(workers) == workers, 30)
        self.rest()
        assert self.sizes(workers) == workers

    def rest(self):
        def jobs():
            return [(job.last_seq, job.supervisor) for job in self.store.unfinished()]

        def is_at_rest():
            before, goal = jobs(), self.looks + 2
            eventually(lambda: self.looks > goal or self.scheduler.wake() or not self.wanted())
            return jobs() == before and not any(job.next_state for job in self.store.unfinished())

        eventually(is_at_rest)

    def wanted(self):
        """Whether the scheduler has cause to look at the nodes."""
        jobs = self.store.unfinished()
        return any(len(job.workers) < job.spec["resources"]["workers"] for job in jobs)

    def sizes(self, job_ids):
        return {job_id: self.held.get(job_id, 0) for job_id in job_ids}


@pytest.fixture
def idle(pretend_storage, store):
    return Blocks(pretend_storage, store)


@pytest.fixture
def ray(idle, store):
    with scheduling(store, idle, clock=lambda: idle.now) as idle.scheduler:
        yield idle


def resizes(store, job_id):
    events = [json.loads(e.json) for e in store.events(job_id, 0, 1000)[1] if e.type == "resize"]
    return [(event["step"], event["workers_before"], event["workers"]) for event in events]


@pytest.mark.parametrize(
    ("start_s", "is_cut", "wait_s"), [(5, True, 40), (100, True, 200), (100, False, 100)]
)
def test_a_job_waits_as_long_as_shrinking_would_cost_and_keeps_its_place(
    store, ray, start_s, is_cut, wait_s
):
    ray.start_s = start_s
    job_id, later = ray.train(), queue(store, workers=2)
    ray.lose(job_id, is_cut=is_cut)
    ray.expect({job_id: 0, later: 0}, after_s=wait_s - 2)
    assert "2 of its 4 workers if the others are not back" in store.get(job_id).reason
    ray.expect({job_id: 2, later: 0}, after_s=4)


def test_nodes_that_return_in_time_spare_a_job_the_shrinking(store, ray):
    ray.lose(job_id := ray.train())
    ray.expect({job_id: 0}, after_s=30)
    ray.bring_back()
    ray.expect({job_id: 4})
    assert resizes(store, job_id) == []


@pytest.mark.parametrize("rejoined", [4, 2])
def test_a_job_that_heard_only_of_a_lost_node_waits_for_all_to_join_a_new_head(
    store, ray, rejoined
):
    job_id = ray.train()
    ray.head = "-again"
    ray.lose(job_id, is_cut=False)
    eventually(lambda: not store.get(job_id).supervisor)
    ray.expect({job_id: 0})
    ray.expect({job_id: 0}, after_s=REJOIN_S - 1)
    if rejoined == 4:
        ray.bring_back()
    ray.expect({job_id: rejoined}, after_s=1)
    assert resizes(store, job_id) == [(1, 4, 2)] * (rejoined == 2)


def test_the_queue_lists_a_job_that_waits_to_shrink_where_the_scheduler_has_it(store, ray):
    ray.lose(job_id := ray.train())
    ray.expect({job_id: 0})
    equal, urgent = queue(store, workers=4), queue(store, workers=4, priority=1)
    ray.expect({job_id: 0, equal: 0, urgent: 0})
    listed, cursor = [], None
    for _ in range(3):
        page = store.summaries.queue(CHIEF, cursor, 1, ray.scheduler.resizing_jobs)
        listed, cursor = listed + [each.id for each in page.items], page.next
    assert listed == [urgent, job_id, equal]


def test_a_job_takes_returned_nodes_before_its_equals_and_uses_no_restart(store, ray):
    ray.shrink(job_id := ray.train(recovery={"max_restarts": 1}))
    assert ray.asked == 2 and store.get(job_id).warnings
    later = queue(store, workers=2)
    ray.bring_back()
    ray.expect({job_id: 2, later: 0}, after_s=STEADY_S - 1)
    ray.expect({job_id: 4, later: 0}, after_s=1)
    assert resizes(store, job_id) == [(1, 4, 2), (2, 2, 4)]
    assert ray.launches[-1]["restarts"] == 0 and not ray.launches[-1]["cause"].is_fault
    assert not any("of its 4" in message for message in store.get(job_id).warnings)


def test_a_higher_priority_gets_returned_nodes_first(store, ray):
    ray.shrink(job_id := ray.train())
    ray.bring_back()
    reach(store, urgent := queue(store, workers=2, priority=1), "running")
    ray.expect({job_id: 2, urgent: 2}, after_s=100)
    assert store.get(job_id).attempt == 2
    store.head_for(urgent, JobState.CANCELLED)
    ray.expect({job_id: 4})


def test_a_job_that_is_nearly_done_leaves_returned_nodes_to_the_queue(store, ray):
    ray.shrink(job_id := ray.train(steps=10))
    later = queue(store, workers=2)
    ray.bring_back()
    ray.expect({job_id: 2, later: 2}, after_s=100)


def test_nodes_that_keep_leaving_must_stay_ever_longer_and_serve_the_queue_meanwhile(store, ray):
    job_id = ray.train()
    for steady_s in (10, 30, 90):
        ray.shrink(job_id)
        ray.bring_back()
        if steady_s == 90:
            reach(store, brief := queue(store, workers=2), "running")
            store.head_for(brief, JobState.CANCELLED)
        ray.expect({job_id: 2}, after_s=steady_s - 1)
        ray.expect({job_id: 4}, after_s=1)


def test_a_node_that_fails_the_preflight_is_left_out_until_it_is_mended(store, ray):
    ray.shrink(job_id := ray.train())
    ray.unfit = {"n3"}
    ray.bring_back()
    ray.expect({job_id: 3}, after_s=STEADY_S)
    assert any("No storage." in message for message in store.get(job_id).warnings)
    ray.expect({job_id: 3}, after_s=VERDICT_S + 1)
    ray.unfit = set()
    ray.expect({job_id: 4}, after_s=VERDICT_S + 1)


def test_the_next_server_grows_a_job_and_a_pause_goes_before_growth(store, idle):
    with scheduling(store, idle, clock=lambda: idle.now) as idle.scheduler:
        idle.shrink(job_id := idle.train())
    idle.saves = False
    with scheduling(store, idle, clock=lambda: idle.now) as idle.scheduler:
        idle.bring_back()
        idle.now += STEADY_S
        eventually(lambda: store.get(job_id).next_reason == "It grows from 2 to 4 workers.")
        store.head_for(job_id, JobState.PAUSED, save=True)
        idle.saves = True
        reach(store, job_id, "paused")
    assert not idle.held
