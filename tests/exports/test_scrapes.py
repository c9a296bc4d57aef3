"""What a scrape says of a real store, and of a cluster that is given."""

import math
import threading
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import event, update

from skerry.cluster import Block, ClusterInfo, Node
from skerry.job import JobState
from skerry_service.cluster import ClusterError
from skerry_service.exports import cluster_metrics
from skerry_service.exports.monitor import Monitor
from skerry_service.store import Job, census
from tests.exports.scrapes import Scrape, promtool, tell
from tests.service.records import PLAN, RUNNING, SPEC, started, step

CLUSTER = ClusterInfo(
    blocks=[
        Block(name="a", nodes=["1", "2"], gpus=16, free_gpus=6, cpus=64, free_cpus=54),
        Block(name="b", nodes=["3"], cpus=4, free_cpus=0),
    ],
    nodes=[],
    unreachable=[Node(id="4", address="d", block="a"), Node(id="5", address="e", block="c")],
)
RECOVERY = {"type": "recovery", "cause": "rank 0 died", "from_step": 1}
one_database = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def scraper(store, info=lambda: CLUSTER):
    monitor = Monitor(store, info)
    return lambda: Scrape(monitor.scrape())


def at(seconds):
    return {"time": datetime.fromtimestamp(seconds, UTC)}


def stop(store, job_id, state):
    store.head_for(job_id, state)
    store.settle(job_id)


def set_columns(store, job_id, **values):
    with store.reading() as session:
        session.execute(update(Job).where(Job.id == job_id).values(values))
        session.commit()


def test_a_live_job_shows_its_last_step_and_the_same_after_a_restart(store):
    scrape, job_id = scraper(store), started(store)
    assert (scrape()("job_step"), scrape()("job_recoveries_total")) == (0, 0)
    assert scrape()("job_loss") is scrape()("job_last_checkpoint_timestamp_seconds") is None

    tell(store, job_id, step(1), {"type": "checkpoint", "step": 1} | at(100), step(2), step(3))
    assert scrape()("job_step", job_id=job_id, name=job_id, owner="admin") == 3
    tell(store, job_id, {"type": "state", "state": "recovering"}, RECOVERY, RUNNING | at(200))
    assert (scrape()("job_step"), scrape()("job_recoveries_total")) == (1, 1)
    parts = {"data_s": 0.1, "compute_s": 0.2, "comm_wait_s": 0.3, "update_s": 0.4, "mfu": 0.5}
    parts["metrics"] = {"router_loss": 2.0}
    last = step(2, 2, loss=2.5) | parts | {"in_block_bytes": 7, "cross_block_bytes": 9} | at(300)
    tell(store, job_id, last, {"type": "eval", "step": 2, "loss": 3.5}, RUNNING | {"reason": "x"})

    for seen in scrape(), scraper(store)():
        assert (seen("job_step"), seen("job_loss"), seen("job_eval_loss")) == (2, 2.5, 3.5)
        assert (seen("job_recoveries_total"), seen("job_mfu_ratio")) == (1, 0.5)
        assert seen("job_objective", metric="router_loss") == 2
        assert seen("job_last_checkpoint_timestamp_seconds") == 100
        assert seen("job_state_since_timestamp_seconds", state="running") == 200
        assert seen("job_last_step_timestamp_seconds") == 300
        times = {each.labels["part"]: each.value for each in seen.matching("job_step_seconds")}
        assert times == {"data": 0.1, "compute": 0.2, "comm_wait": 0.3, "update": 0.4}
        assert seen("job_step_bytes", network="in_block") == 7
        assert seen("job_step_bytes", network="cross_block") == 9
    promtool("check", "metrics", text=seen.text)


def test_a_loss_that_was_not_finite_between_two_scrapes_is_seen(store):
    scrape, job_id = scraper(store), started(store)
    tell(store, job_id, step(1, loss=None))
    assert math.isnan(scrape()("job_loss"))
    tell(store, job_id, step(2) | {"grad_norm": None}, *map(step, range(3, 101)))
    assert scrape()("job_nonfinite_steps") == 2
    tell(store, job_id, step(101))
    assert scrape()("job_nonfinite_steps") == scraper(store)()("job_nonfinite_steps") == 1


def test_the_longest_wait_counts_from_when_a_job_last_joined_the_queue(store):
    scrape, long_ago = scraper(store), datetime.now(UTC) - timedelta(days=1)
    assert scrape()("queue_longest_wait_seconds") == 0
    resumed, preempted = store.create(SPEC, "Waiting.").id, started(store)
    stop(store, resumed, JobState.PAUSED)
    store.resume(resumed, SPEC, "Waiting.")
    stop(store, preempted, JobState.QUEUED)
    for job_id in resumed, preempted:
        set_columns(store, job_id, created_at=long_ago)
    assert 0 < scrape()("queue_longest_wait_seconds") < 3600
    set_columns(store, store.create(SPEC, "Waiting.").id, created_at=long_ago)
    assert scrape()("queue_longest_wait_seconds") > 24 * 3600


def test_each_start_counts_once_and_no_counter_falls_when_a_job_is_deleted(store):
    started(store)  # under the server before
    scrape, job_id = scraper(store), store.create(SPEC, "Waiting.").id
    set_columns(store, job_id, created_at=datetime.now(UTC) - timedelta(seconds=1000))
    store.start(job_id, PLAN)
    assert scrape()("queue_wait_seconds_count") == scrape()("queue_wait_seconds_count") == 1
    stop(store, job_id, JobState.CANCELLED)
    store.delete(job_id)
    seen = scrape()
    assert 1000 <= seen("queue_wait_seconds_sum") < 2000
    assert seen("queue_wait_seconds_count") == 1


def test_only_live_jobs_and_the_latest_failures_have_series(store, monkeypatch):
    monkeypatch.setattr(census, "FAILURES_SHOWN", 2)
    scrape, live, failed = scraper(store), started(store), [started(store) for _ in range(3)]
    store.create(SPEC, "Waiting.")
    for state in JobState.PAUSED, JobState.SUCCEEDED, JobState.CANCELLED:
        stop(store, started(store), state)
    for job_id in failed:
        stop(store, job_id, JobState.FAILED)

    def shown():
        return {sample.labels.get("job_id") for sample in scrape().samples} - {None}

    counts = {sample.labels["state"]: sample.value for sample in scrape().matching("jobs")}
    assert counts == dict.fromkeys(JobState, 1) | {"failed": 3, "starting": 0, "recovering": 0}
    assert shown() == {live, *failed[1:]}
    store.resume(failed[2], SPEC, "Waiting.")
    set_columns(store, failed[1], finished_at=datetime.now(UTC) - timedelta(hours=2))
    assert shown() == {live, failed[0]}


@one_database
def test_a_scrape_reads_no_event_twice(store):
    scrape, job_id, statements = scraper(store), started(store), []
    tell(store, job_id, *map(step, range(1, 10)))
    with store.reading() as session:
        event.listen(session.bind, "before_cursor_execute", lambda *a: statements.append(a[2]))
    scrape()
    assert any("FROM events" in statement for statement in statements)
    statements.clear()
    assert scrape()("job_loss") == 1
    assert not any("FROM events" in statement for statement in statements)


@one_database
def test_any_name_is_a_label(store):
    name = 'a "b" \\n {c},d=\u2028 å 🌊\\'
    store.start(store.create(SPEC.model_copy(update={"name": name}), "Waiting.").id, PLAN)
    seen = scraper(store)()
    assert seen("job_step", name=name) == 0
    promtool("check", "metrics", text=seen.text)


@one_database
def test_devices_and_nodes_are_counted_by_block(store):
    seen = scraper(store)()

    def values(metric):
        return {tuple(each.labels.values()): each.value for each in seen.matching(metric)}

    assert seen("ray_up") == 1
    assert values("devices") == {("a", "cuda"): 16, ("a", "cpu"): 64, ("b", "cpu"): 4}
    assert values("devices_free") == {("a", "cuda"): 6, ("a", "cpu"): 54, ("b", "cpu"): 0}
    assert values("nodes") == {("a",): 2, ("b",): 1, ("c",): 0}
    assert values("nodes_unreachable") == {("a",): 1, ("b",): 0, ("c",): 1}


@one_database
def test_a_ray_that_hangs_or_refuses_is_down_and_is_asked_once_at_a_time(store, monkeypatch):
    monkeypatch.setattr(cluster_metrics, "ANSWER_S", 0.05)
    calls, thaw = [], threading.Event()

    def info():
        calls.append(threading.current_thread())
        thaw.wait(60)
        if len(calls) == 2:
            raise ClusterError("Ray's head has died.")
        return CLUSTER

    scrape = scraper(store, info)
    started(store)
    for seen in scrape(), scrape():
        assert (seen("ray_up"), seen("devices"), seen("jobs", state="running")) == (0, None, 1)
    [call] = calls
    monkeypatch.undo()
    thaw.set()
    call.join(60)
    assert [scrape()("ray_up"), scrape()("ray_up")] == [0, 1]
