import re
from dataclasses import replace

import pytest
import yaml

from skerry.faults import SpecError
from skerry_service.planning import Shortage, plan
from tests.planning.cases import LLAMA_8B, LLAMA_70B, SMALL, cluster, job


def refusal(spec, shape, nodes):
    with pytest.raises(SpecError) as error:
        plan(spec, shape, nodes)
    return {fault.field: fault.message for fault in error.value.errors}


@pytest.mark.parametrize(
    ("spec", "nodes", "message", "ever"),
    [
        (job({"data": 9}), cluster([8]), "needs 9 CPU slots, and the cluster has 8.", False),
        (job({"data": 4}), cluster([(3, 8)]), "and the cluster has 3 of 8 free.", True),
        (job(resources={"device": "cuda"}), cluster([8]), "1 GPU, and the cluster has 0.", False),
        (job(), [], "needs 1 CPU slot, and the cluster has 0.", False),
        (job("auto", workers=2**17), cluster([8]), "and the cluster has 8.", False),
        (job({"data": 2**8, "pipeline": 2**9}), cluster([8]), "the cluster has 8.", False),
    ],
)
def test_a_shortage_gives_both_sizes(spec, nodes, message, ever):
    with pytest.raises(Shortage) as shortage:
        plan(spec, SMALL, nodes)
    assert shortage.value.message.endswith(message)
    assert shortage.value.ever == ever


def test_every_fault_shows_at_once_even_on_an_empty_cluster():
    faults = refusal(job({"tensor": 7}), replace(SMALL, max_positions=128), [])
    assert "6 attention heads" in faults["parallel.tensor"]
    assert "128 positions" in faults["data.seq_len"]


def test_a_model_that_cannot_be_split_is_refused_by_name():
    shape = replace(SMALL, model_type="mamba", splittable=False)
    faults = refusal(job({"tensor": 2, "pipeline": 2}), shape, cluster([8]))
    assert list(faults) == ["parallel.tensor", "parallel.pipeline"]
    assert all("mamba" in message for message in faults.values())


@pytest.mark.parametrize(
    ("spec", "splittable", "why"),
    [
        (job({"data": 1, "tensor": "auto"}, workers=8), True, "6 attention heads"),
        (job("auto", workers=3, train={"device_microbatch_size": 0.5}), True, "sequence to 2"),
        (job({"data": 2, "pipeline": "auto"}, workers=4), False, "data-parallel only"),
    ],
)
def test_workers_that_no_degrees_can_fill_are_refused(spec, splittable, why):
    faults = refusal(spec, replace(SMALL, splittable=splittable), cluster([8]))
    assert why in faults["resources.workers"]


def test_a_job_too_large_for_memory_is_told_a_layout_that_fits():
    nodes = cluster([8], gpu_gib=40)
    message = refusal(job({"data": 2}), LLAMA_8B, nodes)["parallel"]
    advised = yaml.safe_load(re.search(r"parallel: (\{.*\})", message)[1])
    assert plan(job(advised), LLAMA_8B, nodes).parallel.workers == 4


def test_a_microbatch_too_large_is_refused_and_not_overridden():
    spec = job(batch=512, seq_len=4096, train={"device_microbatch_size": 512})
    message = refusal(spec, SMALL, cluster([1], gpu_gib=16))["parallel"]
    assert message.endswith("It fits with train.device_microbatch_size: auto.")


def test_a_model_too_large_for_the_cluster_is_told_how_many_devices_it_needs():
    message = refusal(job("auto"), LLAMA_70B, cluster([8], gpu_gib=80))["parallel"]
    assert re.search(r"fits on \d\d GPUs, with \d+ nodes like these and", message)


def test_cpu_ranks_share_their_hosts_memory():
    nodes = cluster([8], host_gib=2)
    assert plan(job({"data": 2}), SMALL, nodes).memory_per_rank_bytes < 2**30
    assert "share their host's memory" in refusal(job({"data": 8}), SMALL, nodes)["parallel"]


def test_unknown_memory_fits():
    assert plan(job(), LLAMA_70B, cluster([1], gpus=True)).parallel.workers == 1
