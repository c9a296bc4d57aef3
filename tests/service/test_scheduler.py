"""The loop's answers to what a real cluster cannot be made to do on cue."""

import threading
import time
from contextlib import contextmanager

import pytest

from skerry.cluster import ClusterInfo
from skerry.job import JobState
from skerry_service.cluster import ClusterError, DevicesTaken, Report, SupervisorLost
from skerry_service.scheduling.scheduler import PREPARING, Scheduler
from tests.planning.cases import SMALL, cluster, job
from tests.service.process import eventually
from tests.service.records import started

DATASET = dict.fromkeys(["documents", "tokens", "samples", "eval_samples", "steps"], 1)


class PretendCluster:
    """Two slots that could grow. Its jobs run until they are released."""

    def __init__(self):
        self.slots, self.held, self.asked = 2, {}, None
        self.slow_data, self.slow_models, self.errors = {}, {}, {}

    def info(self):
        self._maybe_fail("info")
        nodes = cluster([(self.slots - sum(self.held.values()), self.slots)])
        return ClusterInfo(blocks=[], nodes=nodes, autoscaling=True)

    def probe(self, spec, job_id):
        if gate := self.slow_models.get(job_id):
            gate.wait(60)
        return SMALL

    def prepare(self, spec, job_id):
        if job_id in self.slow_data:
            self.slow_data[job_id] = killed = threading.Event()
            killed.wait(60)
            raise ClusterError("Killed.")
        return DATASET

    def launch(self, job_id, name, attempt, spec, plan, dataset):
        self._maybe_fail("launch")
        self.held[job_id] = len(plan.ranks)

    def poll(self, job_id, after, timeout):
        time.sleep(0.01)
        if job_id not in self.held:
            raise SupervisorLost
        return Report([(1, {"type": "state", "state": "running"})], [])

    def release(self, job_id):
        self.held.pop(job_id, None)
        if killed := self.slow_data.get(job_id):
            killed.set()

    def supervised(self):
        return list(self.held)

    def demand(self, device, workers):
        self.asked = workers

    def _maybe_fail(self, call):
        if error := self.errors.get(call):
            raise error


@pytest.fixture
def ray():
    return PretendCluster()


@contextmanager
def scheduling(store, ray):
    scheduler = Scheduler(store, ray)
    scheduler.start()
    try:
        yield scheduler
    finally:
        scheduler.stop(end_jobs=False)


def queue(store, workers=1, priority=0):
    return store.create(job(workers=workers, resources={"priority": priority}), PREPARING).id


def reach(store, job_id, state):
    eventually(lambda: store.get(job_id).state == state, timeout=30)


def test_a_job_larger_than_an_autoscaling_cluster_raises_demand_until_it_starts(store, ray):
    job_id = queue(store, workers=4)
    with scheduling(store, ray) as scheduler:
        eventually(lambda: ray.asked == 4)
        ray.slots = 4
        scheduler.wake()
        reach(store, job_id, "running")
        eventually(lambda: ray.asked == 0)


def test_slow_data_holds_up_nobody_and_cancel_stops_its_preparation(store, ray):
    slow, quick = queue(store, priority=1), queue(store, workers=2)
    ray.slow_data[slow] = None
    with scheduling(store, ray) as scheduler:
        reach(store, quick, "running")
        killed = eventually(lambda: ray.slow_data[slow])
        store.head_for(slow, JobState.CANCELLED)
        scheduler.wake()
        reach(store, slow, "cancelled")
        assert killed.is_set()


@pytest.mark.parametrize(
    ("call", "error", "reason"),
    [("launch", DevicesTaken("Taken."), "Taken."), ("info", ClusterError(), "Ray does not answer")],
)
def test_a_job_that_cannot_be_placed_just_now_says_why_and_starts_later(
    store, ray, call, error, reason
):
    job_id, ray.errors[call] = queue(store), error
    with scheduling(store, ray) as scheduler:
        eventually(lambda: reason in store.get(job_id).reason)
        ray.errors.clear()
        scheduler.wake()
        reach(store, job_id, "running")
    assert store.get(job_id).attempt == 1


def test_a_restart_finishes_what_a_killed_server_left_half_done(store, ray):
    running, cancelled = started(store), started(store)
    store.head_for(cancelled, JobState.CANCELLED)
    ray.held = {running: 1, cancelled: 1, "never recorded as started": 1}
    with scheduling(store, ray):
        reach(store, cancelled, "cancelled")
        eventually(lambda: list(ray.held) == [running])
    assert store.get(running).state == "running" and running in ray.held


def test_a_restart_keeps_the_queues_order(store, ray):
    first, second = queue(store, workers=2), queue(store, workers=2)
    for job_id in (first, second):
        store.set_dataset(job_id, DATASET)
    ray.slow_models[first] = gate = threading.Event()
    with scheduling(store, ray):
        third = queue(store, workers=2)
        eventually(lambda: store.get(third).dataset)
        gate.set()
        reach(store, first, "running")
