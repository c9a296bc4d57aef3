"""The allocator really refuses: a layer asks it for an exabyte."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from skerry_worker.errors import is_out_of_memory
from skerry_worker.node.process.task import is_environmental
from skerry_worker.runtime.comm.group import Members
from skerry_worker.runtime.training.loop import start
from tests.runtime.lab import RankError, run_ranks
from tests.runtime.pool import tidy
from tests.runtime.small import shallow


@tidy
def _short_of_memory(request, emit, rank, from_step, fits, backward=False):
    loop = start(request, emit)

    def allocate(tensor):
        if loop.trainer.optimizer.updates + 1 >= from_step and len(tensor) > fits:
            torch.empty(2**60, dtype=torch.uint8)

    def hook(_, __, output):
        if backward and output.requires_grad:
            output.register_hook(allocate)
        elif not backward:
            allocate(output)

    if loop.mesh.rank == rank:
        loop.trainer.model.layers[0].register_forward_hook(hook)
    loop.run()


@pytest.mark.parametrize(
    ("parallel", "fault"),
    [
        ({}, {"rank": 0, "from_step": 1}),
        ({"data": 2, "tensor": 2}, {"rank": 3, "from_step": 3, "backward": True}),
        ({"data": 2, "pipeline": 2}, {"rank": 0, "from_step": 4}),
    ],
    ids=["alone", "in backward", "in a pipeline"],
)
def test_all_ranks_halve_the_microbatch_and_redo_the_step(lab, parallel, fault):
    job = lab.job(
        model=shallow(2),
        parallel=parallel,
        train={"device_microbatch_size": "auto"},
        distopt={"overlap_param_sync": True},
    )
    job.plan.device_microbatch_size = 4  # as if the estimate had been too hopeful
    run = run_ranks(job, partial(_short_of_memory, fits=1, **fault), pool=lab.pool)
    assert run.warnings == [
        f"Out of memory: the microbatch is halved to {size} sample(s)." for size in (2, 1)
    ]
    lab.assert_reference(run)


@pytest.mark.parametrize(("size", "advice"), [(2, "write auto"), ("auto", "To fit, turn on")])
def test_a_given_size_is_kept_and_one_sample_is_the_least(lab, size, advice):
    with pytest.raises(RankError, match=f"train.device_microbatch_size: out of memory.*{advice}"):
        lab.train(
            partial(_short_of_memory, rank=1, from_step=2, fits=0),
            parallel={"data": 2},
            train={"device_microbatch_size": size},
        )


NCCL = "NCCL error in: NCCLUtils.cpp:93, unhandled cuda error\nLast error:\n"


@pytest.mark.parametrize(
    "text",
    [
        f"{NCCL}Cuda failure 2 'out of memory'",
        f"{NCCL}Failed to CUDA calloc async 10485760 bytes",
        "CUDA error: out of memory",
        "CUDA driver error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Triton Error [CUDA]: out of memory",
    ],
)
def test_nccls_and_cudas_lack_of_memory_is_no_lost_peer_and_no_broken_device(text):
    with pytest.raises(dist.DistBackendError) as caught, Members("shard", [0], 0).failing("sum"):
        raise dist.DistBackendError(text)
    assert is_out_of_memory(caught.value)
    assert not is_environmental(caught.value)
    assert not is_out_of_memory(dist.DistBackendError(f"{NCCL}Cuda failure 700 'illegal access'"))
