"""Shares of the batch that follow each rank's speed leave the result as it is."""

from dataclasses import replace

import pytest

from skerry.cluster import Node
from skerry.messages.tasks import Probe
from skerry_service import planning
from skerry_worker import tasks
from skerry_worker.runtime.training.loop import start
from tests.runtime.lab import run_ranks
from tests.runtime.pool import tidy
from tests.runtime.small import TWO_LAYERS, shallow

SHARDED = {"distopt": {"shard_params": True}}
MIXTURE = {"model": shallow(2, "qwen3_moe")}
exhaustive = pytest.mark.exhaustive


def job_on(lab, blocks, **sections):
    """A block is a list of its nodes' speeds."""
    job, slot = lab.job(**sections), {"address": "127.0.0.1", "cpus": 1, "free_cpus": 1}
    nodes = [
        Node(id=f"{name}{number}", block=name, speed=speed, **slot)
        for name, speeds in zip("abc", blocks, strict=False)
        for number, speed in enumerate(speeds)
    ]
    shape = tasks.run(Probe(spec=job.spec, storage=job.storage))
    return replace(job, plan=planning.plan(job.spec, shape, nodes))


@pytest.mark.parametrize(
    ("blocks", "parallel", "sections", "samples"),
    [
        ([[1, 1, 0.3, 0.3]], {"data": 2, "pipeline": 2}, TWO_LAYERS, [6, 6, 2, 2]),
        ([[1, 0.5], [0.5]], {"data": 3}, SHARDED, [4, 2, 2]),
        ([[1, 1], [0.3, 0.3]], {"data": 4, "expert": 2}, MIXTURE, [3, 3, 1, 1]),
        pytest.param(
            [[1, 0.3]], {"data": 2, "expert": 2}, MIXTURE | SHARDED, None, marks=exhaustive
        ),
        pytest.param(
            [[1, 1], [1, 0.3]], {"data": 2, "tensor": 2}, {}, [6, 6, 2, 2], marks=exhaustive
        ),
        pytest.param(
            [[1, 1], [0.3, 0.3]],
            {"data": 2, "sequence": 2},
            SHARDED,
            [6, 6, 2, 2],
            marks=exhaustive,
        ),
        pytest.param([[0.2], [1]], {"pipeline": 2}, {}, [8, 8], marks=exhaustive),
        pytest.param(
            [[1, 1, 0.1, 0.1], [1, 1, 0.3, 0.3]],
            {"data": 4, "pipeline": 2},
            SHARDED,
            None,
            marks=exhaustive,
        ),
    ],
)
def test_unequal_shares_give_the_reference_result(lab, blocks, parallel, sections, samples):
    job = job_on(lab, blocks, parallel=parallel, **sections)
    assert samples in (None, [rank.samples for rank in job.plan.ranks])
    lab.assert_reference(run_ranks(job, tasks.run, pool=lab.pool))


@tidy
def targets_by_microbatch(request, emit):
    return [batch.targets > 0 for batch in start(request, emit).trainer.batches.train(1)]


def test_a_rank_takes_its_share_and_adds_blank_passes_only_for_its_own_block(lab):
    train = {"global_batch_size": 9, "device_microbatch_size": 1}
    job = job_on(lab, [[1, 1], [0.25]], parallel={"data": 3}, train=train, **SHARDED)
    assert [rank.samples for rank in job.plan.ranks] == [4, 4, 1]
    job.plan.ranks[0].samples, job.plan.ranks[1].samples = 5, 3
    passes = run_ranks(job, targets_by_microbatch, pool=lab.pool).results
    assert passes == {0: [True] * 5, 1: [True] * 3 + [False] * 2, 2: [True]}
