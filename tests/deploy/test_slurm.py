"""The batch script on the rig, with stand-ins for srun and scancel."""

import json
import signal
import sys
from pathlib import Path
from subprocess import PIPE, Popen

import pytest

from tests.deploy.nodes import plain_environment
from tests.deploy.tools import DEPLOY
from tests.rigs.blocks import require_rigs, two_blocks
from tests.service.jobs import MODEL, TEXT

STAND_INS = {
    "srun": """
        while [[ $1 == --* ]]; do shift; done
        for node in a0:10.0.0.10 b0:10.0.0.20; do
          SLURMD_NODENAME=${node#*:} SLURM_TOPOLOGY_ADDR=top.${node:0:1}.${node%:*} \
            ip netns exec "${node%:*}" "$@" &
          echo $! >>tasks
        done
        wait""",
    "scancel": "[[ $* == '--signal=TERM 7' ]] && kill $(<tasks)",
}
STEPS = 600


@pytest.fixture
def allocation(tmp_path):
    """Runs the script to its end, and returns its status and the events that it printed."""
    require_rigs()
    for name, script in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "corpus.txt").write_bytes(TEXT)
    spec = {"model": {"config": MODEL}, "data": {"train": "corpus.txt", "seq_len": 16}}
    (tmp_path / "job.json").write_text(
        json.dumps(spec | {"train": {"steps": STEPS}, "parallel": {"data": 2}})
    )
    environment = plain_environment(tmp_path) | {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURMD_NODENAME": "10.0.0.10",
        "SKERRY_NODE_SLOTS": "1",
    }
    environment["PATH"] = f"{tmp_path}:{Path(sys.executable).parent}:{environment['PATH']}"
    submit = ["skerry", "submit", "job.json", "--watch", "--json", "--idempotency-key", "run"]

    def allocation(*, reaches_its_limit):
        command, events = rig.command(DEPLOY / "slurm" / "skerry.sbatch", *submit, host="a0"), []
        (tmp_path / "tasks").unlink(missing_ok=True)
        with Popen(command, cwd=tmp_path, env=environment, stdout=PIPE) as batch:
            for line in batch.stdout:
                if line.startswith(b"{"):
                    events.append(event := json.loads(line))
                    if reaches_its_limit and (event["type"], event.get("step")) == ("step", 1):
                        batch.send_signal(signal.SIGUSR1)
        assert rig.run("ip", "netns", "pids", "a0") == rig.run("ip", "netns", "pids", "b0") == ""
        assert not list((tmp_path / "skerry-home").glob("ray-token-*"))
        return batch.returncode, events

    with two_blocks(ray=False) as rig:
        yield allocation


@pytest.mark.exhaustive
def test_a_job_across_blocks_pauses_at_the_time_limit_and_ends_in_the_next_allocation(allocation):
    status, events = allocation(reaches_its_limit=True)
    assert (status, events[-1]["state"]) == (128 + signal.SIGUSR1, "paused")
    [plan] = [event["plan"] for event in events if event["type"] == "plan"]
    assert sorted(rank["block"] for rank in plan["ranks"]) == ["a", "b"]

    status, events = allocation(reaches_its_limit=False)
    assert (status, events[-1]["state"]) == (0, "succeeded")
    steps = [event for event in events if event["type"] == "step"]
    assert [step["step"] for step in steps] == list(range(1, STEPS + 1))
    assert {step["attempt"] for step in steps} == {1, 2}
