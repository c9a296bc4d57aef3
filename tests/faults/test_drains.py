"""Nodes that leave service under a running job: drained, given notice, and spoiled."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
from typer.testing import CliRunner

from skerry.cli import app
from tests.faults.lab import STEPS, Fault
from tests.rigs.blocks import RIGS
from tests.service.process import Family, eventually

A0, A1, B1, SPARE = "10.0.0.10", "10.0.0.11", "10.0.0.21", "10.0.0.22"
NO_RESTART = {"max_restarts": 0, "hang_timeout_s": 600}


class Spare(Family):
    """A fifth node, in block b. On SIGTERM it waits for its actors far longer than any test."""

    def __init__(self, rig, log):
        super().__init__()
        rig.run("ip", "address", "replace", f"{SPARE}/24", "dev", "eth0", host="b1")
        labels = "skerry/block=b,skerry/block-ifname=ib0,skerry/socket-ifname=eth0"
        options = f"""--block --address {rig.address} --node-ip-address {SPARE} --num-cpus 1
            --num-gpus 0 --object-store-memory 80000000 --temp-dir /run/netns/spare
            --min-worker-port 0 --max-worker-port 0 --dashboard-agent-listen-port 0
            --disable-usage-stats --include-log-monitor false --labels {labels}"""
        words = sys.executable, RIGS / "ray_start.py", "start", *options.split()
        environment = os.environ | {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "900"}
        with log.open("w") as output:
            self.process = subprocess.Popen(
                rig.command(*words, host="b1"), env=environment, stdout=output, stderr=output
            )


def skerry(lab, *words):
    settings = {"SKERRY_URL": lab.server.url, "SKERRY_TOKEN": lab.server.token}
    result = CliRunner().invoke(app, words, env=settings)
    assert result.exit_code == 0, result.output
    return result.output


def out_of_service(lab):
    return {entry.address: entry.kind for entry in lab.client.cluster().out_of_service}


def nodes_of(run):
    return [[rank.node for rank in event.plan.ranks] for event in run.events("plan")]


def test_a_drain_and_then_a_notice_with_no_server_cost_no_step_and_no_restart(
    lab, undisturbed, tmp_path
):
    def drain(run, process):
        (run.folder / "yields").touch()
        said = skerry(lab, "drain", B1, "--reason", "A new [fan]", "--wait")
        assert said == f"{B1} is out of service, and is empty.\n"
        assert not run.job.refresh().workers
        run.until(lambda job: f"{B1} is out of service (drained): A new [fan]" in job.reason)
        assert "A new [fan]" in skerry(lab, "cluster")
        scraped = lab.server.api.get(f"{lab.server.url}/metrics").text
        assert f'kind="drained",node="{B1}",reason="A new [fan]"}} 1' in scraped
        spares.append(stack.enter_context(Spare(lab.rig, tmp_path / "spare.log")))

    def end_ray(run, process):
        with lab.server_away():
            spares[0].stop()  # it returns only if the job has left, and the agent too
        assert out_of_service(lab) == {B1: "drained"}
        run.until(lambda job: "Ray gave notice" in (job.reason or "") and B1 in job.reason)
        skerry(lab, "undrain", B1)

    spares = []
    with ExitStack() as stack:
        stack.callback(lab.client.undrain, B1)
        faults = Fault(drain, 0, "forward", 3), Fault(end_ray, 0, "forward", 15)
        run = lab.run(*faults, recovery=NO_RESTART)
    assert run.result() == undisturbed.result()
    assert (run.steps_redone(), run.events("recovery")) == (0, [])
    assert [nodes[-1] for nodes in nodes_of(run)] == [B1, SPARE, B1]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "layout",
    [
        {"parallel": {"pipeline": 2}, "network": {"placement": "spread"}},
        {"parallel": {"tensor": 2}},
        {"parallel": {"data": 2}, "distopt": {"shard_params": True}},
        {
            "parallel": {"data": 2},
            "network": {"placement": "spread"},
            "distopt": {"cross_block_every": 4, "cross_block_warmup": 2},
        },
    ],
    ids=["pipeline", "tensor", "sharded", "apart"],
)
def test_a_drain_redoes_no_step_in_layouts_that_have_no_twins(lab, layout):
    def drain(run, process):
        (run.folder / "yields").touch()
        drained.append(node := run.job.plan.ranks[1].node)
        stack.callback(lab.client.undrain, node)
        lab.client.drain(node, wait=True, timeout=90)

    drained = []
    with ExitStack() as stack:
        run = lab.run(Fault(drain, 0, "forward", 5), recovery=NO_RESTART, **layout)
    assert run.result() == lab.run(**layout).result()
    assert run.steps_redone() == 0 and drained[0] not in nodes_of(run)[1]


def test_a_spoiled_node_leaves_service_and_its_job_moves_but_a_bad_job_takes_out_none(lab):
    def spoil(run, process):
        assert run.job.plan.ranks[1].node == A1
        lab.rig.run("ip", "link", "set", "ib0", "down", host="a1")
        process.kill()

    pair = {"parallel": {"data": 2}, "recovery": {"max_restarts": 3}}
    undisturbed = lab.run(**pair)
    failed = lab.run(network={"socket_ifname": "nothing"}, **pair).job
    assert failed.state == "failed" and "no interface matches 'nothing'" in failed.reason
    assert out_of_service(lab) == {}
    try:
        run = lab.run(Fault(spoil, 1, "forward", 5), **pair)
        (entry,) = lab.client.cluster().out_of_service
    finally:
        lab.rig.run("ip", "link", "set", "ib0", "up", host="a1")
    assert (entry.address, entry.kind) == (A1, "faulty") and "ib0" in entry.reason
    assert run.result() == undisturbed.result() and A1 not in nodes_of(run)[-1]
    assert len(run.events("recovery")) == 1
    eventually(lambda: not out_of_service(lab))


@pytest.mark.exhaustive
def test_a_new_job_passes_over_nodes_that_have_lost_the_storage(lab):
    def on_block_a(*words):
        for address in (A0, A1):
            (raylet,) = lab.rig.processes(f"--node_ip_address={address} ")
            subprocess.run(["nsenter", "-t", str(raylet.pid), "-m", *words], check=True)

    on_block_a("mount", "-t", "tmpfs", "tmpfs", lab.server.storage)
    try:
        untokenized = {"train": str(lab.corpus), "eval": 0.1, "seq_len": 24}
        run = lab.run(parallel={"data": 2}, data=untokenized, recovery=NO_RESTART)
        assert out_of_service(lab) == {A0: "faulty", A1: "faulty"}
        assert "is not shared with" in skerry(lab, "cluster")
    finally:
        on_block_a("umount", lab.server.storage)
    assert len(run.curve()) == STEPS and nodes_of(run)[0] == [A0, A1]
    eventually(lambda: not out_of_service(lab))


@pytest.mark.exhaustive
def test_a_node_on_which_ranks_keep_dying_rests_once_their_job_has_done_well_elsewhere(lab):
    def kill(run, process):
        process.kill()

    pair = {"parallel": {"data": 2}, "recovery": {"max_restarts": 3}}
    run = lab.run(Fault(kill, 1, "forward", 5), Fault(kill, 1, "start", 2), **pair)
    try:
        assert out_of_service(lab) == {A1: "faulty"}
    finally:
        lab.client.undrain(A1)
    assert run.result() == lab.run(**pair).result() and A1 not in nodes_of(run)[-1]
