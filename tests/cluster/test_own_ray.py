"""Skerry's own Ray, started by an ordinary user who has made none of the rigs' settings."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from skerry_service.cluster import Cluster, ClusterError
from skerry_service.cluster.head import Head
from tests.cluster.jobs import ROOT, TASKS, eventually, finish, gone, launch, pids_of
from tests.rigs.blocks import offline, require_rigs, unroutable_attempts
from tests.spendable import Spendable

NOBODY = 65534
# May read anything, since Python may be installed in root's home, but writes as nobody.
AS_NOBODY = f"""setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups
--inh-caps +dac_read_search --ambient-caps +dac_read_search""".split()

SERVER = f"""
import json, pathlib, sys
from skerry_service.cluster import Cluster
from tests.cluster.jobs import launch, pids_of

home = pathlib.Path.home()
cluster = Cluster.start(home, 2, str(home / "storage"), tasks="{TASKS}")
job = launch(cluster, cluster.info().nodes, {{"others": "hang"}})
print(json.dumps([job, pids_of(cluster, job)]), flush=True)
sys.stdin.read()
"""

# Longer than the 15 s that a raylet waits for an agent's port.
SLOW_AGENTS = """
import os, pathlib, sys, time

if any(word.endswith(("dashboard/agent.py", "agent/main.py")) for word in sys.orig_argv[:3]):
    time.sleep(20)
    pathlib.Path(__file__).with_name(f"woke-{os.getpid()}").touch()
"""


@pytest.fixture(scope="module")
def orphans():
    with Spendable(orphaned) as orphans:
        yield orphans


@pytest.fixture
def orphan(orphans):
    return orphans.get()


@contextmanager
def orphaned():
    """A head with a running job, whose server was killed. It has only loopback."""
    require_rigs()
    home = Path(tempfile.mkdtemp(dir="/tmp"))
    os.chown(home, NOBODY, NOBODY)
    deep = home / ("long" * 30)
    deep.mkdir()
    os.chown(deep, NOBODY, NOBODY)
    environment = {"PATH": os.environ["PATH"], "HOME": home, "TMPDIR": deep, "PYTHONPATH": ROOT}
    with offline() as rig, rig.inside():
        try:
            with subprocess.Popen(
                [*AS_NOBODY, sys.executable, "-c", SERVER],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            ) as server:
                job, pids = json.loads(server.stdout.readline())
                server.kill()
            yield home, Head.find(home / "ray"), job, pids
        finally:
            if head := Head.find(home / "ray"):
                head.stop()
            shutil.rmtree(home)


def family(head):
    process = psutil.Process(head.pid)
    return [process, *process.children(recursive=True)]


def test_it_listens_on_loopback_and_contacts_nothing_outside(orphan):
    _, head, _, _ = orphan
    log = Path(head.temp, "session_latest/logs/dashboard.log")
    assert not log.exists(), "the dashboard is to wait for a visitor"
    (door,) = [c.laddr for c in psutil.Process(head.pid).net_connections() if c.status == "LISTEN"]
    socket.create_connection(door).close()
    # The dashboard says so after the point at which it would ask which cloud it is on.
    eventually(lambda: log.exists() and "Usage reporting is disabled" in log.read_text(), 120)
    listening = []
    for process in family(head):
        with suppress(psutil.NoSuchProcess):
            listening += [c.laddr.ip for c in process.net_connections() if not c.raddr]
    assert len(listening) > 8
    assert set(listening) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert unroutable_attempts(head.pid) == 0


@pytest.mark.exhaustive
def test_a_second_server_runs_its_own_ray_beside_it(orphan, tmp_path):
    other = Cluster.start(tmp_path, 1, str(tmp_path), tied=True, tasks=TASKS)
    try:
        assert (other.info().cpus, other.supervised()) == (1, [])
    finally:
        other.close()
    assert Head.find(orphan[0] / "ray")


def test_a_new_server_finds_the_job_and_its_close_leaves_nothing(orphans, orphan, request):
    request.addfinalizer(orphans.close)
    home, head, job, pids = orphan
    processes = family(head)
    assert Path(head.temp, "session_latest").exists()
    cluster = Cluster.start(home, 2, str(home / "storage"), tasks=TASKS)
    try:
        assert cluster.supervised() == [job]
        assert pids_of(cluster, job) == pids
        assert unroutable_attempts(head.pid) == 0
    finally:
        cluster.close()
    assert all(gone(process.pid) for process in processes)
    assert not Path(head.temp).exists()
    with pytest.raises(ClusterError, match="closed"):
        cluster.info()


def test_an_address_that_is_not_a_head_is_refused(tmp_path):
    with pytest.raises(ClusterError, match="HOST:PORT"):
        Cluster.join("localhost", str(tmp_path), tmp_path)


@pytest.mark.exhaustive
def test_it_outlasts_agents_that_are_slow_to_start(tmp_path, monkeypatch):
    require_rigs()
    (tmp_path / "sitecustomize.py").write_text(SLOW_AGENTS)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    with offline() as rig, rig.inside():
        cluster = Cluster.start(tmp_path, 2, str(tmp_path / "storage"), tied=True, tasks=TASKS)
        try:
            eventually(lambda: len(list(tmp_path.glob("woke-*"))) == 2, 120)
            events = finish(cluster, launch(cluster, cluster.info().nodes, {}))
        finally:
            cluster.close()
    assert events[-1]["state"] == "succeeded"
