from dataclasses import replace

import pytest

from skerry.plan import Degrees
from skerry_service.planning import Shortage, Speeds, plan
from tests.planning.cases import (
    GIB,
    LLAMA_8B,
    LLAMA_70B,
    SMALL,
    SMOL,
    cluster,
    crossing,
    job,
    llama,
)


def test_device_and_precision_follow_the_cluster():
    mixed = cluster([2], gpus=True)
    mixed[0].cpus = mixed[0].free_cpus = 4
    on_gpus, on_cpus = plan(job(), SMALL, mixed), plan(job(), SMALL, cluster([2]))
    assert (on_gpus.device, on_gpus.precision) == ("cuda", "bf16")
    assert (on_cpus.device, on_cpus.precision) == ("cpu", "fp32")

    spec = job(resources={"device": "cpu"})
    assert plan(spec, SMALL, mixed, Speeds(flops=1e15)).step_s < on_cpus.step_s
    assert plan(spec, SMALL, mixed).step_s == on_cpus.step_s


def test_data_takes_what_the_workers_leave_over():
    assert plan(job({"tensor": 2}, workers=6), SMALL, cluster([8])).parallel.data == 3
    assert plan(job({"tensor": 2}), SMALL, cluster([8])).parallel.data == 1


@pytest.mark.parametrize(("mbit", "pipeline"), [(50, 2), (200, 2), (10_000, 1)])
def test_a_slow_uplink_carries_activations_and_a_fast_one_gradients(mbit, pipeline):
    speeds = Speeds(cross_block=mbit * 1e6 / 8)
    planned = plan(job("auto", workers=4), SMALL, cluster([1, 1], [1, 1]), speeds)
    assert planned.parallel == Degrees(data=4 // pipeline, pipeline=pipeline)
    assert crossing(planned) == {"pipeline" if pipeline > 1 else "twin"}
    times = [planned.step_s, *(other.step_s for other in planned.alternatives)]
    assert len(times) > 3 and times == sorted(times)


def test_without_workers_auto_takes_the_fewest_that_fit():
    nodes = cluster([8, 8], gpu_gib=40)
    assert plan(job("auto"), SMALL, nodes).parallel.workers == 1
    planned = plan(job("auto"), LLAMA_8B, nodes)
    assert (planned.parallel.data, planned.parallel.workers) == (1, 4)
    assert planned.memory_per_rank_bytes < 40 * GIB


def test_auto_takes_more_workers_rather_than_split_a_group_across_blocks():
    planned = plan(job("auto"), LLAMA_8B, cluster(*[[1]] * 8, gpu_gib=40))
    assert crossing(planned) == {"pipeline"}


def test_the_number_of_workers_does_not_depend_on_who_else_is_running():
    with pytest.raises(Shortage) as shortage:
        plan(job("auto"), LLAMA_8B, cluster([(3, 8)], gpu_gib=40))
    assert (shortage.value.workers, shortage.value.ever) == (4, True)


def test_a_model_that_cannot_be_split_is_only_replicated():
    shape = replace(
        SMALL, splittable=False, kinds=(replace(SMALL.kinds[0], heads=0, kv_heads=0, mlp=0),)
    )
    planned = plan(job("auto", workers=4), shape, cluster([2], [2]), Speeds(cross_block=1e5))
    assert planned.parallel == Degrees(data=4)
    assert planned.cross_block_bytes == 2 * 4 * shape.parameters


def test_a_fraction_fixes_the_sequence_degree():
    spec = job("auto", workers=6, train={"device_microbatch_size": 0.3333})
    planned = plan(spec, SMALL, cluster([6]))
    assert (planned.parallel.sequence, planned.device_microbatch_size) == (3, 0.3333)


@pytest.mark.parametrize(
    ("parallel", "batch", "seq_len", "size"),
    [
        ({}, 64, 256, 8),
        ({}, 12, 256, 6),
        ({}, 3, 256, 3),
        ({}, 8, 8192, 1),
        ({"pipeline": 2}, 8, 256, 1),
        ({"sequence": 2}, 8, 256, 4),
        ({"sequence": 2}, 1, 256, 0.5),
        ({"sequence": 3}, 8, 8192, 1 / 3),
    ],
)
def test_a_microbatch_on_cpus_is_as_large_as_helps(parallel, batch, seq_len, size):
    planned = plan(job(parallel, batch=batch, seq_len=seq_len), SMALL, cluster([4]))
    assert planned.device_microbatch_size == size


def test_the_microbatch_shrinks_to_fit():
    spec = job(batch=64, seq_len=1024)
    roomy, tight = (plan(spec, SMOL, cluster([1], gpu_gib=gib)) for gib in (80, 8))
    assert tight.device_microbatch_size < roomy.device_microbatch_size
    assert tight.memory_per_rank_bytes < 8 * GIB


def test_the_stage_with_the_output_layer_gets_fewer_layers():
    assert plan(job({"pipeline": 2}), SMOL, cluster([2])).stages == [19, 11]
    heavy_head = llama(2, 64, 4, 4, 128, 50_000)
    assert plan(job({"pipeline": 4}), heavy_head, cluster([4])).stages == [0, 1, 1, 0]


def test_interleaving_gives_each_rank_two_stages():
    spec = job({"pipeline": 2}, train={"pipeline_schedule": "interleaved"})
    stages = plan(spec, SMOL, cluster([2])).stages
    assert (len(stages), sum(stages[::2]), sum(stages[1::2])) == (4, 19, 11)
    assert stages[3] == min(stages)


def test_buckets_are_many_unless_the_link_is_far():
    spec, nodes = job({"data": 2}), cluster([1], [1])
    near = plan(spec, SMOL, nodes, Speeds(cross_block_latency_s=1e-4))
    far = plan(spec, SMOL, nodes, Speeds(cross_block_latency_s=0.05))
    assert 4 * SMOL.parameters / (near.bucket_cap_mb * 2**20) == pytest.approx(32, abs=1)
    assert far.bucket_cap_mb > 2 * near.bucket_cap_mb
    assert plan(job(distopt={"bucket_cap_mb": 0.01}), SMOL, nodes).bucket_cap_mb == 0.01


def test_thousands_of_gpus_are_all_used():
    nodes = cluster(*[[8] * 16] * 32, gpu_gib=80)
    planned = plan(job("auto", workers=4096, batch=4096, seq_len=4096), LLAMA_70B, nodes)
    assert len(planned.ranks) == 4096
    assert crossing(planned) <= {"pipeline", "twin"}


def test_bubbles_cost_less_where_ranks_share_cores():
    def slowdown(parallel):
        spec, nodes = job(parallel), cluster([4])
        own = plan(spec, SMOL, nodes, Speeds(flops=4e10))
        return plan(spec, SMOL, nodes, Speeds(flops=8e10, cores=2)).step_s / own.step_s

    assert slowdown({"data": 4}) == pytest.approx(1)
    assert slowdown({"pipeline": 4}) < 0.9


def test_two_stages_that_share_their_cores_do_not_shrink_microbatches_for_a_bubble():
    spec = job({"data": 2, "pipeline": 2}, batch=16, seq_len=256)
    speeds = Speeds(flops=9e10, cross_block=2.4e7, cores=2)
    shared = plan(spec, SMALL, cluster([2], [2]), speeds)
    own = plan(spec, SMALL, cluster([2], [2]), replace(speeds, cores=4))
    assert (shared.device_microbatch_size, own.device_microbatch_size) == (2, 1)


def test_parameters_are_sharded_sooner_than_a_group_is_split_across_blocks():
    def planned(shard_params):
        degrees = {"data": "auto", "tensor": "auto"}
        spec = job(degrees, workers=8, distopt={"shard_params": shard_params})
        return plan(spec, LLAMA_8B, cluster([4], [4], gpu_gib=37))

    assert "tensor" in crossing(spanning := planned(False))
    assert "auto found none that fill the workers and fit" in spanning.warnings[0]
    assert planned("auto").shard_params and crossing(planned("auto")) == {"twin"}
