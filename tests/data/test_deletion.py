"""Deleted data leaves the token cache, as soon as no job can go on from it."""

import shutil
from pathlib import Path

import pytest

from skerry.job import JobState
from skerry.messages.dataset import Dataset
from skerry_service.store import Store, open_database
from skerry_service.token_cache import TokenCache
from tests.data.test_version_1 import WRITTEN, stored
from tests.service.records import PLAN, SPEC, SUCCEEDED, reports


@pytest.fixture
def store(tmp_path):
    with open_database(f"sqlite:///{tmp_path}/skerry.db") as database:
        yield Store(database.engine)


@pytest.fixture
def new_cache(store, storage):
    return lambda: TokenCache(store, storage)


@pytest.fixture
def job(store, load, upload):
    """A job in that state, on an upload of that text. Returns its id and the upload's hash."""

    def job(text, state=JobState.SUCCEEDED):
        sha256 = upload(text)
        job_id = store.create(SPEC, "Waiting.", uploads=[sha256]).id
        store.set_dataset(job_id, load(f"upload://{sha256}/a.txt")[0])
        end(store, job_id, state)
        return job_id, sha256

    return job


@pytest.fixture
def holds(storage):
    """Whether any file of the cache has the tokens of a text's second to fifth bytes."""

    def holds(text):
        words = b"".join(byte.to_bytes(4, "little") for byte in text[1:5])
        files = filter(Path.is_file, Path(storage, "tokens").rglob("*"))
        return any(words in file.read_bytes() for file in files)

    return holds


def end(store, job_id, state):
    if state == JobState.SUCCEEDED:
        store.relay(job_id, store.start(job_id, PLAN).supervisor, reports([(1, SUCCEEDED)]))
    else:
        store.head_for(job_id, state)
    store.settle(job_id)
    assert store.get(job_id).state == state


def delete(store, cache, job_id):
    job = store.get(job_id)
    store.delete(job_id)
    cache.delete_job(job)


def test_an_uploads_tokens_go_with_it_and_no_others(job, new_cache, holds):
    (_, sha256), _ = job(b"secret"), job(b"public")
    assert holds(b"secret")
    new_cache().delete_upload(sha256)
    assert not holds(b"secret") and holds(b"public")


def test_shared_samples_go_with_their_last_job(store, job, new_cache, holds):
    (first, _), (second, _), cache = job(b"secret"), job(b"secret"), new_cache()
    delete(store, cache, first)
    assert holds(b"secret")
    delete(store, cache, second)
    assert not holds(b"secret")


@pytest.mark.parametrize("state", [JobState.PAUSED, JobState.FAILED, JobState.CANCELLED])
def test_a_job_that_can_go_on_keeps_its_samples_until_it_has(store, job, new_cache, holds, state):
    (job_id, sha256), cache = job(b"secret", state), new_cache()
    cache.delete_upload(sha256)
    cache.catch_up()
    assert holds(b"secret")
    store.resume(job_id, SPEC, "Waiting.")
    end(store, job_id, JobState.SUCCEEDED)
    cache.catch_up()
    assert not holds(b"secret")


def test_a_deletion_waits_for_a_preparation_even_across_a_restart(store, job, new_cache, holds):
    _, sha256 = job(b"secret")
    store.create(SPEC, "Waiting for room, which holds nothing up.")
    with (cache := new_cache()).preparing():
        cache.delete_upload(sha256)
        assert holds(b"secret")
        new_cache().catch_up()  # as the next server would
        assert not holds(b"secret")
    _, sha256 = job(b"secret")
    with cache.preparing():
        cache.delete_upload(sha256)
    assert not holds(b"secret")


def test_entries_of_version_1_go_unless_a_job_names_them(store, storage, new_cache):
    shutil.copytree(WRITTEN / "storage", storage)
    dataset, paused = Dataset(**stored("files")["dataset"]), store.create(SPEC, "Waiting.").id
    store.set_dataset(paused, dataset)
    end(store, paused, JobState.PAUSED)
    new_cache().delete_upload("0" * 64)
    left = {path.name for path in Path(storage, "tokens").iterdir()}
    assert left == {dataset.eval_key, *(source.key for source in dataset.sources)}


def test_entries_that_another_databases_jobs_may_need_stay(job, load, write, new_cache, holds):
    load(write("a.txt", "theirs"))
    write("storage/jobs/job-unknown/checkpoints/step-1/index.json", "{}")
    new_cache().delete_upload(job(b"secret")[1])
    assert holds(b"theirs") and not holds(b"secret")
