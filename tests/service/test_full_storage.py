"""A real file system that fills up, or turns read-only, under running jobs."""

import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.rigs.blocks import require_rigs
from tests.service.jobs import ENDLESS, assert_unbroken, problem
from tests.service.process import PACED, ServerProcess

MOUNT = 'mount -t tmpfs -o size=8m tmpfs "$0" && exec "$@"'
UNSAVED = {"checkpoint": {"every": None}}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """With one slot, and a storage of 8 MB that only its own processes see."""
    require_rigs()
    home = tmp_path_factory.mktemp("home")
    options = "--slots", 1, "--data-root", tmp_path_factory.getbasetemp()
    server = ServerProcess(home, *options, tasks=PACED)
    server.storage.mkdir()
    server.command[:0] = ["unshare", "--mount", "sh", "-c", MOUNT, str(server.storage)]
    with server:
        yield server


@contextmanager
def full(server, but=0):
    filler = Path(f"/proc/{server.process.pid}/root{server.storage}/filler")
    with filler.open("wb", buffering=0) as file:
        with suppress(OSError):
            while file.write(bytes(2**16)):
                pass
        file.truncate(file.tell() - but)
    try:
        yield
    finally:
        filler.unlink()


@contextmanager
def read_only(server):
    def remount(mode):
        inside = ["nsenter", "--mount", f"--target={server.process.pid}"]
        subprocess.run([*inside, "mount", "-o", f"remount,{mode}", server.storage], check=True)

    remount("ro")
    try:
        yield
    finally:
        remount("rw")


def saying(jobs, job_id, words):
    return jobs.until(job_id, lambda job: words in (job["reason"] or ""))


def test_a_pause_a_preemption_and_new_jobs_wait_for_room_and_lose_no_step(jobs, service):
    job_id = jobs.submit(ENDLESS, **UNSAVED)
    jobs.training(job_id)
    with full(service):
        jobs.api.post(f"/jobs/{job_id}/pause").raise_for_status()
        waiting = saying(jobs, job_id, "No space left on device")
        assert waiting["state"] == "running" and f"save step {waiting['step']}" in waiting["reason"]
    assert jobs.until(job_id, lambda job: job["state"] == "paused")["step"] == waiting["step"]

    with full(service):
        jobs.resume(job_id)
        assert saying(jobs, job_id, "takes no writes: No space left")["state"] == "queued"
    jobs.training(job_id, waiting["step"] + 1)

    # Room for the urgent job's model, and none for the other's checkpoint.
    with full(service, but=100_000):
        roomy = jobs.submit(priority=2)
        assert saying(jobs, roomy, "that its checkpoint takes")["state"] == "queued"
        assert jobs.cancel(roomy) and jobs.get(job_id)["reason"] is None
        urgent = jobs.submit(priority=1, **UNSAVED)
        waiting = saying(jobs, job_id, "No space left on device")
    assert jobs.finished(urgent)["state"] == "succeeded"
    jobs.training(job_id, waiting["step"] + 1)
    jobs.cancel(job_id)
    assert_unbroken(list(jobs.events(job_id)))


def test_new_data_is_prepared_once_there_is_room(jobs, service):
    jobs.corpus.write_text("Words that no job has read before. " * 20)
    with full(service):
        job_id = jobs.submit()
        assert saying(jobs, job_id, "once there is room")["state"] == "queued"
    assert jobs.finished(job_id)["state"] == "succeeded"


def test_a_finished_job_waits_for_room_for_its_model(jobs, service):
    jobs.finished(jobs.submit())  # so that its tokens are there
    with full(service, but=45_056):  # enough to start, and to write the weights alone
        job_id = jobs.submit(**UNSAVED)
        assert saying(jobs, job_id, "It waits to write its model")["step"] == 3
    assert jobs.finished(job_id)["state"] == "succeeded"
    assert_unbroken(list(jobs.events(job_id)))
    assert jobs.api.get(f"/jobs/{job_id}/artifacts/config.json").json()["hidden_size"] == 16


def test_read_only_storage_is_named_and_nothing_is_lost(jobs, service):
    job_id, upload = jobs.submit(ENDLESS), jobs.upload(b"some text")
    jobs.training(job_id)
    jobs.pause(job_id)
    jobs.cancel(job_id)
    with read_only(service):
        for answer in (
            jobs.api.delete(f"/jobs/{job_id}"),
            jobs.api.delete(f"/files/{upload}"),
            jobs.api.put(f"/files/{'0' * 64}", content=b"more"),
        ):
            assert "Read-only file system" in problem(answer, 507)["detail"]
        jobs.resume(job_id)
        saying(jobs, job_id, "Read-only file system")
    jobs.training(job_id, jobs.get(job_id)["step"] + 1)
    jobs.cancel(job_id)
    assert_unbroken(list(jobs.events(job_id)))
    jobs.api.delete(f"/files/{upload}").raise_for_status()


def test_a_database_on_a_full_disk_still_records_what_happens(tmp_path):
    require_rigs()
    script = f"""
from contextlib import suppress
from skerry.job import JobState
from skerry_service.store import Store, open_database
from tests.service.records import reports, started, step

with open_database("sqlite:///{tmp_path}/skerry.db") as database:
    store = Store(database.engine)
    store.reserve.top_up()
    with suppress(OSError), open("{tmp_path}/filler", "wb", buffering=0) as file:
        while file.write(bytes(4096)):
            pass
    job_id = started(store)
    for first in range(1, 5000, 10):
        store.relay(job_id, 1, reports((n + 1, step(n)) for n in range(first, first + 10)))
    store.reserve.top_up()
    print(store.head_for(job_id, JobState.PAUSED, save=True).step)
"""
    command = ["unshare", "--mount", "sh", "-c", MOUNT.replace("8m", "80m"), tmp_path]
    assert subprocess.check_output([*command, sys.executable, "-c", script]) == b"5000\n"
