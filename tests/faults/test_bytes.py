"""Real jobs on four hosts in two blocks, judged by the links' own byte counters."""

import pytest

from tests.runtime.lab import Lab, served
from tests.runtime.models import tiny

# Large enough that tensors dwarf Ray's own chatter on the uplink.
MODEL = {"config": tiny("llama", hidden_size=192, intermediate_size=512, initializer_range=0.02)}
JOB = {"model": MODEL, "data": {"eval": None}, "distopt": {"bucket_cap_mb": "auto"}}


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("judge"))


@pytest.fixture
def measured(lab, judge):
    """Gives the run, the model's bytes, and what each link carried meanwhile."""
    links = ["uplink-a", "a0-ib0", "b0-ib0"]

    def measure(**sections):
        spec = judge.spec(**JOB, **sections)
        lab.client.plan(spec)  # measures the links, which is not the job's traffic
        before = {link: lab.rig.bytes_through(link) for link in links}
        run = served(judge, spec, lab.client.submit(spec))
        carried = {link: lab.rig.bytes_through(link) - before[link] for link in links}
        judge.assert_reference(run)
        return run, 4 * run.parameters, carried

    return measure


def test_a_job_over_both_blocks_crosses_once_and_keeps_the_rest_on_the_fabric(measured):
    run, size, carried = measured(parallel={"data": 4})
    assert sum(run.curve("cross_block_bytes")) == pytest.approx(carried["uplink-a"], rel=0.1)
    assert 10 * run.job.plan.cross_block_bytes == pytest.approx(carried["uplink-a"], rel=0.1)
    assert carried["uplink-a"] == pytest.approx(10 * 2 * size, rel=0.1)
    on_fabrics = carried["a0-ib0"] + carried["b0-ib0"]
    assert sum(run.curve("in_block_bytes")) == pytest.approx(on_fabrics, rel=0.1)


def test_a_job_of_two_workers_lands_in_one_block_and_sends_no_tensor_across(measured):
    run, size, carried = measured(parallel={"data": 2})
    assert len({rank["block"] for rank in run.job.plan.ranks}) == 1
    assert set(run.curve("cross_block_bytes")) == {0}
    assert carried["uplink-a"] < size / 4  # Ray's messages; one step's gradients would be 2 x size
    assert carried["a0-ib0"] + carried["b0-ib0"] == pytest.approx(10 * 2 * size, rel=0.1)
