import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from skerry.job import JobState
from skerry_service.errors import Conflict, NotFound
from skerry_service.store import Store, open_database
from tests.cluster.samples import DATASET
from tests.planning.cases import job
from tests.service.records import PLAN, SPEC, SUCCEEDED, reports, started, step


def stored(store, job_id):
    return [json.loads(event.json) for event in store.events(job_id, 0, 1000)[1]]


def test_events_sent_twice_are_stored_once_and_numbered_without_a_gap(store):
    job_id = started(store)
    store.relay(job_id, 1, reports([(2, step(1)), (3, step(2))]))
    store.relay(job_id, 1, reports([(2, step(1)), (3, step(2)), (4, step(3))]))
    events = stored(store, job_id)
    assert [event["seq"] for event in events] == list(range(1, 8))
    assert [event["step"] for event in events if event["type"] == "step"] == [1, 2, 3]
    assert store.get(job_id).step == 3


def test_another_attempts_supervisor_is_not_heard(store):
    job_id = started(store)
    assert store.relay(job_id, 2, reports([(2, step(1))])).step == 0


def test_metrics_give_each_step_once_in_order_from_its_latest_attempt(store):
    job_id = started(store)
    steps = [step(1), step(2), step(3), step(2, attempt=2), step(3, attempt=2), step(4, attempt=2)]
    store.relay(job_id, 1, reports(enumerate([*steps, {"type": "eval", "step": 4, "loss": 1}], 2)))
    pages = [*store.metrics(job_id, 0, 2), *store.metrics(job_id, 2, 10)]
    found = [(event.step, json.loads(event.json)["attempt"]) for event in pages]
    assert found == [(1, 1), (2, 2), (3, 2), (4, 2)]


def test_a_number_that_is_not_finite_is_stored_as_null(store):
    job_id = started(store)
    store.relay(job_id, 1, reports([(2, step(1, loss=float("nan")))]))
    assert stored(store, job_id)[-1]["loss"] is None


def test_warnings_of_plan_and_workers_reach_the_job_once(store):
    job_id = store.create(SPEC, "Waiting.").id
    store.start(job_id, PLAN.model_copy(update={"warnings": ["slow link"]}))
    warnings = [{"type": "warning", "message": text} for text in ("nan", "slow link", "nan")]
    assert store.relay(job_id, 1, reports(enumerate(warnings, 1))).info().warnings == [
        "slow link",
        "nan",
    ]


def test_warnings_go_with_their_plan_and_at_a_resume_but_for_the_datas(store):
    job_id = store.create(SPEC, "Waiting.").id
    store.set_dataset(job_id, DATASET.model_copy(update={"warnings": ["cut"]}))
    store.start(job_id, PLAN.model_copy(update={"warnings": ["shrunk", "slow link"]}))
    store.relay(job_id, 1, reports([(1, {"type": "warning", "message": "nan"})]))
    store.lose(job_id, 1, "Gone.")
    store.settle(job_id)
    job = store.start(job_id, PLAN.model_copy(update={"warnings": ["slow link"]}))
    assert job.warnings == ["cut", "slow link", "nan"]
    store.head_for(job_id, JobState.PAUSED)
    store.settle(job_id)
    assert store.resume(job_id, SPEC, "Again.", ["new"]).warnings == ["cut", "new"]


def test_a_job_ends_only_when_settled_and_by_its_first_cause(store):
    job_id = started(store)
    store.relay(job_id, 1, reports([(2, SUCCEEDED)]))
    assert store.head_for(job_id, JobState.CANCELLED).state == "running"
    store.settle(job_id)
    info = store.get(job_id).info()
    assert info.state == "succeeded"
    assert info.created_at <= info.started_at <= info.finished_at
    assert info.finished_at.tzinfo == UTC


def test_a_finished_job_takes_no_event_and_no_other_state(store):
    job_id = started(store)
    store.head_for(job_id, JobState.FAILED, "bad \0 byte \udc80")
    store.settle(job_id)
    before = stored(store, job_id)
    store.relay(job_id, 1, reports([(2, step(1))]))
    with pytest.raises(Conflict, match="is failed, and cannot become starting"):
        store.start(job_id, PLAN)
    assert stored(store, job_id) == before
    assert store.get(job_id).reason == "bad ? byte ?"


def test_one_idempotency_key_makes_one_job_even_in_a_race(store):
    with ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(lambda _: store.create(SPEC, "Waiting.", "key").id, range(8)))
    assert len(ids) == 1
    with pytest.raises(Conflict, match="another spec"):
        store.create(job(batch=2), "Waiting.", "key")


def test_an_upload_is_needed_until_its_job_finishes(store):
    job_id = store.create(SPEC, "Waiting.", uploads=["a"]).id
    assert (store.needing("a", ["admin"]), store.needing("b", ["admin"])) == (job_id, None)
    store.head_for(job_id, JobState.CANCELLED)
    store.settle(job_id)
    assert store.needing("a", ["admin"]) is None


def test_a_deleted_job_leaves_nothing_to_the_next(store):
    old = store.create(SPEC, "Waiting.", "key", ["a"])
    store.head_for(old.id, JobState.CANCELLED)
    store.settle(old.id)
    store.delete(old.id)
    with pytest.raises(NotFound):
        store.get(old.id)
    new = store.create(SPEC, "Waiting.", "key")
    assert new.number > old.number
    assert len(stored(store, new.id)) == 1


def test_a_fall_back_takes_the_step_and_the_metrics_back(store):
    job_id = started(store)
    recovering = {"type": "state", "state": "recovering", "reason": "It died.", "attempt": 2}
    recovery = {"type": "recovery", "cause": "It died.", "rank": 0, "from_step": 1}
    job = store.relay(
        job_id, 1, reports(enumerate([step(1), step(2), step(3), recovering, recovery], 2))
    )
    assert (job.state, job.step, job.attempt) == ("recovering", 1, 2)
    assert [event.step for event in store.metrics(job_id, 0, 10)] == [1]


def test_only_a_new_step_gives_a_job_its_restarts_back(store):
    job_id = started(store)
    job = store.relay(job_id, 1, reports([(2, step(1)), (3, step(2))]))
    for redone, expected in (2, 1), (3, 0), (3, 1), (3, 2), (3, 3):
        store.lose(job_id, job.supervisor, "Lost.")
        store.settle(job_id)
        job = store.start(job_id, PLAN)
        assert (
            store.relay(job_id, job.supervisor, reports([(1, step(redone))])).restarts == expected
        )
    job = store.lose(job_id, job.supervisor, "Lost.")
    assert job.next_state == "failed" and "recovery.max_restarts is 3" in job.next_reason


@pytest.mark.parametrize(
    ("asked", "last_word", "expected"),
    [
        (["queued"], "paused", "queued"),
        (["queued", "paused"], "paused", "paused"),
        (["paused", "queued"], "paused", "paused"),
        (["paused", "cancelled"], "paused", "cancelled"),
        (["cancelled", "paused"], "paused", "cancelled"),
        (["paused"], "succeeded", "succeeded"),
        (["queued"], "failed", "failed"),
    ],
)
def test_an_end_goes_before_a_pause_and_that_before_a_preemption(store, asked, last_word, expected):
    job_id = started(store)
    for state in asked:
        job = store.head_for(job_id, JobState(state), save=state != "cancelled")
    assert job.ending == ("cancelled" in asked)
    assert store.relay(job_id, 1, reports([(2, {"type": "state", "state": last_word})])).ending
    store.settle(job_id)
    assert store.get(job_id).state == expected


def test_a_resumed_job_keeps_its_data_and_its_idempotency_key(store):
    job_id = store.create(SPEC, "Waiting.", "key").id
    store.set_dataset(job_id, DATASET.model_copy(update={"samples": 100}))
    store.head_for(job_id, JobState.CANCELLED)
    store.settle(job_id)
    longer = job(batch=10, train={"steps": None, "epochs": 1.1})
    resumed = store.resume(job_id, longer, "Waiting.")
    assert (resumed.state, resumed.steps, resumed.finished_at) == ("queued", 11, None)
    assert resumed.dataset == DATASET.model_copy(update={"samples": 100, "steps": 11})
    assert store.create(SPEC, "Waiting.", "key").id == job_id


def test_tokens_outlast_the_server_as_hashes_until_they_are_revoked(database_url):
    with open_database(database_url) as database:
        tokens = Store(database.engine).tokens
        kept, revoked = tokens.create("ada", admin=True), tokens.create("bo", admin=False)
        tokens.revoke("bo")
        after_restart = Store(database.engine).tokens
        assert after_restart.all() == tokens.all() == [after_restart.holder(kept.token)]
        assert after_restart.holder(kept.token).admin and not after_restart.holder(revoked.token)
        with database.engine.connect() as connection:
            stored = str(connection.exec_driver_sql("SELECT * FROM tokens").all())
    assert "ada" in stored and kept.token[4:] not in stored


def test_owners_use_and_limits_in_memory_are_those_in_the_database(database_url):
    with open_database(database_url) as database:
        store = Store(database.engine)
        store.tokens.create("ada", max_devices=3)
        for job_id in started(store), started(store):
            store.head_for(job_id, JobState.PAUSED)
            store.settle(job_id)
        started(store)
        now, restarted = datetime.now(UTC), Store(database.engine).owners
        assert store.owners.limits() == restarted.limits() == {"ada": 3}
        assert store.owners.use(now) == restarted.use(now) and restarted.use(now)["admin"] > 0


def test_keys_and_queues_are_each_owners_own(store):
    ids = [store.create(SPEC, "Waiting.", "key", owner=name).id for name in ("ada", "bo", "ada")]
    assert ids[0] == ids[2] != ids[1]
    assert [store.count_queued(name) for name in ("ada", "bo", "cy")] == [1, 1, 0]


def test_no_reason_or_warning_keeps_a_credential(store):
    job_id, said = started(store), "cannot reach sftp://ada:opensesame@shelf/a"
    events = [
        {"type": "warning", "message": said},
        {"type": "recovery", "cause": said, "from_step": 0},
        {"type": "state", "state": "failed", "reason": said},
    ]
    store.relay(job_id, 1, reports(enumerate(events, 2)))
    store.settle(job_id)
    kept = str(store.events(job_id, 0, 100)) + store.get(job_id).info().model_dump_json()
    assert "opensesame" not in kept and kept.count("sftp://[redacted]@shelf/a") == 5
