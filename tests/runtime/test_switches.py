"""Each switch changes who communicates, and when. `test_layouts` shows the result unchanged."""

import os
from functools import partial
from itertools import pairwise
from unittest import mock

import pytest
import torch

from skerry_worker.runtime.comm import gloo
from skerry_worker.runtime.comm.gloo import GlooGroup
from skerry_worker.runtime.training.loop import start
from tests.runtime.models import SIZES, tiny
from tests.runtime.pool import patch, tidy
from tests.runtime.small import shallow
from tests.runtime.tracing import held_back, settle, traced

LAYERS = SIZES["num_hidden_layers"]
ONE_MICROBATCH = {"device_microbatch_size": 8}


def traces(lab, blocks=None, **sections):
    return lab.train(traced, blocks, **sections).results


def test_with_need_broadcast_data_only_a_groups_first_rank_reads(lab):
    job = {"model": shallow(1), "parallel": {"data": 2, "tensor": 2}}
    on, off = traces(lab, **job), traces(lab, mp={"need_broadcast_data": False}, **job)
    assert [on[rank].count("read") for rank in range(4)] == [1, 0, 1, 0]
    assert [off[rank].count("read") for rank in range(4)] == [1, 1, 1, 1]
    assert (on[1].count("tensor broadcast"), off[1].count("tensor broadcast")) == (1, 0)


def test_a_layer_costs_two_all_reduces_each_way(lab):
    trace = traces(
        lab, model={"config": tiny("qwen2")}, parallel={"tensor": 2}, train=ONE_MICROBATCH
    )
    embedding, loss_forward, loss_backward = 1, 1, 1
    assert trace[0].count("tensor all_reduce") == (
        4 * LAYERS + embedding + loss_forward + loss_backward
    )


@pytest.mark.steps(4)
def test_a_tensor_pair_on_one_host_sums_in_shared_memory_to_the_same_bits(lab):
    job = {"model": shallow(1), "parallel": {"tensor": 2}, "mp": {"async_allreduce": True}}
    near, far = (lab.train(_largest_message, blocks, **job) for blocks in ([2], [1, 1]))
    assert near.curve("grad_norm") == far.curve("grad_norm")
    assert near.curve("in_block_bytes")[-1] == far.curve("cross_block_bytes")[-1]
    assert near.results[0] == 1 < far.results[0]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_tensor_pair_that_cannot_share_memory_uses_its_sockets(lab, rank):
    run = lab.train(partial(_without_window, rank), parallel={"tensor": 2}, train={"steps": 1})
    assert run.results[0] == run.results[1] > 1


@tidy
def _without_window(rank, request, emit):
    if request.rank == rank:
        patch(gloo, "os", mock.Mock(wraps=os, O_RDWR=os.O_RDWR))
        gloo.os.ftruncate.side_effect = gloo.os.open.side_effect = PermissionError
    return _largest_message(request, emit)


@tidy
def _largest_message(request, emit):
    loop, sizes, send = start(request, emit), [], GlooGroup._start

    def recording(group, sends, receives):
        sizes.extend(tensor.nbytes for _, tensor in sends if group.kind == "tensor")
        return send(group, sends, receives)

    patch(GlooGroup, "_start", recording)
    loop.run()
    return max(sizes)


@pytest.mark.parametrize(("overlap", "expected"), [(False, 0), (True, 2 * LAYERS)])
def test_async_allreduce_computes_weight_gradients_while_it_reduces(lab, overlap, expected):
    mp = {"async_allreduce": overlap}
    trace = traces(lab, parallel={"tensor": 2}, train=ONE_MICROBATCH, mp=mp)[0]
    assert list(pairwise(trace)).count(("tensor all_reduce", "weight gradient")) == expected


@pytest.mark.parametrize("parallel", [{"data": 2}, {"data": 2, "pipeline": 2}], ids=str)
@pytest.mark.parametrize("overlap", [False, True])
def test_overlap_grad_sync_starts_buckets_in_the_last_backward_pass(lab, parallel, overlap):
    for trace in traces(lab, parallel=parallel, distopt={"overlap_grad_sync": overlap}).values():
        assert trace.index("start reduce") > trace.last("product")
        assert (trace.index("start reduce") < trace.last("weight gradient")) == overlap
        assert trace.count("start reduce") == trace.count("start gather")


def test_the_bucket_of_norms_holds_back_no_other(lab):
    """It is finished last, and buckets leave in one order."""
    trace = traces(lab, parallel={"data": 2}, train=ONE_MICROBATCH)[0]
    products = [at for at, entry in enumerate(trace) if entry == "weight gradient"]
    first_layers_attention = slice(products[-5], products[-4])  # between its MLP's and its own
    assert "start reduce" in trace[first_layers_attention]


@pytest.mark.parametrize("overlap", [False, True])
def test_overlap_param_sync_waits_for_each_bucket_where_the_forward_pass_needs_it(lab, overlap):
    trace = traces(lab, parallel={"data": 2}, distopt={"overlap_param_sync": overlap})[0]
    forward = trace[trace.index("product") : trace.index("weight gradient")]
    assert ("bucket wait" in forward) == overlap
    assert ("bucket wait" in trace[trace.last("start gather") :]) != overlap


def test_both_overlaps_really_run_beside_the_compute(lab):
    run = lab.train(
        held_back, parallel={"data": 2}, train=ONE_MICROBATCH, distopt={"overlap_param_sync": True}
    )
    assert run.results[0] == {"reduce during backward": True, "forward during gather": True}


@pytest.mark.parametrize(
    ("shard", "across"),
    [
        ("block", {"twin all_reduce"}),
        ("all", {"twin reduce_scatter", "twin all_gather"}),
        ("none", {"twin all_reduce"}),
    ],
)
def test_only_shards_cross_blocks(lab, shard, across):
    run = lab.train(traced, [2, 2], parallel={"data": 4}, distopt={"shard": shard})
    assert {entry for entry in run.results[0] if entry.startswith("twin")} - {"twin wait"} == across
    gradient = 4 * run.parameters
    assert run.curve("cross_block_bytes")[-1] == pytest.approx(2 * gradient, rel=0.02)


@pytest.mark.parametrize(("shard", "share"), [("block", 1 / 2), ("all", 1 / 4), ("none", 1)])
def test_shard_decides_how_much_state_a_rank_keeps(lab, shard, share):
    run = lab.train(_share_of_state, [2, 2], parallel={"data": 4}, distopt={"shard": shard})
    assert list(run.results.values()) == [share] * 4


@tidy
def _share_of_state(request, emit):
    loop = start(request, emit)
    settle(loop)
    buckets = loop.trainer.optimizer.buckets
    kept = sum(len(state.exp_avg) for bucket in buckets for state in bucket.states)
    return kept / sum(len(bucket.values) for bucket in buckets)


@pytest.mark.parametrize("mode", ["broadcast", "average"])
@pytest.mark.parametrize("switch", ["sync_grad", "sync_param", "sync_moment"])
def test_a_nudged_replica_is_put_back_by_its_own_switch_alone(lab, switch, mode):
    """Rank 1's gradient, value and moment of one norm are each nudged in turn."""
    run = lab.train(_nudged, parallel={"tensor": 2}, mp={switch: True, "sync_mode": mode})
    for what in ("sync_grad", "sync_param", "sync_moment"):
        (first, _), (second, _) = run.results[0][what], run.results[1][what]
        assert (first == second) == (what == switch), what
    settled, unsynced = zip(*(run.results[rank][switch] for rank in (0, 1)), strict=True)
    expected = unsynced[0] if mode == "broadcast" else sum(unsynced) / 2
    assert unsynced[1] - unsynced[0] == pytest.approx(1)
    assert settled[0] == pytest.approx(expected, abs=1e-6)


@tidy
def _nudged(request, emit):
    """For each switch, an element after a step and what it would be with no sync."""
    loop = start(request, emit)
    optimizer, nudge = loop.trainer.optimizer, loop.mesh.rank
    norm = loop.trainer.model.layers[0].input_layernorm.weight
    (state,) = optimizer.states_of(norm)
    norm.grad += nudge
    optimizer.finish_gradients()
    found = {"sync_grad": (norm.grad[0].item(), nudge)}
    optimizer.end_step()
    with torch.no_grad():
        norm += nudge
    state.exp_avg_sq.add_(nudge / optimizer.adam.betas[1])
    state.exp_avg.add_(nudge / optimizer.adam.betas[0])
    optimizer.update(lr=0, grad_scale=1)
    assert state.exp_avg[0].item() == pytest.approx(state.exp_avg_sq[0].item())
    found["sync_param"] = norm[0].item(), 1 + nudge
    found["sync_moment"] = state.exp_avg[0].item(), nudge
    settle(loop)
    return found


def test_sync_param_puts_back_master_weights_on_every_shard(lab):
    run = lab.train(
        _nudged_masters,
        parallel={"data": 2, "tensor": 2},
        train={"precision": "bf16"},
        mp={"sync_param": True},
        distopt={"overlap_param_sync": True},
    )
    assert all(result == run.results[0] for result in run.results.values())
    assert max(run.results[0]) < 1.1


@tidy
def _nudged_masters(request, emit):
    loop = start(request, emit)
    norms = [piece.parameter for piece in loop.trainer.model.pieces if piece.copies == "replicated"]
    for norm in norms:
        for state in loop.trainer.optimizer.states_of(norm):
            state.master.add_(loop.mesh.tensor.index)
    loop.step(1)
    loop.step(2)
    settle(loop)
    return torch.cat(norms).tolist()


@pytest.mark.parametrize(
    ("distopt", "in_block", "cross_block"),
    [
        ({"cross_block_dtype": "bf16"}, 1, 1 / 2),
        ({"grad_sync_dtype": "bf16"}, 3 / 4, 1 / 2),
        ({"grad_sync_dtype": "bf16", "cross_block_dtype": "fp32"}, 3 / 4, 1),
        ({"param_sync_dtype": "bf16"}, 3 / 4, 1),
    ],
    ids=str,
)
def test_a_16_bit_wire_halves_its_bytes_and_stays_near_the_reference(
    lab, distopt, in_block, cross_block
):
    run = lab.train(blocks=[2, 2], parallel={"data": 4}, distopt=distopt)
    gradient = 4 * run.parameters
    assert run.curve("in_block_bytes")[-1] == pytest.approx(4 * gradient * in_block, rel=0.02)
    assert run.curve("cross_block_bytes")[-1] == pytest.approx(2 * gradient * cross_block, rel=0.02)
    lab.assert_reference(run, tolerance=1e-2)


@pytest.mark.parametrize("shard", ["block", "all", "none"])
def test_replicas_stay_identical_over_16_bit_wires_and_unequal_blocks(lab, shard):
    distopt = {"shard": shard, "grad_sync_dtype": "bf16", "param_sync_dtype": "bf16"}
    run = lab.train(_values_after_two_steps, [3, 1], parallel={"data": 4}, distopt=distopt)
    assert len(set(run.results.values())) == 1


@tidy
def _values_after_two_steps(request, emit):
    loop = start(request, emit)
    loop.step(1)
    loop.step(2)
    settle(loop)
    return torch.cat([bucket.values for bucket in loop.trainer.optimizer.buckets]).numpy().tobytes()


def test_activation_checkpointing_computes_each_layer_again(lab):
    plain = traces(lab, train=ONE_MICROBATCH)[0]
    again = traces(lab, train={**ONE_MICROBATCH, "activation_checkpointing": True})[0]
    assert again.count("product") == 2 * plain.count("product") - 1  # all but the output layer


@pytest.mark.parametrize(
    ("blocks", "parallel"),
    [
        ([2, 2], {"data": 2, "tensor": 2}),
        ([2, 2], {"data": 2, "pipeline": 2}),
        ([3, 1], {"data": 4}),
        ([1, 1], {"tensor": 2}),
        ([1, 1], {"sequence": 2}),
    ],
    ids=str,
)
def test_the_plan_foresees_the_bytes_that_cross_blocks(lab, blocks, parallel):
    job = {"data": {"eval": None}, "train": {"steps": 2}}
    run = lab.train(blocks=blocks, parallel=parallel, **job)
    planned = run.job.plan.cross_block_bytes
    assert run.curve("cross_block_bytes")[-1] == pytest.approx(planned, rel=0.03)
