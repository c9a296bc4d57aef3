"""int8 and int4 across blocks: near the plain loop, with the same bits in every copy."""

import zlib
from functools import partial

import pytest
import torch

from benchmarks.check_gpu.narrow import Mirror
from skerry.rules.replicas import GROUP, wire_bytes
from skerry_worker.runtime.distopt.narrow import NarrowChange, NarrowSum
from skerry_worker.runtime.distopt.packing import Packing
from skerry_worker.runtime.training.loop import start
from tests.runtime.lab import run_ranks
from tests.runtime.models import tiny
from tests.runtime.pool import tidy
from tests.runtime.test_checkpoints import assert_same_bits, crash, pausing
from tests.runtime.test_memory_errors import _short_of_memory
from tests.runtime.tracing import settle

CPU = torch.device("cpu")
WIRES = ["int8", "int4"]


def packed_and_unpacked(wire, rows):
    packing = Packing(wire)
    packed = packing.empty(*rows.shape[:2], rows.device)
    rounded = packing.pack(rows, packed)
    assert packed.nbytes == rows.numel() * wire_bytes(wire)
    return rounded, packing.unpack(packed)


@pytest.mark.parametrize(("wire", "levels"), [("int8", 127), ("int4", 7)])
def test_each_number_is_within_half_a_step_of_its_own_group(wire, levels):
    torch.manual_seed(0)
    rows = torch.randn(3, 999, GROUP) * 10 ** torch.empty(3, 999, 1).uniform_(-12, 30)
    rows[0, 0], rows[0, 1, ::2] = 0, 0
    rounded, unpacked = packed_and_unpacked(wire, rows)
    assert torch.equal(rounded, unpacked)
    half_a_step = rows.abs().amax(2, keepdim=True) / levels / 2
    assert ((unpacked - rows).abs() <= 1.005 * half_a_step).all()
    assert not unpacked[rows == 0].any()


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_stays_so(wire, bad):
    rows = torch.ones(1, 4, GROUP)
    rows[0, 1, 5] = bad
    for values in packed_and_unpacked(wire, rows):
        assert values[0].isfinite().all(1).tolist() == [True, False, True, True]


def test_small_numbers_beside_an_outlier_arrive_in_full():
    torch.manual_seed(0)
    mine = torch.rand(8, GROUP) / 10
    mine[:, 0], mine[:, 1] = 1, 2e-3
    narrow, total = NarrowSum(Mirror(), mine.numel(), "int4", CPU), torch.zeros(mine.numel())
    for _ in range(200):
        narrow.start(both := mine.flatten().clone())()
        narrow.commit()
        total += both / 2
    assert (total - 200 * mine.flatten()).abs().max() < 0.1


def test_an_error_that_no_gradient_joins_does_not_become_subnormal():
    torch.manual_seed(0)
    narrow = NarrowSum(Mirror(), 4 * GROUP, "int4", CPU)
    for step in range(50):
        gradient = torch.randn(2, 2, GROUP)
        gradient[:, 0] *= step == 0
        narrow.start(gradient.view(-1))()
        narrow.commit()
    left = narrow.errors[:, 0].float().abs()
    assert torch.finfo().tiny ** 0.5 < left[left > 0].median() < 1e-15


@tidy
def _sums(request, emit):
    (twins,) = (t.group for t in start(request, emit).mesh.replicas.twins)

    def total(narrow, flat, commit=True):
        narrow.start(flat := flat.clone())()
        if commit:
            narrow.commit()
        return flat

    for wire, step in (("int8", 1 / 127), ("int4", 1 / 7)):
        for length in (1, 1000, 6 * GROUP):
            torch.manual_seed(length)
            everyones = torch.rand(twins.size, length) * 2 - 1
            mine, exact = everyones[twins.index], everyones.sum(0)
            narrow = NarrowSum(twins, length, wire, CPU)
            first = total(narrow, mine)
            assert (first - exact).abs().max() < step * twins.size
            assert all(map(first.equal, twins.gather_objects(first)))

            # Errors do not add up, so the mean of 10 is 10 times nearer.
            mean = sum((total(narrow, mine) for _ in range(9)), first) / 10
            assert (mean - exact).abs().max() < 1.2 * step * twins.size / 10

            expected, spoilt = total(narrow, mine, commit=False), mine / twins.index
            assert not total(narrow, spoilt, commit=False).isfinite().all()
            assert not total(narrow, 0 * mine, commit=False).any()
            assert total(narrow, mine).equal(expected)

            small = total(narrow, mine / 1e4) * 1e4  # as after a spike, or with few targets
            assert (small - exact).norm() < 2 * step * everyones.norm(dim=1).sum()

            scattered = total(NarrowSum(twins, length, wire, CPU, scatter=True), mine)
            assert (twins.parts(scattered - exact)[twins.index].abs() < step * twins.size).all()

            change, values = NarrowChange(twins, length, wire, CPU), torch.zeros(length)
            for _ in range(2):
                change.follow(values, twins.parts(exact)[twins.index], torch.float32)
                change.start(values, torch.float32)()
            assert (values - exact).abs().max() < step**2 * twins.size
            assert all(map(values.equal, twins.gather_objects(values)))


@pytest.mark.parametrize("blocks", [2, 3])
def test_twins_get_the_same_sum_and_owe_its_error_only_once_it_is_used(lab, blocks):
    lab.train(_sums, [1] * blocks, parallel={"data": blocks})


@tidy
def _checksums(request, emit):
    """Of each piece that this rank holds, by what it is a copy of."""
    loop = start(request, emit)
    loop.run()
    parameters = loop.trainer.parameters
    return {
        (piece.name, piece.run.start): zlib.crc32(parameters.value(piece).float().numpy().tobytes())
        for piece in parameters.trained
    }


TIED = {"config": tiny("llama", tie_word_embeddings=True)}
JOBS = {
    "three unequal blocks": ([2, 1, 1], {"parallel": {"data": 4}}, {}),
    "the state divided, in unequal blocks": (
        [2, 1],
        {"parallel": {"data": 3}},
        {"shard": "all", "overlap_param_sync": True, "param_sync_dtype": "bf16"},
    ),
    "tied stages": ([2, 2], {"parallel": {"data": 2, "pipeline": 2}, "model": TIED}, {}),
}
MORE_JOBS = {
    "tensor, unsynchronised": (
        [2, 2],
        {"parallel": {"data": 2, "tensor": 2}, "mp": {"sync_grad": False, "sync_param": False}},
        {"shard": "all"},
    ),
    "tied stages, divided": (
        [2, 2],
        {"parallel": {"data": 2, "pipeline": 2}, "model": TIED},
        {"shard": "all"},
    ),
    "sequence": (
        [2, 2],
        {"parallel": {"data": 2, "sequence": 2}},
        {},
    ),
    "five blocks": ([1] * 5, {"parallel": {"data": 5}}, {"shard": "all"}),
    "no shards": ([2, 1], {"parallel": {"data": 3}}, {"shard": "none", "grad_sync_dtype": "bf16"}),
    "sharded": ([2, 2], {"parallel": {"data": 4}}, {"shard_params": True}),
    "sharded and divided, in bf16": (
        [2, 1, 1],
        {"parallel": {"data": 4}, "train": {"precision": "bf16"}},
        {"shard_params": True, "shard": "all", "overlap_param_sync": True},
    ),
    "experts": (
        [2, 2],
        {"parallel": {"data": 4, "expert": 2}, "model": {"config": tiny("qwen3_moe")}},
        {"shard": "all"},
    ),
    "LoRA": ([1, 1], {"parallel": {"data": 2}, "lora": {"r": 4}}, {"overlap_grad_sync": False}),
}


@pytest.mark.steps(5)
@pytest.mark.parametrize(
    ("name", "wire"),
    [
        *((name, "int4") for name in JOBS),
        *(pytest.param(name, "int4", marks=pytest.mark.exhaustive) for name in MORE_JOBS),
        *(pytest.param(name, "int8", marks=pytest.mark.exhaustive) for name in JOBS | MORE_JOBS),
    ],
)
def test_a_job_follows_the_plain_loop_and_its_copies_stay_equal(lab, name, wire):
    blocks, sections, distopt = (JOBS | MORE_JOBS)[name]
    distopt = {"shard": "block", "cross_block_dtype": wire} | distopt
    run = lab.train(_checksums, blocks, distopt=distopt, **sections)
    expected = lab.reference(run.job)
    is_fine = wire == "int8" and "bf16" not in str([sections, distopt])
    assert run.curve() == pytest.approx(expected.losses, rel=2e-3 if is_fine else 1e-2)
    assert run.curve("grad_norm") == pytest.approx(
        expected.grad_norms, rel=0.02 if is_fine else 0.1
    )
    seen = {}
    for checksums in run.results.values():
        for piece, checksum in checksums.items():
            assert seen.setdefault(piece, checksum) == checksum, piece
    assert run.curve("cross_block_bytes")[-1] == pytest.approx(
        run.job.plan.cross_block_bytes,
        rel=0.15,  # for the padding of tiny tensors
    )


@pytest.mark.steps(4)
def test_a_step_that_is_done_again_leaves_no_trace(lab):
    """Rank 1 fails at the end of a backward pass, when most buckets have crossed."""
    distopt = {"cross_block_dtype": "int4", "shard": "all", "overlap_param_sync": True}
    train = {"device_microbatch_size": "auto", "global_batch_size": 4}
    job = lab.job([1, 1], parallel={"data": 2}, train=train, distopt=distopt)
    job.plan.device_microbatch_size = 2
    failing = partial(_short_of_memory, rank=1, from_step=3, fits=1, backward=True)
    redone = run_ranks(job, failing, pool=lab.pool)
    assert len(redone.warnings) == 1
    job = lab.job([1, 1], parallel={"data": 2}, train=train, distopt=distopt)
    job.plan.device_microbatch_size = 2
    halved = run_ranks(job, _halving_after_two, pool=lab.pool)
    assert halved.curve("grad_norm") == redone.curve("grad_norm")


@tidy
def _halving_after_two(request, emit):
    loop = start(request, emit)
    for step in range(1, 5):
        loop.trainer.batches.size = 2 if step < 3 else 1
        loop.step(step)
    settle(loop)
    loop.auto_microbatch.close()
    loop.mesh.world.barrier()


@tidy
def _poisoned_in_step_2(request, emit):
    loop, changed = start(request, emit), []
    carried = loop.trainer.optimizer.exchange.carried()
    for step in (1, 2, 3):
        if (step, loop.mesh.rank) == (2, 1):
            loop.trainer.model.pieces[-1].parameter.grad.view(-1)[0] = torch.inf
        before = {name: tensor.clone() for name, tensor in carried.items()}
        loop.step(step)
        changed.append(any(not carried[name].equal(before[name]) for name in carried))
    settle(loop)
    return changed


@pytest.mark.steps(3)
def test_all_blocks_skip_a_step_that_is_not_finite_in_one_and_keep_their_errors(lab):
    distopt = {"cross_block_dtype": "int4", "shard": "all"}
    run = lab.train(_poisoned_in_step_2, [1, 1], parallel={"data": 2}, distopt=distopt)
    assert [norm is None for norm in run.curve("grad_norm")] == [False, True, False]
    assert list(run.results.values()) == [[True, False, True]] * 2


@pytest.mark.steps(6)
def test_the_errors_of_a_step_with_many_targets_do_not_drown_one_with_few(lab):
    def row(number):
        ids = [(number * at) % 251 for at in range(1, 201)]
        targets = (199, 1)[number // 2 % 2]
        return {"input_ids": ids, "labels": [-100] * (200 - targets) + ids[200 - targets :]}

    rows = lab.write_rows("unequal-targets.jsonl", map(row, range(12)))
    run = lab.train(
        blocks=[1, 1],
        parallel={"data": 2},
        data={"train": rows, "eval": None, "seq_len": 200, "shuffle": False},
        train={"global_batch_size": 2, "device_microbatch_size": 1},
        distopt={"cross_block_dtype": "int4"},
    )
    expected = lab.reference(run.job)
    assert run.curve() == pytest.approx(expected.losses, rel=1e-2)
    assert run.curve("grad_norm") == pytest.approx(expected.grad_norms, rel=0.06)


@pytest.mark.steps(7)
@pytest.mark.parametrize(
    ("blocks", "distopt"),
    [
        ([1, 1], {"shard": "all", "overlap_param_sync": True}),
        pytest.param([2, 1, 1], {"shard": "block"}, marks=pytest.mark.exhaustive),
        pytest.param(
            [2, 2],
            {"shard": "all", "shard_params": True, "param_sync_dtype": "bf16"},
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["divided", "unequal", "sharded"],
)
def test_a_lost_rank_and_a_pause_repeat_bit_for_bit(lab, blocks, distopt):
    job = {
        "blocks": blocks,
        "parallel": {"data": sum(blocks)},
        "distopt": distopt | {"cross_block_dtype": "int4"},
        "checkpoint": {"every": 1},
        "data": {"eval": None},
    }
    crashed = crash(lab, rank=1, step=4, where="backward", **job)
    paused = lab.resume(crashed, partial(pausing, after=5), **job)
    assert paused.from_step in (2, 3)  # the last save may have been under way
    resumed = lab.resume(paused, **job)
    assert resumed.from_step == 5
    assert_same_bits(resumed, lab.train(**job))


@pytest.mark.exhaustive
@pytest.mark.steps(6)
def test_another_layout_goes_on_from_the_masters_without_the_errors(lab):
    distopt = {"cross_block_dtype": "int4", "shard": "all"}
    paused = lab.train(partial(pausing, after=3), [1, 1], parallel={"data": 2}, distopt=distopt)
    resumed = lab.resume(paused, blocks=[2, 1], parallel={"data": 3}, distopt=distopt)
    assert resumed.from_step == 3
    assert resumed.curve() == pytest.approx(lab.reference(resumed.job).losses, rel=1e-2)
