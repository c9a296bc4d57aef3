"""The loop's answers to what a real cluster cannot be made to do on cue."""

import threading
import time

import pytest

from skerry.cluster import ClusterInfo
from skerry.job import JobState
from skerry_service.admission import Admission
from skerry_service.cluster import ClusterError, DevicesTaken
from skerry_service.planning import Speeds
from skerry_service.scheduling import preparation
from skerry_service.scheduling import scheduler as scheduling_loop
from skerry_service.scheduling.preparation import PREPARING
from skerry_service.sources import Sources
from tests.cluster.samples import DATASET
from tests.planning.cases import LLAMA_8B, cluster, job
from tests.service.pretend import one_database, queue, reach, scheduling, story
from tests.service.process import eventually
from tests.service.records import PLAN, SUCCEEDED, started

pytestmark = one_database


def test_a_job_larger_than_an_autoscaling_cluster_raises_demand_until_it_starts(store, ray):
    job_id = queue(store, workers=4)
    with scheduling(store, ray) as scheduler:
        eventually(lambda: ray.asked == 4)
        ray.slots = 4
        scheduler.wake()
        reach(store, job_id, "running")
        eventually(lambda: ray.asked == 0)


def test_the_autoscaler_is_asked_for_all_that_a_plan_with_auto_degrees_takes(store, ray):
    nodes = cluster([(3, 8)], gpu_gib=40)
    ray.info = lambda: ClusterInfo(blocks=[], nodes=nodes, gpus=8, autoscaling=True)
    ray.probe = lambda *_: LLAMA_8B
    ray.speeds = lambda device: Speeds()
    ray.storage.try_writing = lambda: None  # as an object store, which has room for any model
    job_id = queue(store, workers=None, parallel="auto")
    with scheduling(store, ray):
        assert eventually(lambda: ray.asked) == 4
    assert "needs 4 GPUs" in store.get(job_id).reason


def test_slow_data_holds_up_nobody_and_cancel_stops_its_preparation(store, ray):
    slow, quick = queue(store, priority=1), queue(store, workers=2)
    ray.slow_data[slow] = None
    with scheduling(store, ray) as scheduler:
        reach(store, quick, "running")
        killed = eventually(lambda: ray.slow_data[slow])
        assert "25% of 20.0 MB" in store.get(slow).reason
        store.head_for(slow, JobState.CANCELLED)
        scheduler.wake()
        reach(store, slow, "cancelled")
        assert killed.is_set()


@pytest.mark.parametrize(
    ("call", "error", "reason"),
    [
        ("launch", DevicesTaken("Taken."), "Taken."),
        ("info", ClusterError(), "Ray does not answer"),
        ("prepare", ClusterError(), "once Ray answers"),
    ],
)
def test_a_job_that_cannot_be_placed_just_now_says_why_and_starts_later(
    store, ray, monkeypatch, call, error, reason
):
    monkeypatch.setattr(preparation, "_RETRY_S", 0.1)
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


def test_probes_that_hang_hold_up_the_queue_only_for_a_while(store, ray, monkeypatch):
    monkeypatch.setattr(preparation, "PATIENCE_S", 0.2)
    stuck = [queue(store) for _ in range(preparation.MAX_STARTING + 1)]
    store.set_dataset(stuck[0], DATASET)
    ray.slow_models = dict.fromkeys(stuck, gate := threading.Event())
    behind = queue(store)
    with scheduling(store, ray):
        reach(store, behind, "running")
        gate.set()
        eventually(lambda: "running" in {store.get(job_id).state for job_id in stuck})


def test_a_launch_that_a_killed_server_began_is_adopted_if_ray_made_it_and_else_made_again(
    store, ray
):
    made, lost = (queue(store, recovery={"max_restarts": 0}) for _ in range(2))
    for job_id in (made, lost):
        store.set_dataset(job_id, DATASET)
        store.set_launching(job_id, PLAN)
    ray.held[made] = 1
    with scheduling(store, ray):
        for job_id in (made, lost):
            reach(store, job_id, "running")
            assert store.get(job_id).attempt == 1
    assert len(ray.launches) == 1


def test_a_preemption_that_a_killed_server_began_is_finished_by_the_next(store, ray):
    low, ray.saves = queue(store, workers=2), False
    with scheduling(store, ray):
        reach(store, low, "running")
        high = queue(store, priority=1)
        eventually(lambda: store.get(low).saving)
    ray.saves = True
    with scheduling(store, ray):
        reach(store, high, "running")
        eventually(lambda: "Place 1" in store.get(low).reason)
        assert store.get(low).reason.startswith(f"It was preempted by {high}")
        store.head_for(high, JobState.CANCELLED)
        reach(store, low, "running")
    assert story(store, low) == ["queued", "starting", "running"] * 2


def test_the_loop_rests_while_an_urgent_and_a_recovering_job_wait_for_one_that_saves(store, ray):
    ray.slots, ray.saves = 4, False
    recovering, saving = (queue(store, workers=2, parallel={"data": 2}) for _ in range(2))
    with scheduling(store, ray):
        for job_id in (recovering, saving):
            reach(store, job_id, "running")
        ray.lose_slots(recovering, 2)
        eventually(lambda: store.get(recovering).waiting)
        queue(store, workers=2, priority=1)
        eventually(lambda: store.get(saving).saving)
        looks, info = [], ray.info
        ray.info = lambda: looks.append(time.monotonic()) or info()
        eventually(lambda: len(looks) > 20)
    assert looks[20] - looks[0] > 15 * scheduling_loop._TICK_S


def test_an_auto_job_goes_on_with_the_workers_that_are_left_ahead_of_the_queue(store, ray):
    ray.slots = 6
    job_id = queue(store, workers=6, parallel={"tensor": 2})
    with scheduling(store, ray):
        reach(store, job_id, "running")
        later = queue(store, workers=2)
        eventually(lambda: "Place 1" in store.get(later).reason)
        ray.lose_slots(job_id, 1)
        eventually(lambda: story(store, job_id)[-2:] == ["recovering", "running"])
    info = store.get(job_id).info()
    assert (info.plan.parallel.data, info.attempt, store.get(later).state) == (2, 2, "queued")
    assert any("4 of its 6 workers" in warning for warning in info.warnings)
    assert (ray.launches[1]["restarts"], ray.launches[1]["cause"]["rank"]) == (1, 1)


def test_a_fixed_job_waits_for_its_nodes_says_why_and_spends_one_restart(store, ray):
    job_id = queue(store, workers=2, parallel={"data": 2}, recovery={"max_restarts": 1})
    with scheduling(store, ray):
        reach(store, job_id, "running")
        ray.lose_slots(job_id, 1)
        eventually(lambda: "the cluster has 1" in (store.get(job_id).reason or ""))
        waiting = store.get(job_id)
        assert (waiting.state, waiting.workers) == ("recovering", [])
        assert waiting.reason.startswith("Gone. ") and "10.0.0.1 (block b)" in waiting.reason
        ray.slots = 2
        reach(store, job_id, "running")
        del ray.held[job_id]
        reach(store, job_id, "failed")
    assert "recovery.max_restarts is 1" in store.get(job_id).reason


def test_a_job_is_not_running_while_ray_is_silent_and_keeps_a_supervisor_that_lives(store, ray):
    job_id = queue(store, recovery={"max_restarts": 0})
    with scheduling(store, ray):
        reach(store, job_id, "running")
        ray.errors["poll"] = ClusterError()
        reach(store, job_id, "recovering")
        ray.errors.clear()
        reach(store, job_id, "running")
    assert len(ray.launches) == 1


def test_after_a_lost_head_an_auto_job_gives_the_nodes_time_to_return(store, ray):
    job_id = queue(store, workers=2)
    with scheduling(store, ray):
        reach(store, job_id, "running")
        ray.slots, ray.held = 1, {}
        eventually(lambda: "head was lost. The job needs 2" in (store.get(job_id).reason or ""))
        ray.slots = 2
        reach(store, job_id, "running")
    assert ray.held == {job_id: 2}


@pytest.mark.parametrize("state", [JobState.PAUSED, JobState.CANCELLED])
def test_a_job_that_waits_to_recover_can_be_stopped(store, ray, state):
    job_id = queue(store, parallel={"data": 2}, workers=2)
    with scheduling(store, ray):
        reach(store, job_id, "running")
        ray.lose_slots(job_id, 1)
        reach(store, job_id, "recovering")
        store.head_for(job_id, state, save=state == "paused")
        reach(store, job_id, state)
    assert not ray.held


@pytest.mark.parametrize("moment", ["queued", "tokenizing", "waiting", "running"])
def test_a_link_that_is_turned_outwards_after_the_submit_fails_the_job(
    store, ray, tmp_path, moment
):
    root = tmp_path / "root"
    for folder in ("model", "data"):
        (root / folder).mkdir(parents=True)
    link = root / ("data/a.txt" if moment in ("queued", "tokenizing") else "model/config.json")
    admission = Admission(ray, Sources(ray.storage, [root]))
    spec = job(workers=1)
    spec.model.name, spec.data.train = str(root / "model"), str(root / "data")
    job_id = store.create(spec, PREPARING).id

    def turn(*_):
        link.symlink_to(tmp_path / "private")
        return DATASET

    ray.slots = 0 if moment == "waiting" else 2
    if moment == "queued":
        turn()
        ray.probe = ray.prepare = None  # nothing may be read
    elif moment == "tokenizing":
        ray.prepare = turn
    with scheduling(store, ray, admission.confine):
        if moment == "waiting":
            eventually(lambda: ray.asked)
            turn()
            ray.slots = 2
        elif moment == "running":
            reach(store, job_id, "running")
            turn()
            ray.events[job_id].append(SUCCEEDED)
        reach(store, job_id, "failed")
    assert f"through the link {link}" in store.get(job_id).reason
    assert len(ray.launches) == (moment == "running")
    assert bool(store.get(job_id).dataset) == (moment in ("waiting", "running"))
