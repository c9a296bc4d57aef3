"""The batch script on the rig, with stand-ins for srun and scancel."""

import json
import subprocess
import sys
from pathlib import Path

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


@pytest.mark.exhaustive
def test_an_allocation_trains_a_job_across_its_blocks_and_ends(tmp_path):
    require_rigs()
    for name, script in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "corpus.txt").write_bytes(TEXT)
    spec = {"model": {"config": MODEL}, "data": {"train": "corpus.txt", "seq_len": 16}}
    (tmp_path / "job.json").write_text(
        json.dumps(spec | {"train": {"steps": 3}, "parallel": {"data": 2}})
    )
    environment = plain_environment(tmp_path) | {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURMD_NODENAME": "10.0.0.10",
        "SKERRY_NODE_SLOTS": "1",
    }
    environment["PATH"] = f"{tmp_path}:{Path(sys.executable).parent}:{environment['PATH']}"
    script = DEPLOY / "slurm" / "skerry.sbatch", "skerry", "submit", "job.json", "--watch", "--json"
    with two_blocks(ray=False) as rig:
        command = rig.command(*script, host="a0")
        output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
        assert rig.run("ip", "netns", "pids", "a0") == rig.run("ip", "netns", "pids", "b0") == ""
    events = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    [plan] = [event["plan"] for event in events if event["type"] == "plan"]
    assert sorted(rank["block"] for rank in plan["ranks"]) == ["a", "b"]
    assert events[-1]["state"] == "succeeded"
    assert not list((tmp_path / "skerry-home").glob("ray-token-*"))
