"""The shared storage on an S3 that fails now and then."""

import pytest

from skerry_worker import storage
from skerry_worker.errors import StorageError
from tests.data.stores import CUT_SHORT, RESET
from tests.data.test_remote import server, store, waits  # noqa: F401

CONTENT = bytes(range(256)) * 8


@pytest.mark.parametrize("fault", [429, 500, 503, RESET, CUT_SHORT])
def test_a_passing_error_changes_nothing(store, fault, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(storage, "READ_AHEAD_BYTES", 500)
    store.commit({})
    uri = "s3://shelf/job/part"

    def once(call):
        first = len(store.requests)
        store.fault = lambda number, path: fault if number == first else None
        return call()

    def write():
        with storage.publish(uri) as path:
            path.write_bytes(CONTENT)

    def borrow():
        with storage.borrow(uri) as path:
            return path.read_bytes()

    once(write)
    assert once(lambda: storage.exists(uri)) and not once(lambda: storage.exists(f"{uri}-2"))
    assert once(lambda: storage.names("s3://shelf/job")) == ["part"]
    assert once(borrow) == once(lambda: storage.fetch(uri)).read_bytes() == CONTENT
    with once(lambda: storage.open_file(uri)) as file:
        assert b"".join(once(lambda: file.read(700)) for _ in range(3)) == CONTENT


def test_an_outage_is_never_taken_for_absence(store):  # noqa: F811
    store.fault = lambda number, path: 503
    for look in storage.exists, storage.names, storage.fetch:
        with pytest.raises(StorageError):
            look("s3://shelf/data/a/rows.jsonl")
