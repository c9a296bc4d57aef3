"""`make test-gpu`. With fewer GPUs than ranks, ranks share them as if from different hosts."""

from functools import partial

import pytest
import torch

from benchmarks.check_gpu.bench import on_gpus
from skerry_worker.runtime.training.loop import start
from tests.runtime.lab import Lab
from tests.runtime.models import FAMILIES, tiny

pytestmark = pytest.mark.gpu
FP32 = {"precision": "fp32"}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    assert torch.cuda.device_count(), "these tests need a GPU"
    return Lab(tmp_path_factory.mktemp("lab"), device="cuda")


def with_a_share_of_memory(share, request, emit):
    loop = start(request, emit)
    torch.cuda.set_per_process_memory_fraction(share)
    loop.run()


def train(lab, blocks=None, memory_share=1.0, **sections):
    body = partial(with_a_share_of_memory, memory_share)
    body = partial(on_gpus, body, torch.cuda.device_count())
    return lab.train(body, blocks, network={"in_block": "Socket"}, **sections)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_reference_result(lab, family):
    run = train(lab, model={"config": tiny(family)}, parallel={"tensor": 2}, train=FP32)
    lab.assert_reference(run)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("blocks", "parallel"),
    [
        ([1], {}),
        ([2, 2], {"data": 2, "tensor": 2}),
        ([3, 1], {"data": 4}),
        ([2, 2], {"pipeline": 2, "sequence": 2}),
    ],
    ids=str,
)
def test_layouts_give_the_reference_result(lab, blocks, parallel, overlap):
    run = train(
        lab,
        blocks,
        parallel=parallel,
        train=FP32,
        mp={"async_allreduce": overlap},
        distopt={"overlap_grad_sync": overlap, "overlap_param_sync": overlap},
    )
    lab.assert_reference(run)


def test_bf16_is_the_default_and_repeats_bit_for_bit_when_asked(lab):
    first, again = (train(lab, parallel={"data": 2}, train={"deterministic": True}) for _ in "12")
    assert first.job.plan.precision == "bf16"
    assert first.curve() == again.curve()
    lab.assert_reference(first, tolerance=3e-2)


def test_ranks_halve_the_microbatch_when_a_gpu_runs_out_of_memory(lab):
    run = train(
        lab,
        memory_share=2**29 / torch.cuda.get_device_properties(0).total_memory,
        model={"config": tiny("llama", intermediate_size=8192)},
        data={"seq_len": 512},
        parallel={"tensor": 2},
        train={**FP32, "steps": 2, "global_batch_size": 32, "device_microbatch_size": "auto"},
    )
    assert "halved" in run.warnings[0]
    lab.assert_reference(run)
