"""Layouts and settings that must all give the reference result."""

import pytest
import torch

from skerry_worker import tasks
from skerry_worker.runtime.bootstrap import cpu
from skerry_worker.runtime.comm.group import Group
from tests.runtime.models import tiny
from tests.runtime.pool import patch, tidy
from tests.runtime.small import TWO_LAYERS

SYNCS = {"sync_grad": True, "sync_param": True, "sync_moment": True}
SWITCHES = {
    "defaults": {},
    "each rank reads": {"mp": {"need_broadcast_data": False}},
    "async_allreduce": {"mp": {"async_allreduce": True}},
    **{switch: {"mp": {switch: True}} for switch in SYNCS},
    "average": {"mp": {**SYNCS, "sync_mode": "average"}},
    "no overlap_grad_sync": {"distopt": {"overlap_grad_sync": False}},
    "overlap_param_sync": {"distopt": {"overlap_param_sync": True}},
    "shard all": {"distopt": {"shard": "all"}},
    "shard none": {"distopt": {"shard": "none"}},
}


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize(
    "blocks",
    [pytest.param([4], marks=pytest.mark.exhaustive), [2, 2]],
    ids=["one block", "two blocks"],
)
def test_no_switch_changes_the_result(lab, blocks, switch):
    parallel = {"data": 2, "tensor": 2}
    run = lab.train(blocks=blocks, parallel=parallel, **SWITCHES[switch], **TWO_LAYERS)
    lab.assert_reference(run)
    assert (run.curve("cross_block_bytes")[-1] > 0) == (len(blocks) == 2)


@pytest.mark.parametrize("overlap", [pytest.param(False, marks=pytest.mark.exhaustive), True])
@pytest.mark.parametrize("shard", ["block", "all", "none"])
def test_blocks_of_three_and_one_give_the_reference_result(lab, shard, overlap):
    distopt = {"shard": shard, "overlap_grad_sync": overlap, "overlap_param_sync": overlap}
    run = lab.train(blocks=[3, 1], parallel={"data": 4}, distopt=distopt, **TWO_LAYERS)
    lab.assert_reference(run)


def test_three_unequal_blocks_need_not_divide_the_batch(lab):
    run = lab.train(blocks=[3, 2, 1], parallel={"data": 6}, distopt={"shard": "all"}, **TWO_LAYERS)
    lab.assert_reference(run)


def test_there_may_be_more_replicas_than_samples(lab):
    lab.assert_reference(lab.train(parallel={"data": 3}, train={"global_batch_size": 2}))


def test_a_tensor_group_that_spans_blocks_still_lines_up_its_shards(lab):
    run = lab.train(blocks=[5, 1], parallel={"data": 3, "tensor": 2}, mp=SYNCS, **TWO_LAYERS)
    lab.assert_reference(run)


def test_pipelines_keep_one_order_when_only_some_of_them_cross_blocks(lab):
    run = lab.train(blocks=[3, 1], parallel={"tensor": 2, "pipeline": 2})
    groups = run.job.plan.groups
    assert [g["crosses_blocks"] for g in groups if g["kind"] == "pipeline"] == [False, True]
    lab.assert_reference(run)


def test_tensor_pipeline_and_sequence_work_together(lab):
    run = lab.train(
        blocks=[4, 4],
        parallel={"tensor": 2, "pipeline": 2, "sequence": 2},
        train={"global_batch_size": 4, "device_microbatch_size": 0.5},
        mp={"async_allreduce": True},
        distopt={"overlap_param_sync": True},
    )
    lab.assert_reference(run)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_stages_may_outnumber_microbatches_and_layers(lab, schedule):
    train = {"device_microbatch_size": 5, "pipeline_schedule": schedule}
    lab.assert_reference(lab.train(parallel={"pipeline": 4}, train=train))


def test_three_ranks_can_each_take_a_third_of_a_sample(lab):
    train = {"global_batch_size": 2, "device_microbatch_size": 0.3333}
    lab.assert_reference(lab.train(parallel={"sequence": 3}, train=train, **TWO_LAYERS))


def test_long_documents_each_get_their_own_attention_kernel(lab):
    rows = [{"text": "the tide turns. " * (9 + number % 13)} for number in range(40)]
    run = lab.train(
        data={"train": lab.write_rows("long.jsonl", rows), "seq_len": 500},
        train={"global_batch_size": 2},
        parallel={"sequence": 2},
        **TWO_LAYERS,
    )
    lab.assert_reference(run)


def test_rotary_tables_that_depend_on_length_do_not_depend_on_the_layout(lab):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    draw = torch.Generator().manual_seed(0)
    rows = [{"input_ids": ids} for ids in torch.randint(257, (40, 25), generator=draw).tolist()]
    run = lab.train(
        model={"config": tiny("llama", max_position_embeddings=16, rope_parameters=rope)},
        data={"train": lab.write_rows("ids.jsonl", rows)},
        parallel={"sequence": 2},
    )
    lab.assert_reference(run)


@pytest.mark.exhaustive
def test_a_compiled_model_gives_the_reference_result(lab):
    run = lab.train(parallel={"tensor": 2}, train={"compile": True}, body=_counting_graphs)
    lab.assert_reference(run)
    assert all(run.results.values())


def _counting_graphs(request, emit):
    tasks.run(request, emit)
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    ("blocks", "parallel"),
    [([3, 1], {"data": 4}), ([4, 4], {"data": 2, "tensor": 2, "pipeline": 2})],
)
def test_the_collectives_written_for_nccl_give_the_reference_result_on_gloo(lab, blocks, parallel):
    run = lab.train(
        _with_library_collectives,
        blocks,
        parallel=parallel,
        train={"pipeline_schedule": "interleaved"},
        distopt={"shard": "all"},
    )
    lab.assert_reference(run)


@tidy
def _with_library_collectives(request, emit):
    patch(cpu, "GlooGroup", Group)
    tasks.run(request, emit)
