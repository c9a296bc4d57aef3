"""Real jobs on four hosts in two blocks, judged by the links' own byte counters."""

import pytest

from skerry import Client
from tests.rigs.blocks import require_rigs, two_blocks
from tests.runtime.lab import served
from tests.runtime.models import tiny
from tests.service.process import ServerProcess

# Large enough that tensors dwarf Ray's own chatter on the uplink.
MODEL = {"config": tiny("llama", hidden_size=192, intermediate_size=512, initializer_range=0.02)}
JOB = {"model": MODEL, "data": {"eval": None}, "distopt": {"bucket_cap_mb": "auto"}}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """Each host has a home and a temporary folder that no other sees."""
    require_rigs()
    with two_blocks(rate="1gbit", private=tmp_path_factory.mktemp("private")) as rig, rig.inside():
        yield rig


@pytest.fixture(scope="module")
def client(rig, tmp_path_factory):
    options = ["--ray-address", rig.address, "--storage", tmp_path_factory.mktemp("storage")]
    with (
        ServerProcess(tmp_path_factory.mktemp("home"), *options) as server,
        Client(server.url, server.token) as client,
    ):
        yield client


def measured(lab, rig, client, **sections):
    """The run, the model's bytes, and what each link carried meanwhile."""
    spec, links = lab.spec(**JOB, **sections), ["uplink-a", "a0-ib0", "b0-ib0"]
    client.plan(spec)  # measures the links, which is not the job's traffic
    before = {link: rig.bytes_through(link) for link in links}
    run = served(lab, spec, client.submit(spec))
    carried = {link: rig.bytes_through(link) - before[link] for link in links}
    return run, 4 * run.parameters, carried


def test_a_job_over_both_blocks_crosses_once_and_keeps_the_rest_on_the_fabric(lab, rig, client):
    run, size, carried = measured(lab, rig, client, parallel={"data": 4})
    lab.assert_reference(run)
    assert sum(run.curve("cross_block_bytes")) == pytest.approx(carried["uplink-a"], rel=0.1)
    assert 10 * run.job.plan.cross_block_bytes == pytest.approx(carried["uplink-a"], rel=0.1)
    assert carried["uplink-a"] == pytest.approx(10 * 2 * size, rel=0.1)
    on_fabrics = carried["a0-ib0"] + carried["b0-ib0"]
    assert sum(run.curve("in_block_bytes")) == pytest.approx(on_fabrics, rel=0.1)


def test_a_job_of_two_workers_lands_in_one_block_and_sends_no_tensor_across(lab, rig, client):
    run, size, carried = measured(lab, rig, client, parallel={"data": 2})
    assert len({rank["block"] for rank in run.job.plan.ranks}) == 1
    assert set(run.curve("cross_block_bytes")) == {0}
    assert carried["uplink-a"] < size / 4  # Ray's messages; one step's gradients would be 2 x size
    assert carried["a0-ib0"] + carried["b0-ib0"] == pytest.approx(10 * 2 * size, rel=0.1)
