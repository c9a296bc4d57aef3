import pytest

from skerry_service.planning import plan
from tests.planning.cases import SMALL, cluster, job


@pytest.mark.parametrize(
    ("parallel", "sections", "field"),
    [
        ({"data": 2}, {"mp": {"async_allreduce": True}}, "mp.async_allreduce"),
        ({"data": 2}, {"mp": {"sync_mode": "average"}}, "mp.sync_mode"),
        ({"tensor": 2}, {"mp": {"sync_mode": "average"}}, "mp.sync_mode"),
        ({}, {"train": {"pipeline_schedule": "interleaved"}}, "train.pipeline_schedule"),
        ({}, {"distopt": {"overlap_grad_sync": False}}, "distopt.overlap_grad_sync"),
        (
            {"data": 2},
            {"distopt": {"param_sync_dtype": "bf16", "shard": "none"}},
            "distopt.param_sync_dtype",
        ),
        (
            {"data": 2},
            {"distopt": {"overlap_param_sync": True, "shard": "none"}},
            "distopt.overlap_param_sync",
        ),
        ({"data": 2}, {"distopt": {"cross_block_dtype": "bf16"}}, "distopt.cross_block_dtype"),
        ({"data": 2}, {"distopt": {"shard": "all"}}, "distopt.shard"),
        ({"data": 4}, {"network": {"in_block": "IB"}}, "network.in_block"),
        ({"data": 4}, {"batch": 2}, "parallel.data"),
        ({"data": 4}, {"train": {"device_microbatch_size": 5}}, "train.device_microbatch_size"),
    ],
)
def test_a_setting_that_the_layout_cannot_use_gets_one_warning(parallel, sections, field):
    planned = plan(job(parallel, **sections), SMALL, cluster([2], [2]))
    assert [warning.split()[0] for warning in planned.warnings] == [field]


def test_defaults_get_no_warning_even_when_written_out():
    spec = job(mp={"need_broadcast_data": True}, distopt={"shard": "block"})
    assert plan(spec, SMALL, cluster([1])).warnings == []


def test_settings_at_work_get_no_warning():
    spec = job(
        {"data": 4, "tensor": 2},
        mp={"sync_param": True, "sync_mode": "average", "async_allreduce": True},
        distopt={"overlap_param_sync": True, "cross_block_dtype": "bf16", "shard": "all"},
        network={"in_block": "IB", "cross_block": "Plugin"},
    )
    assert plan(spec, SMALL, cluster([4], [4], gpus=True)).warnings == []
