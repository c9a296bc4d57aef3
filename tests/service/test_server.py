"""Starting, killing and stopping the server."""

import signal
import socket
import subprocess
import sys
from contextlib import suppress

import httpx
import psutil
import pytest

from skerry_service.server import StartError, embedded
from tests.service.jobs import ENDLESS, Jobs, assert_unbroken, problem
from tests.service.process import ServerProcess


@pytest.fixture
def jobs(tmp_path):
    server = ServerProcess(tmp_path / "home", "--slots", "2", "--data-root", tmp_path)
    with server:
        yield Jobs(server, tmp_path)


def refusal(home, *options):
    server = ServerProcess(home, *options)
    result = subprocess.run(
        server.command, env=server.environment, capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 2 and "Traceback" not in result.stderr, result.stderr
    return " ".join(result.stderr.split())


def named(server, fragment):
    def matches(process):
        with suppress(psutil.NoSuchProcess):
            return fragment in " ".join(process.cmdline()[:1])

    [process] = filter(matches, server.descendants())
    return process


def test_a_second_server_on_one_database_is_kept_out(service, tmp_path):
    message = refusal(tmp_path, "--database", f"sqlite:///{service.home}/skerry.db")
    assert f"Another Skerry server (process {service.process.pid} " in message


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Cannot listen on 127.0.0.1:{port}" in refusal(tmp_path, "--port", port)


def test_a_data_root_must_be_a_folder(tmp_path):
    with pytest.raises(StartError, match="--data-root"), embedded(data_roots=[tmp_path / "absent"]):
        pass


@pytest.mark.exhaustive
def test_a_job_goes_on_through_a_killed_server_a_clean_stop_and_a_lost_head(jobs):
    server = jobs.server
    job_id = jobs.submit(ENDLESS, priority=1, checkpoint={"every": 20})
    before = jobs.training(job_id)
    queued = jobs.submit(workers=2)
    server.stop(signal.SIGKILL)
    other_database = f"sqlite:///{server.home}/other.db"
    assert "another database left its Ray" in refusal(server.home, "--database", other_database)
    server.start()
    after = jobs.training(job_id, step=jobs.get(job_id)["step"] + 10)
    assert (after["state"], after["attempt"], after["workers"]) == ("running", 1, before["workers"])

    # A frozen rank holds the pause open, so that the server dies in the middle of it.
    rank = psutil.Process(after["workers"][0]["pid"])
    rank.suspend()
    with pytest.raises(httpx.ReadTimeout):
        jobs.api.post(f"/jobs/{job_id}/pause", timeout=1)
    assert "still stopping" in problem(jobs.api.post(f"/jobs/{job_id}/resume"), 409)["detail"]
    server.stop(signal.SIGKILL)
    rank.resume()
    server.start()
    paused = jobs.until(job_id, lambda job: job["state"] == "paused")
    assert jobs.finished(queued)["state"] == "succeeded"

    jobs.resume(job_id)
    stream = jobs.events(job_id)
    next(event for event in stream if event["type"] == "step" and event["step"] > paused["step"])
    assert server.stop(signal.SIGINT) == 0
    assert "end" not in {event["type"] for event in stream}
    assert server.descendants() == []
    assert "Traceback" not in server.log.read_text()
    server.start()
    stopped = jobs.get(job_id)
    assert stopped["state"] == "paused" and "server was stopped" in stopped["reason"]
    assert_unbroken(jobs.events(job_id))

    jobs.resume(job_id)
    jobs.training(job_id, step=stopped["step"] + 1)
    named(server, "ray::Supervisor").suspend()  # or it may be the first to tell of the loss
    for process in [named(server, "gcs_server"), named(server, "raylet")]:
        with suppress(psutil.NoSuchProcess):  # the server may be quicker to end the second
            process.kill()
    lost = jobs.until(job_id, lambda job: job["state"] == "recovering")
    assert "Ray" in lost["reason"]
    jobs.training(job_id, step=lost["step"] + 10)
    last = jobs.pause(job_id)["step"]
    [recovery] = [event for event in jobs.events(job_id) if event["type"] == "recovery"]
    assert recovery["cause"] == "Ray's head was lost." and recovery["from_step"] >= stopped["step"]
    assert [event["step"] for event in jobs.metrics(job_id)] == list(range(1, last + 1))
    assert server.stop() == 0 and server.descendants() == []


@pytest.mark.exhaustive
def test_an_embedded_server_answers_and_leaves_no_process_or_torch(tmp_path):
    script = """
import sys, httpx, psutil
from skerry_service.server import embedded

with embedded(slots=3) as server:
    headers = {"Authorization": f"Bearer {server.token}"}
    cluster = httpx.get(f"{server.url}/v1/cluster", headers=headers, trust_env=False).json()
    assert cluster["cpus"] == 3
    started = psutil.Process().children(recursive=True)
assert started and not [p for p in started if p.is_running() and p.status() != "zombie"]
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=120)
