"""The batch script on a real Slurm."""

import json
import re
import sys
import tempfile
from contextlib import suppress
from subprocess import PIPE, Popen, check_output

import psutil
import pytest

from skerry_service.cluster.head import CALM
from skerry_service.cluster.machine.options import LABEL_VALUE
from tests.deploy.nodes import plain_environment
from tests.deploy.tools import DEPLOY, installed, run
from tests.rigs.blocks import RIGS, require_rigs, two_blocks
from tests.service.jobs import MODEL, TEXT, states
from tests.service.process import eventually

SCRIPT = DEPLOY / "slurm" / "skerry.sbatch"
SKERRY = f"""#!/bin/sh
[ $1 = serve ] && exec {sys.executable} -m tests.service.command tests.deploy.slow_at_first "$@"
[ "$2" = --head ] && [ $SLURM_RESTART_COUNT ] && set -- "$@" --no-dashboard  # once is enough
exec {sys.executable} -m skerry "$@"
"""
STEPS = 80
"""At one a second. Slurm looks at time limits every 30 s."""


class Slurm:
    def __init__(self, rig, folder, daemons, state):
        self.rig, self.folder, self.daemons = rig, folder, daemons
        self.environment = plain_environment(folder) | CALM | {"SLURM_CONF": f"{state}/slurm.conf"}
        self.environment["TMPDIR"] = state  # for the logs of a Ray that is killed
        self.environment["PATH"] = f"{folder}:{self.environment['PATH']}"
        (folder / "skerry").write_text(SKERRY)
        (folder / "skerry").chmod(0o755)

    def __call__(self, *words):
        command = self.rig.command(*words)
        return check_output(command, cwd=self.folder, env=self.environment, text=True, timeout=60)

    def train(self, steps, *options):
        (self.folder / "corpus.txt").write_bytes(TEXT)
        spec = {"model": {"config": MODEL}, "data": {"train": "corpus.txt", "seq_len": 16}}
        spec |= {"train": {"steps": steps}, "parallel": {"data": 2}}
        (self.folder / "job.json").write_text(json.dumps(spec))
        submit = "skerry submit job.json --watch --json --idempotency-key run"
        sizes = "--nodes=2 --gpus-per-node=0 --time=60 --output=log"
        self.environment["SKERRY_NODE_SLOTS"] = "1"
        self("sbatch", *sizes.split(), *options, SCRIPT, *submit.split())

    @property
    def log(self):
        return path.read_text() if (path := self.folder / "log").exists() else ""

    def events(self):
        """As the last allocation has printed them, which is from the job's first."""
        lines = self.log.rpartition("Skerry is serving")[2].splitlines(keepends=True)
        return [json.loads(line) for line in lines if re.fullmatch(r'\{".*\}\n', line)]

    def job(self):
        return dict(re.findall(r"(\w+)=(\S*)", self("scontrol", "show", "job", "1")))

    def until(self, condition):
        def check():
            ended = self.job()["JobState"] in ("FAILED", "COMPLETED", "TIMEOUT")
            met = condition()
            assert met or not ended, self.log[-5000:]
            return met

        return eventually(check, 300)

    def processes(self):
        names = {}
        for process in psutil.Process(self.daemons.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    names[process] = process.name()
        return names


@pytest.fixture
def slurm(tmp_path):
    require_rigs()
    installed("slurmctld"), installed("munged")
    with (
        two_blocks(ray=False) as rig,
        tempfile.TemporaryDirectory(dir="/tmp") as state,
        Popen(rig.command(RIGS / "slurm-on-blocks", state), stdin=PIPE, stdout=PIPE) as daemons,
    ):
        assert daemons.stdout.readline() == b"ready\n"
        yield Slurm(rig, tmp_path, daemons, state)


def steps(events):
    return [event for event in events if event["type"] == "step"]


def test_a_job_saves_at_the_time_limit_and_ends_in_the_requeued_allocation(slurm):
    before = slurm.processes()
    slurm.train(STEPS, "--export=ALL,REQUEUE=1")
    slurm.until(lambda: steps(slurm.events()))
    slurm("scontrol", "update", "job", "1", "TimeLimit=5")
    slurm.until(lambda: "The time limit is near" in slurm.log)
    slurm("scontrol", "update", "job", "1", "TimeLimit=60")
    slurm.until(lambda: slurm.job()["JobState"] == "COMPLETED")
    assert slurm.job()["Restarts"] == "1"

    events = slurm.events()
    assert "paused" in states(events) and states(events)[-1] == "succeeded"
    assert [step["step"] for step in steps(events)] == list(range(1, STEPS + 1))
    assert {step["attempt"] for step in steps(events)} == {1, 2}
    assert not any(event["type"] == "recovery" for event in events)
    for plan in [event["plan"] for event in events if event["type"] == "plan"]:
        assert sorted(rank["block"] for rank in plan["ranks"]) == ["a", "rail0-1"]
    eventually(lambda: slurm.processes().keys() <= before.keys())
    assert not list((slurm.folder / "skerry-home").glob("ray-token-*"))


@pytest.mark.exhaustive
def test_a_head_whose_ray_dies_starts_again_and_a_new_allocation_goes_on(slurm):
    slurm.train(10**6)
    slurm.until(lambda: len(steps(slurm.events())) > 20)
    next(process for process, name in slurm.processes().items() if name == "gcs_server").kill()
    slurm.until(lambda: steps(slurm.events())[-1]["attempt"] > 1)
    assert slurm.log.count("Ray's head is at") == 2
    slurm("scontrol", "update", "job", "1", "TimeLimit=5")
    slurm.until(lambda: slurm.job()["JobState"] == "FAILED")
    assert slurm.job()["ExitCode"] == "138:0" and states(slurm.events())[-1] == "paused"
    last = steps(slurm.events())[-1]
    slurm.train(10**6)
    later = eventually(
        lambda: [s for s in steps(slurm.events()) if s["attempt"] > last["attempt"]], 200
    )
    assert later[0]["step"] == last["step"] + 1


@pytest.mark.parametrize(
    ("node", "path", "pattern", "block"),
    [
        ("n7", "n7", "node", "default"),
        ("n7.example.org", "n7.example.org", "node", "default"),
        ("n7.example.org", "top.b.n7.example.org", "switch.switch.node", "b"),
        ("n7", "top[0-1].leaf[0-3,8].n7", "switch.switch.node", "leaf0-3_8"),
        ("n7", "top.b.ib.n7", "switch.switch.node", "top.b.ib"),
        ("n7", "nvl-2.n7", "block.node", "nvl-2"),
        ("n7", f"{'x' * 64}.n7", "switch.node", r"switch-\d+"),
        ("n7", "_leaf.n7", "switch.node", r"switch-\d+"),
    ],
)
def test_any_topology_gives_a_block_that_is_a_label(node, path, pattern, block):
    function = re.search(r"^block\(\).*?^}", SCRIPT.read_text(), re.DOTALL | re.MULTILINE)[0]
    place = {"SLURM_TOPOLOGY_ADDR": path, "SLURM_TOPOLOGY_ADDR_PATTERN": pattern}
    label = run("bash", "-c", f"{function}; block", env=place | {"SLURMD_NODENAME": node}).strip()
    assert re.fullmatch(block, label) and LABEL_VALUE.fullmatch(label)
