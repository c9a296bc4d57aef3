"""Each private call to Ray, on the Ray of a running service, judged by what Ray shows publicly.

Those that its dashboard judges are in `test_dashboard.py`.
"""

import json
import os
import re
import socket
from base64 import b64decode
from pathlib import Path

import psutil
import pytest
import ray

from skerry_worker.node import ray_private
from tests.cluster.jobs import ROOT, eventually, gone


def public_nodes():
    return ray.nodes()


def free_both_ways():
    return ray_private.free_resources(), ray.available_resources()


def test_nodes_and_their_resources_are_those_that_ray_lists(driver, head):
    [node], [public] = driver(ray_private.all_nodes), driver(public_nodes)
    assert node == ray_private.RayNode(
        id=public["NodeID"],
        address=public["NodeManagerAddress"],
        port=public["NodeManagerPort"],
        cpus=head.slots,
        gpus=public["Resources"].get("GPU", 0),
        labels=public["Labels"],
        alive=True,
        lost_at=None,
        managed=False,
    )
    assert driver(ray_private.total_resources)[node.id]["CPU"] == head.slots
    eventually(lambda: (both := driver(free_both_ways))[0] == {node.id: both[1]})


def use_tables():
    table, other = ray_private.Table("trial", "a-"), ray_private.Table("trial", "b-")
    for key, value in ("kept", "old"), ("kept", "nÿ"), ("k", "gone"):
        table.put(key, value)
    other.put("kept", "apart")
    table.remove("k")
    return table.keys(), table.get("kept"), table.get("k")


def test_a_table_keeps_the_last_text_of_each_key(driver):
    assert driver(use_tables) == (["kept"], "nÿ", None)


def test_a_node_takes_the_settings_and_its_agents_ports_are_settled(driver, head):
    [node] = driver(public_nodes)
    children = {child.name(): child for child in psutil.Process(head.pid).children()}
    assert children.keys() >= set(ray_private.VITAL)
    [settings] = [word for word in children["gcs_server"].cmdline() if "config_list" in word]
    assert json.loads(b64decode(settings.partition("=")[2])).items() >= ray_private.SETTINGS.items()
    words = " ".join(children["raylet"].cmdline())
    for option, port in {
        "--metrics_export_port": node["MetricsExportPort"],
        "--metrics-agent-port": node["MetricsAgentPort"],
        "--runtime_env_agent_port": node["RuntimeEnvAgentPort"],
        "--listen-port": node["DashboardAgentListenPort"],
    }.items():
        assert port and f"{option}={port}" in words


def worker_facts():
    return {
        "parent": " ".join(psutil.Process().parent().cmdline()),
        "group": os.getpgid(0) - os.getpid(),
        "oom": Path("/proc/self/oom_score_adj").read_text(),
        "colour": os.environ.get("COLOUR"),
        "random": ray.WorkerID.from_random().hex(),
    }


def in_a_new_worker(runtime_env=None):
    task = ray.remote(num_cpus=0, max_calls=1, runtime_env=runtime_env)(worker_facts)
    return ray.get(task.remote())


def test_workers_are_forked_each_with_a_group_and_random_numbers_of_its_own(driver):
    first, second = driver(in_a_new_worker), driver(in_a_new_worker)
    assert "startup.template" in first["parent"]
    assert (first["group"], first["oom"]) == (0, "1000\n")
    assert first["random"] != second["random"]


class Frozen:
    def pid(self):
        return os.getpid()


def kill_a_frozen_actor():
    actor = ray.remote(num_cpus=0)(Frozen).remote()
    psutil.Process(pid := ray.get(actor.pid.remote())).suspend()
    ray.kill(actor)
    return pid


def test_ray_can_kill_a_forked_worker_that_is_frozen(driver):
    pid = driver(kill_a_frozen_actor)
    eventually(lambda: gone(pid))


def test_a_runtime_environment_wakes_its_agent_and_gets_an_ordinary_worker(driver):
    facts = driver(in_a_new_worker, {"env_vars": {"COLOUR": "red"}})
    assert facts["colour"] == "red" and "raylet" in facts["parent"]


def test_a_reserved_port_is_kept_for_a_server():
    port = ray_private.reserve_port()
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(("127.0.0.1", port))
    socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.parametrize(("visible", "count"), [("1,3", 2), ("0,1,2,3,4", 4), ("", 0), (None, 4)])
def test_only_gpus_that_are_there_and_visible_count(monkeypatch, visible, count):
    manager = ray_private.get_accelerator_manager_for_resource("GPU")
    monkeypatch.setattr(manager, "get_current_node_num_accelerators", lambda: 4)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert ray_private.visible_gpus() == count


def test_no_other_module_imports_what_is_private_to_ray():
    private = re.compile(
        r"^\s*(from|import) ray(\.\w+)*(\._|\.core|\.experimental| import _)", re.M
    )
    files = (file for top in ("service", "worker") for file in Path(ROOT, top).rglob("*.py"))
    assert [file.name for file in files if private.search(file.read_text())] == ["ray_private.py"]
