"""Supervision, on Skerry's own Ray."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from skerry.faults import SpecError
from skerry.messages.tasks import Bounds
from skerry_service.cluster import Cluster, ClusterError, DevicesTaken, SupervisorLost
from skerry_service.cluster.head import Head
from skerry_service.cluster.logs import read_logs
from tests.cluster.driver import driver_of, living_actors
from tests.cluster.jobs import (
    ROOT,
    TASKS,
    eventually,
    finish,
    gone,
    launch,
    pids_of,
    prepared,
    seen_by,
    spec_of,
)
from tests.spendable import Spendable


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def storage(home):
    return str(home / "storage")


@pytest.fixture(scope="module")
def cluster(home, storage):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", ROOT)
        patch.setenv("COLOUR", "red")
        cluster = Cluster.start(home, 3, storage, tied=True, tasks=TASKS)
    yield cluster
    cluster.close()


@pytest.fixture(scope="module")
def drivers(cluster, home):
    with Spendable(lambda: driver_of(Head.find(home / "ray"))) as drivers:
        yield drivers


@pytest.fixture
def actors(drivers):
    """The pids of a job's actors that are not dead, by what follows its title in their names."""

    def living(job):
        pids = drivers.get()(living_actors).items()
        return {name.removeprefix(f"trial ({job}) "): pid for name, pid in pids if job in name}

    return living


@pytest.fixture
def node(cluster):
    yield cluster.info().nodes[0]
    assert cluster.supervised() == []
    assert cluster.info().free_cpus == 3


def test_a_job_reports_its_events_and_logs(cluster, storage, node):
    job = launch(cluster, [node] * 2)
    assert cluster.info().free_cpus == 1
    events = finish(cluster, job)
    told = [event.get("state") or event.get("step") or event["message"] for event in events]
    assert told == ["said by all", "running", 1, 2, 3, "succeeded"]
    first, second = (seen_by(storage, job, rank) for rank in (0, 1))
    assert (first["rendezvous"], second["rendezvous"]) == (None, "there:1")
    assert second["environ"]["HOME"] == os.environ["HOME"]
    assert second["environ"]["COLOUR"] == "red"


def test_a_running_job_keeps_events_until_acknowledged(cluster, storage, node):
    job = launch(cluster, [node] * 2, {"others": "hang"})
    eventually(lambda: len(cluster.poll(job, 0, 1).events) == 5)
    assert [number for number, _ in cluster.poll(job, 3, 0).events] == [4, 5]
    assert [number for number, _ in cluster.poll(job, 0, 0).events] == [4, 5]
    eventually(lambda: read_logs(storage, job, 1, None, 10).items)
    with pytest.raises(DevicesTaken):
        launch(cluster, [node] * 2)

    pids = pids_of(cluster, job)
    os.kill(pids[0], signal.SIGSTOP)
    cluster.release(job)
    cluster.release(job)
    eventually(lambda: all(map(gone, pids)))


def test_the_reason_is_the_real_cause_and_not_a_lost_peer(cluster, storage, node):
    job = launch(cluster, [node] * 3, {"0": "lose peer", "1": "obey", "2": "raise late"})
    reason = finish(cluster, job)[-1]["reason"]
    assert reason == "rank 2 on 127.0.0.1 failed: ValueError: bad shape"
    assert read_logs(storage, job, 2, None, 100).items[-1].text == "ValueError: bad shape"
    assert "rescued" in [line.text for line in read_logs(storage, job, 1, None, 100).items]


def states(events):
    return [(event["state"], event["attempt"]) for event in events if event["type"] == "state"]


def running(cluster, job):
    """Waits for the three steps, and returns the ranks' pids."""
    eventually(lambda: any(event.get("step") == 3 for _, event in cluster.poll(job, 0, 1).events))
    return pids_of(cluster, job)


@pytest.mark.parametrize(
    ("victim", "cause"),
    [("child", "SIGKILL"), ("actor", "lost its actor"), ("fork server", "fork server died")],
)
def test_a_job_goes_on_after_a_kill(cluster, actors, node, victim, cause):
    job = launch(cluster, [node] * 2, {"others": ["obey", None]})
    pids = running(cluster, job)
    victims = {
        "child": lambda: pids[1],
        "actor": lambda: actors(job)["rank 1 since attempt 1"],
        "fork server": lambda: psutil.Process(pids[1]).ppid(),
    }
    os.kill(victims[victim](), signal.SIGKILL)
    events = finish(cluster, job)
    assert states(events) == [("running", 1), ("recovering", 2), ("running", 2), ("succeeded", 2)]
    (recovery,) = (event for event in events if event["type"] == "recovery")
    assert recovery["cause"].startswith(f"rank {recovery['rank']} on 127.0.0.1 died")
    assert cause in recovery["cause"]
    eventually(lambda: all(map(gone, pids)) and not actors(job))


def agent_of(home):
    family = psutil.Process(Head.find(home / "ray").pid).children(recursive=True)
    for process in family:
        with suppress(psutil.NoSuchProcess):
            if "ray::Agent" in " ".join(process.cmdline()):
                return process
    return None


def test_a_killed_agent_costs_no_restart_and_no_import(cluster, home, node):
    job = launch(cluster, [node] * 2, {"others": ["obey", None]})
    pids = running(cluster, job)
    server = psutil.Process(pids[0]).parent()
    (agent := agent_of(home)).kill()
    eventually(lambda: agent_of(home) not in (agent, None))
    assert prepared(cluster)["server"] == server.pid
    assert not any(map(gone, pids))
    os.kill(pids[1], signal.SIGKILL)
    assert states(finish(cluster, job))[-1] == ("succeeded", 2)
    agent_of(home).kill()  # with no task left, the server ends with its owner
    eventually(lambda: gone(server.pid))


def test_restarts_without_a_new_step_run_out(cluster, storage, node):
    job = launch(cluster, [node], {"others": "exit"}, recovery={"max_restarts": 2})
    events = finish(cluster, job)
    assert states(events)[-1] == ("failed", 3)
    assert events[-1]["reason"] == (
        "rank 0 on 127.0.0.1 died: its process exited with status 7. "
        "No restart is left: recovery.max_restarts is 2."
    )
    assert [line.attempt for line in read_logs(storage, job, 0, None, 9).items] == [1, 2, 3]


@pytest.mark.parametrize("action", ["obey", "never start"])
def test_a_pause_reaches_running_ranks_and_does_not_wait_for_starting_ones(cluster, node, action):
    job = launch(cluster, [node] * 2, {"others": action})
    pids = (running if action == "obey" else pids_of)(cluster, job)
    cluster.pause(job)
    cluster.pause(job)
    assert states(finish(cluster, job))[-1] == ("paused", 1)
    assert all(map(gone, pids))


def test_a_launch_starts_above_every_attempt_that_saved(cluster, storage, node):
    Path(storage, "jobs/late/checkpoints/attempt-0007-step-00000002").mkdir(parents=True)
    launch(cluster, [node], job="late", attempt=2)
    assert states(finish(cluster, "late"))[-1] == ("succeeded", 8)


def test_a_job_whose_supervisor_died_is_still_released(cluster, actors, node):
    job = launch(cluster, [node], {"others": "obey"})
    (pid,) = running(cluster, job)
    os.kill(actors(job)["supervisor"], signal.SIGKILL)
    with pytest.raises(SupervisorLost):
        eventually(lambda: not cluster.poll(job, 0, 1))
    eventually(lambda: gone(pid))
    cluster.release(job)


@pytest.mark.exhaustive
def test_a_supervisor_that_is_slow_to_start_is_not_taken_for_frozen(cluster, home, node):
    def find_supervisor():
        with suppress(psutil.NoSuchProcess):
            family = head.children(recursive=True)
            return next((p for p in family if p.name().startswith("ray::Supervisor")), None)

    head = psutil.Process(Head.find(home / "ray").pid)
    eventually(lambda: not find_supervisor())
    job = launch(cluster, [node])
    supervisor = eventually(find_supervisor)
    supervisor.suspend()
    try:
        assert cluster.poll(job, 0, 0).events == []
    finally:
        supervisor.resume()
    assert states(finish(cluster, job))[-1] == ("succeeded", 1)


def test_a_job_released_while_it_starts_leaves_nothing(cluster, actors, node):
    job = launch(cluster, [node], {"others": "hang"})
    cluster.release(job)
    eventually(lambda: not actors(job))
    with pytest.raises(SupervisorLost):
        cluster.poll(job, 0, 0)


def test_a_shape_is_probed_once(cluster):
    assert cluster.probe(spec_of("/one")).model_type == cluster.probe(spec_of("/two")).model_type


@pytest.mark.parametrize(
    ("source", "error"), [("/broken", "data.train: /broken:3"), ("/bug", "data: .*KeyError")]
)
def test_a_failed_preparation_is_a_spec_error_with_logs(cluster, storage, source, error):
    with pytest.raises(SpecError, match=error):
        cluster.prepare(spec_of(source), source[1:])
    assert read_logs(storage, source[1:], None, None, 1).items[0].text == f"reading {source}"


def test_release_ends_a_preparation(cluster, tmp_path):
    pid = tmp_path / "slow"
    with ThreadPoolExecutor() as threads:
        preparing = threads.submit(cluster.prepare, spec_of(str(pid)), "slow")
        eventually(lambda: pid.exists() and pid.read_text())
        cluster.release("slow")
        with pytest.raises(ClusterError):
            preparing.result(60)
    eventually(lambda: gone(int(pid.read_text())))


def test_a_dead_agent_or_driver_is_replaced(cluster, home):
    prepared(cluster)
    (agent := agent_of(home)).kill()
    cluster._channel.close()
    eventually(lambda: not cluster._channel.open)
    assert psutil.Process(prepared(cluster)["server"]).ppid() == agent_of(home).pid != agent.pid


def test_a_new_driver_does_not_take_a_job_named_agent_for_an_old_agent(cluster, node):
    job = launch(cluster, [node], {"others": "obey"}, name="agent training")
    running(cluster, job)
    cluster._channel.close()
    eventually(lambda: not cluster._channel.open)
    running(cluster, job)
    cluster.pause(job)
    assert states(finish(cluster, job)) == [("running", 1), ("paused", 1)]


@pytest.mark.exhaustive
def test_a_dead_head_is_started_again(cluster, home, drivers, monkeypatch):
    drivers.close()
    monkeypatch.setenv("PYTHONPATH", ROOT)
    job = launch(cluster, cluster.info().nodes, {"others": "obey"})
    running(cluster, job)
    old = Head.find(home / "ray")
    family = psutil.Process(old.pid).children(recursive=True)
    os.kill(old.pid, signal.SIGKILL)

    def is_back():
        with suppress(ClusterError):
            return cluster.supervised() == []

    eventually(is_back, 120)
    with pytest.raises(SupervisorLost):
        cluster.poll(job, 0, 0)
    assert finish(cluster, launch(cluster, cluster.info().nodes))[-1]["state"] == "succeeded"
    eventually(lambda: all(gone(process.pid) for process in family))
    assert not Path(old.temp).exists()


def test_the_data_roots_reach_every_rank(cluster, storage, node, monkeypatch):
    monkeypatch.setattr(cluster, "bounds", Bounds(["/data"], ["/data/token"]))
    finish(cluster, job := launch(cluster, [node]))
    assert seen_by(storage, job, 0)["bounds"] == repr(cluster.bounds)
