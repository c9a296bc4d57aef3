"""A cluster of `skerry node` whose software, or whole Ray, is replaced under running jobs."""

import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from skerry import Client
from skerry_service.cluster.head import CALM
from tests.deploy.nodes import HEAD, NodeProcess, on_the_head, server_on_the_head
from tests.faults.lab import MODEL, skerries
from tests.rigs.blocks import require_rigs, two_blocks
from tests.service.process import ROOT, alive, eventually, missing

RELEASE = "af1eae4"
PACKAGES = ("client", "service", "worker")
STEPS = 150
PACE = """
def _paced(loop, number, step=Loop.step):
    import time

    time.sleep(number > 5 and os.path.exists({flag!r}))
    return step(loop, number)


Loop.step = _paced
"""
"""While the flag is there, a step of the release's takes a second."""
DRAIN_ALL = """
from ray._raylet import GcsClient
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION as reason

store = GcsClient("127.0.0.1:6379")
for node_id in store.get_all_node_info():
    store.drain_node(node_id.hex(), reason, "A time limit", 0)
"""


class Site:
    """A head without slots and its server, and nodes with two."""

    def __init__(self, rig, stack, folder):
        self.rig, self.stack, self.folder = rig, stack, folder
        self.corpus = folder / "corpus.txt"
        self.corpus.write_text(skerries(200))

    def head(self, code):
        return self._start("a0", "--head --no-dashboard", code).says("head is at")

    def node(self, host, code):
        return self._start(host, f"--address {HEAD} --block {host[0]} --slots 2", code)

    def serve(self, code, *, paced=False):
        server = server_on_the_head(self.folder)
        server.environment["PYTHONPATH"] = search_path(code)
        if not paced:
            server.command = [sys.executable, "-Pm", "skerry", "serve", "--port", "0"]
        self.server = self.stack.enter_context(server)
        self.client = Client(server.url, server.token)

    def submit(self, steps=STEPS):
        spec = {
            "model": {"config": MODEL},
            "data": {"train": str(self.corpus), "seq_len": 32},
            "train": {"steps": steps, "global_batch_size": 4},
            "optimizer": {"lr": 1e-4, "schedule": "constant", "warmup_steps": 0},
            "parallel": {"data": 2, "tensor": 1, "pipeline": 1, "sequence": 1},
            "recovery": {"max_restarts": 0, "hang_timeout_s": 600},
        }
        return self.server.api.post("/jobs", json=spec).raise_for_status().json()["id"]

    def until(self, job_id, condition):
        def holds():
            job = self.server.api.get(f"/jobs/{job_id}").json()
            assert condition(job) or not job["finished_at"], job["reason"]
            return condition(job) and job

        return eventually(holds, 180)

    def losses(self, job_id):
        """Of every step that was run, so one that was lost or done again shows."""
        self.until(job_id, lambda job: job["state"] == "succeeded")
        steps = [event for event in self.client.job(job_id).events() if event.type == "step"]
        assert [event.step for event in steps] == list(range(1, len(steps) + 1))
        return [event.loss for event in steps]

    def _start(self, host, options, code):
        options += " --socket-ifname eth0"
        variables = CALM | {"PYTHONPATH": search_path(code)}
        node = NodeProcess(self.rig, self.folder, options, host=host, **variables)
        return self.stack.enter_context(node)


def search_path(code):
    return ":".join([*(f"{code}/{package}" for package in PACKAGES), ROOT])


def says(words):
    return lambda job: words in (job["reason"] or "")


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # `python -m` looks there first
    require_rigs()
    with two_blocks(ray=False) as rig, on_the_head(rig), ExitStack() as stack:
        yield Site(rig, stack, tmp_path)


@pytest.fixture
def release(tmp_path):
    command = ["git", "-C", ROOT, "archive", RELEASE, *PACKAGES]
    if (archive := subprocess.run(command, capture_output=True)).returncode:
        missing(f"this copy's history lacks the release, {RELEASE}")
    (folder := tmp_path / "release").mkdir()
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    with (folder / "worker/skerry_worker/tasks.py").open("a") as tasks:
        tasks.write(PACE.format(flag=str(tmp_path / "slowly")))
    return folder


def test_jobs_save_wait_and_go_on_through_an_upgrade_from_the_release(site, release, tmp_path):
    (installed := tmp_path / "installed").symlink_to(release)
    site.head(installed)
    old_node = site.node("a1", release).says("Joined")
    site.serve(release)
    undisturbed = site.submit()
    site.until(undisturbed, lambda job: job["state"] == "succeeded")
    (tmp_path / "slowly").touch()
    running = site.submit()
    site.until(running, lambda job: job["step"] >= 5)
    queued = site.submit(steps=10)
    site.until(queued, says("in the queue"))

    site.server.stop()
    site.serve(ROOT)
    for job_id in (running, queued):
        site.until(job_id, says("10.0.0.11 is out of service (version)"))
    saved = site.client.job(running)
    assert saved.reason.startswith("Skerry was upgraded.") and 5 <= saved.step < STEPS
    eventually(
        lambda: not any(each.name().startswith("ray::Agent") for each in old_node.descendants())
    )

    site.node("b0", ROOT)
    site.until(running, says("Ray on the server's node is out of date."))
    installed.unlink()
    installed.symlink_to(ROOT)  # as pip would, under a Ray that runs on
    curve = site.losses(undisturbed)
    assert site.losses(running) == pytest.approx(curve, rel=1e-4)
    assert len(site.losses(queued)) == 10
    assert [(each.address, each.kind) for each in site.client.cluster().out_of_service] == [
        ("10.0.0.11", "version")
    ]


@pytest.mark.exhaustive
def test_a_notice_to_every_node_while_the_server_is_away_costs_no_step_and_no_restart(site):
    def start():
        nodes = site.head(ROOT), site.node("b0", ROOT).says("Joined")
        site.serve(ROOT, paced=True)
        return nodes

    nodes = start()
    job_id = site.submit(steps=300)
    site.until(job_id, lambda job: job["step"] > 10)
    raylets = [node.child("raylet") for node in nodes]
    site.server.stop(signal.SIGKILL)
    subprocess.run(
        [sys.executable, "-c", DRAIN_ALL],
        env=site.server.environment | {"RAY_AUTH_MODE": "token"},
        timeout=120,
    )
    eventually(lambda: not any(map(alive, raylets)))
    for node in reversed(nodes):
        node.__exit__()
    start()
    assert site.losses(job_id) == site.losses(site.submit(steps=300))
    assert site.client.job(job_id).attempt == 2
    assert list((site.server.storage / "preflight").iterdir()) == []
