"""The real scheduler and store, over a cluster that only pretends."""

import json
import threading
import time
from contextlib import contextmanager

import pytest

from skerry.cluster import ClusterInfo
from skerry.messages.child import Progress
from skerry.messages.reports import Reports
from skerry_service.cluster import ClusterError, SupervisorLost
from skerry_service.scheduling.preparation import PREPARING
from skerry_service.scheduling.scheduler import Scheduler
from tests.cluster.samples import DATASET
from tests.planning.cases import SMALL, cluster, job
from tests.service.jobs import states
from tests.service.process import eventually
from tests.service.records import RUNNING, reports

PAUSED = {"type": "state", "state": "paused"}
one_database = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


class PretendCluster:
    """Two slots that could grow. Its jobs run until they are released."""

    def __init__(self, storage):
        self.storage = storage
        self.slots, self.held, self.asked = 2, {}, None
        self.slow_data, self.slow_models, self.errors = {}, {}, {}
        self.events, self.launches, self.unreachable = {}, [], []
        self.saves = self.autoscaling = True

    def info(self):
        self._maybe_fail("info")
        nodes = cluster([(max(0, self.slots - sum(self.held.values())), self.slots)])
        return ClusterInfo(
            blocks=[], nodes=nodes, autoscaling=self.autoscaling, unreachable=self.unreachable
        )

    def probe(self, spec, job_id):
        if gate := self.slow_models.get(job_id):
            gate.wait(60)
        return SMALL

    def prepare(self, spec, job_id, progress):
        self._maybe_fail("prepare")
        if job_id in self.slow_data:
            progress(Progress(5 * 10**6, 20 * 10**6))
            self.slow_data[job_id] = killed = threading.Event()
            killed.wait(60)
            raise ClusterError("Killed.")
        return DATASET

    def launch(self, job_id, name, attempt, spec, plan, dataset, restarts, reported, cause, course):
        self._maybe_fail("launch")
        self.held[job_id], self.events[job_id] = len(plan.ranks), [RUNNING]
        self.launches.append({"attempt": attempt, "restarts": restarts.used, "cause": cause})

    def poll(self, job_id, after, timeout):
        """It waits for news as a supervisor does, since each answer costs a transaction."""
        deadline = time.monotonic() + min(timeout, 0.2)
        while True:
            self._maybe_fail("poll")
            if job_id not in self.held:
                raise SupervisorLost
            news = self.events.setdefault(job_id, [RUNNING])[after:]
            if news or time.monotonic() >= deadline:
                return Reports(reports(enumerate(news, after + 1)), [])
            time.sleep(0.02)

    def pause(self, job_id):
        events = self.events.setdefault(job_id, [RUNNING])
        if self.saves and PAUSED not in events:
            events.append(PAUSED)

    def lose_slots(self, job_id, count):
        self.slots -= count
        self.unreachable = [node.model_copy(update={"block": "b"}) for node in cluster([count])]
        self.events[job_id].append({"type": "displaced", "cause": {"cause": "Gone", "rank": 1}})

    def release(self, job_id, outcome=None):
        self.held.pop(job_id, None)
        if killed := self.slow_data.get(job_id):
            killed.set()

    def supervised(self):
        return list(self.held)

    def demand(self, demand):
        self.asked = sum(wish.total() for wish in demand.wishes.values())
        return set()

    def _maybe_fail(self, call):
        if error := self.errors.get(call):
            raise error


@contextmanager
def scheduling(store, ray, confine=lambda spec, has_data: None, clock=time.time):
    scheduler = Scheduler(store, ray, ray.storage, confine, clock)
    scheduler.start()
    try:
        yield scheduler
    finally:
        scheduler.stop(pause_jobs=False)


def queue(store, workers=1, priority=0, **sections):
    spec = job(workers=workers, resources={"priority": priority}, **sections)
    return store.create(spec, PREPARING).id


def story(store, job_id):
    return states(json.loads(event.json) for event in store.events(job_id, 0, 1000)[1])


def reach(store, job_id, state):
    eventually(lambda: store.get(job_id).state == state, timeout=30)
