import gzip
import random
import threading
import time
from itertools import pairwise

import huggingface_hub
import pytest
import s3fs

from skerry import retries, storage
from skerry.storage import StorageError
from skerry_worker.errors import InputError
from tests.data.sources import files_of
from tests.data.stores import CUT_SHORT, RESET, Store
from tests.data.test_formats import jsonl, parquet

HUB, S3 = "hf://datasets/own/set", "s3://shelf"
FILES = {
    "data/a/rows.jsonl": jsonl([{"text": "one"}]),
    "data/b/rows.parquet": parquet([{"text": "two"}]),
}
BOTH = ["o[ne$]", "t[wo$]"]
EITHER = pytest.mark.parametrize("root", [HUB, S3])


@pytest.fixture(scope="module")
def server():
    """The clients are pointed at it alone. S3's own retries are off, so that ours show."""
    with Store() as store, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=store.serve_forever, args=[0.01], daemon=True).start()
        hub = huggingface_hub.constants
        template = hub.HUGGINGFACE_CO_URL_TEMPLATE.replace(hub.ENDPOINT, store.url)
        patch.setattr(hub, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(hub, "ENDPOINT", store.url)
        patch.setattr(s3fs.S3FileSystem, "retries", 1)
        for name, value in {
            "HF_TOKEN": "test",
            "AWS_ENDPOINT_URL": store.url,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
        }.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield store
        store.shutdown()
    s3fs.S3FileSystem.clear_instance_cache()
    huggingface_hub.HfFileSystem.clear_instance_cache()


@pytest.fixture
def store(server):
    huggingface_hub.HfFileSystem.clear_instance_cache()
    server.clear()
    server.commit(FILES)
    return server


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """Threads that earlier tests left go on sleeping."""
    waits, sleep = [], time.sleep
    others = set(threading.enumerate()) - {threading.current_thread()}
    monkeypatch.setattr(
        "time.sleep", lambda s: (sleep if threading.current_thread() in others else waits.append)(s)
    )
    return waits


@EITHER
@pytest.mark.parametrize("path", ["", "/data/", "/data/*/rows.*", "/d*", "/**/rows.*"])
def test_a_folder_or_a_glob_gives_its_files_by_their_own_names(store, root, path):
    assert [each.name for each in files_of(root + path)] == [f"{root}/{name}" for name in FILES]


@pytest.mark.parametrize(
    "uri", [f"{HUB}/no.txt", f"{HUB}@absent/data", f"{HUB}s/data", f"{S3}/no.txt", f"{S3}/no/*"]
)
def test_what_is_absent_is_not_asked_for_again(store, waits, uri):
    with pytest.raises(InputError, match="found no file at"):
        files_of(uri)
    assert not waits


def test_the_hubs_api_calls_do_not_grow_with_the_files_or_the_parts(store, load, monkeypatch):
    monkeypatch.setattr("skerry_worker.corpus.formats.parts.PART_BYTES", 100)
    rows = [{"text": f"row {n}"} for n in range(120)]
    store.commit({f"data/{n}.jsonl": jsonl(rows[n::6]) for n in range(6)})
    assert load(f"{HUB}/data/*.jsonl")[0]["documents"] == 120
    calls = [path for path in store.requests if path.startswith("/api/datasets")]
    assert len(calls) <= 4 and len(store.requests) > 20


def commit_at_the_first_read(store):
    def fault(number, path):
        if path.endswith(".jsonl"):
            store.commit(FILES | {"data/a/rows.jsonl": jsonl([{"text": "new"}])})

    store.fault = fault


def test_the_hub_is_read_at_the_commit_that_was_listed(store, marked):
    commit_at_the_first_read(store)
    assert marked(f"{HUB}/data") == BOTH
    assert marked(f"{HUB}@main/data") == ["n[ew$]", "t[wo$]"]


def test_an_object_that_changes_while_it_is_read_is_refused(store, load):
    commit_at_the_first_read(store)
    with pytest.raises(InputError, match="changed while it was read"):
        load(f"{S3}/data")


def test_a_mirror_that_ignores_ranges_gives_the_same_text(store, tokens, monkeypatch):
    monkeypatch.setattr("skerry_worker.corpus.formats.parts.PART_BYTES", 30)
    store.commit({"a.jsonl": jsonl([{"text": letter} for letter in "abcdef"])})
    store.honours_ranges = False
    assert tokens(f"{HUB}/a.jsonl")[::2] == [*b"abcdef"]


@EITHER
@pytest.mark.parametrize("fault", [429, 503, RESET, CUT_SHORT])
def test_a_passing_error_at_every_request_changes_nothing(store, marked, waits, root, fault):
    # Twice, since aiohttp tries a reset connection once more by itself.
    store.fault = lambda _, path: fault if store.requests.count(path) <= 2 else None
    assert marked(f"{root}/data") == BOTH
    assert len(waits) >= 3


@EITHER
def test_an_error_in_the_middle_of_a_file_repeats_and_skips_no_byte(
    store, tokens, waits, root, monkeypatch
):
    monkeypatch.setattr("skerry_worker.corpus.files.remote.READ_AHEAD_BYTES", 64)
    text = random.Random(0).randbytes(10_000).hex() + "\n"
    store.commit({"a.txt.gz": gzip.compress(text.encode())})
    store.fault = lambda number, path: CUT_SHORT if number % 2 and path.endswith(".gz") else None
    assert tokens(f"{root}/a.txt.gz") == [*text.encode(), 256]
    assert len(waits) > 1


@pytest.mark.parametrize("path", ["data", "data/*/rows.*", "d*/*", "**/rows.*"])
def test_no_failed_request_makes_a_listing_shorter(store, path):
    files_of(f"{S3}/{path}")
    for failing in range(len(store.requests)):
        store.requests.clear()
        store.fault = lambda number, _, failing=failing: 500 if number == failing else None
        assert len(files_of(f"{S3}/{path}")) == 2


@EITHER
@pytest.mark.parametrize(("status", "attempts"), [(502, retries.ATTEMPTS), (403, 1)])
def test_an_error_that_stays_names_the_file_after_ever_longer_waits(
    store, load, waits, root, status, attempts
):
    store.fault = lambda _, path: status if path.endswith(".jsonl") else None
    with pytest.raises(InputError, match=r"a/rows\.jsonl: the worker cannot read it"):
        load(f"{root}/data")
    assert sum(path.endswith(".jsonl") for path in store.requests) == attempts
    assert all(shorter < longer for shorter, longer in pairwise(waits[:-1]))


@pytest.mark.parametrize(
    ("root", "headers"),
    [(S3, {"Retry-After": 40}), (HUB, {"Retry-After": 40}), (HUB, {"RateLimit": '"api";r=0;t=40'})],
)
def test_the_wait_is_as_long_as_the_server_asks(store, waits, root, headers):
    store.fault, store.fault_headers = lambda number, _: None if number else 429, headers
    assert len(files_of(f"{root}/data")) == 2
    assert len(waits) == 1 and 40 <= waits[0] <= 41


@pytest.mark.parametrize("fault", [429, 500, 503, RESET, CUT_SHORT])
def test_a_passing_error_of_the_storage_changes_nothing(store, fault, monkeypatch):
    monkeypatch.setattr(storage, "READ_AHEAD_BYTES", 500)
    store.commit({})
    content = bytes(range(256)) * 8
    uri = "s3://shelf/job/part"

    def once(call):
        first = len(store.requests)
        store.fault = lambda number, path: fault if number == first else None
        return call()

    def write():
        with storage.publish(uri) as path:
            path.write_bytes(content)

    def borrow():
        with storage.borrow(uri) as path:
            return path.read_bytes()

    once(write)
    assert once(lambda: storage.exists(uri)) and not once(lambda: storage.exists(f"{uri}-2"))
    assert once(lambda: storage.names("s3://shelf/job")) == ["part"]
    assert once(borrow) == once(lambda: storage.fetch(uri)).read_bytes() == content
    with once(lambda: storage.open_file(uri)) as file:
        assert b"".join(once(lambda: file.read(700)) for _ in range(3)) == content


def test_an_outage_is_never_taken_for_absence(store):
    store.fault = lambda number, path: 503
    for look in storage.exists, storage.names, storage.fetch:
        with pytest.raises(StorageError):
            look("s3://shelf/data/a/rows.jsonl")
