"""Blocks that train apart, against the plain loop, and through pauses, faults and a dead link."""

import queue
import time
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from skerry.messages.child import Heartbeat
from skerry.messages.tasks import Trained
from skerry.rules.cohorts import cohorts
from skerry_worker.errors import PeerError
from skerry_worker.runtime import reference
from skerry_worker.runtime.checkpoint.folder import Folder
from skerry_worker.runtime.checkpoint.reading import merged_weights
from skerry_worker.runtime.models.pieces import Piece
from skerry_worker.runtime.training import heartbeat
from skerry_worker.runtime.training.loop import start
from skerry_worker.runtime.training.merges import fragment_of
from tests.runtime.lab import RankError, run_ranks
from tests.runtime.models import tiny
from tests.runtime.pool import tidy
from tests.runtime.test_checkpoints import assert_same_bits, copy_of, dying, folders, pause
from tests.runtime.test_memory_errors import _short_of_memory

RARE = {
    "cross_block_every": 3,
    "cross_block_delay": 2,
    "cross_block_warmup": 2,
    "cross_block_dtype": "fp32",
    "outer_lr": 0.7,
    "outer_momentum": 0.8,
    "shard": "block",
}
TIED = {"config": tiny("llama", tie_word_embeddings=True)}
MIXTURE = {"config": tiny("qwen3_moe")}


def rare(blocks, parallel=None, distopt=None, **sections):
    parallel = {"data": sum(blocks)} if parallel is None else parallel
    return {"blocks": blocks, "parallel": parallel, "distopt": RARE | (distopt or {}), **sections}


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.data())
def test_a_pieces_fragment_is_what_it_holds_of_the_whole_tensors(data):
    whole, count = torch.arange(60).view(4, 5, 3), data.draw(st.integers(2, 70))
    dim, index = data.draw(st.sampled_from([0, 1])), data.draw(st.integers(0, count - 1))
    first = data.draw(st.integers(0, 3))
    held = whole.narrow(dim, first, data.draw(st.integers(1, 4 - first)))
    piece = Piece(held, "w", whole.shape, dim, slice(first, first + held.shape[dim]), "none")
    wanted = range(60 * index // count, 60 * (index + 1) // count)
    found = held.flatten()[fragment_of(piece, index, count)]
    assert found.tolist() == [x for x in held.flatten().tolist() if x in wanted]


JOBS = {
    "three unequal blocks": rare([2, 1, 1], distopt={"overlap_param_sync": True}),
    "tensor and LoRA, at once": rare(
        [2, 2],
        {"data": 2, "tensor": 2},
        {"cross_block_delay": 0, "cross_block_warmup": 0},
        lora={"r": 4},
    ),
    "tensor": rare([2, 2], {"data": 2, "tensor": 2}, model={"config": tiny("gpt2")}),
    "tied stages": rare([2, 2], {"data": 2, "pipeline": 2}, model=TIED),
    "stages across blocks": rare([1, 1, 1, 1], {"data": 2, "pipeline": 2}),
    "sequence": rare([2, 2], {"data": 2, "sequence": 2}),
    "sharded": rare([3, 2], distopt={"shard_params": True, "overlap_param_sync": True}),
    "no shards": rare([2, 1], distopt={"shard": "none", "cross_block_delay": 1}),
    "experts": rare([2, 2], {"data": 4, "expert": 2}, model=MIXTURE),
    "LoRA on experts": rare(
        [2, 2],
        {"data": 4, "expert": 2},
        {"shard_params": True},
        model=MIXTURE,
        lora={"r": 4, "targets": ["q_proj", "gate_up_proj", "down_proj"]},
    ),
    "more fragments than a norm has values": rare([1, 1], distopt={"cross_block_every": 5000}),
    "a replica without samples": rare([1, 1, 1], train={"global_batch_size": 2}),
}


@pytest.mark.exhaustive
@pytest.mark.steps(8)
@pytest.mark.parametrize("name", JOBS)
def test_blocks_follow_the_plain_loop(lab, name):
    run = lab.train(**JOBS[name])
    assert len(cohorts(run.job.spec, run.job.plan)) > 1
    lab.assert_reference(run)


@pytest.mark.steps(5)
def test_three_blocks_that_wait_for_each_merge_send_it_in_bf16_by_default(lab):
    distopt = {"cross_block_delay": 0, "cross_block_warmup": 0, "cross_block_dtype": None}
    run = lab.train(**rare([1, 1, 1], distopt=distopt))
    lab.assert_reference(run, tolerance=2e-3)
    ring = 2 * (3 - 1)
    assert run.curve("cross_block_bytes") == pytest.approx(
        [ring * 2 * run.parameters / 3] * 5, rel=0.01
    )


PAIR = rare([1, 1], train={"eval_every": 4})
NARROW = rare([1, 1], distopt={"cross_block_dtype": "int4"}, train={"eval_every": 4})


@pytest.fixture(scope="module")
def whole(lab):
    return lab.train(**PAIR, checkpoint={"every": 4})


@tidy
def _due_from_step_4(request, emit):
    loop = start(request, emit)
    saver = loop.checkpointer
    saver.is_due = lambda: loop.mesh.rank == 0 and loop.heartbeats.step >= 4 and not saver._saves
    loop.run()


@pytest.fixture(scope="module")
def narrow(lab):
    return lab.train(_due_from_step_4, **NARROW)


def test_a_wish_to_save_is_granted_once_when_all_blocks_have_heard_it(narrow):
    assert [event.step for event in narrow.of("checkpoint")] == [7]


def test_a_step_sends_one_fragment_and_evaluations_change_nothing(lab, whole):
    lab.assert_reference(whole)
    exact = lab.reference(lab.job(train={"steps": 10})).losses
    assert whole.curve()[:2] == pytest.approx(exact[:2], rel=1e-5)
    assert whole.curve()[-1] != pytest.approx(exact[-1], rel=1e-3)
    sent = whole.curve("cross_block_bytes")
    assert sent[0] == pytest.approx(2 * 4 * whole.parameters, rel=0.05)
    assert max(sent[2:]) <= 2.1 * sent[0] / 3  # a message may be counted a step late
    assert sum(sent[2:]) <= 8 * sent[0] / 3  # the last two leave too, for a job that goes on


def held_out_loss(job, weights):
    model = reference.initial_model(job.spec, job.storage).eval()
    samples = reference.Samples(job.dataset, job.storage).eval(0, job.dataset.eval_samples)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(weights[name].view(parameter.shape))
        return reference.mean_losses(model, samples)["loss"]


def test_a_checkpoint_gives_the_merged_model_that_was_evaluated(whole):
    losses = {event.step: event.loss for event in whole.of("eval")}
    assert list(losses) == [0, 4, 8, 10]
    for step, folder in zip((10, 8), Folder.all_in(whole.job.checkpoints), strict=True):
        weights = dict(merged_weights(folder))
        assert held_out_loss(whole.job, weights) == pytest.approx(losses[step], rel=1e-6)


def test_narrow_merges_stay_near_with_a_seventh_of_the_bytes(whole, narrow):
    assert narrow.curve() == pytest.approx(whole.curve(), rel=5e-3)
    assert narrow.of("eval")[-1].loss == pytest.approx(whole.of("eval")[-1].loss, rel=5e-3)
    assert max(narrow.curve("cross_block_bytes")[2:]) < whole.curve("cross_block_bytes")[0] / 10


@pytest.mark.parametrize(
    ("asked", "granted"),
    [(4, 7), *(pytest.param(*at, marks=pytest.mark.exhaustive) for at in [(1, 1), (2, 2), (5, 8)])],
)
def test_a_pause_with_merges_in_flight_repeats_bit_for_bit(lab, narrow, asked, granted):
    paused = pause(lab, after=asked, **NARROW)
    assert list(paused.results.values()) == [Trained(granted, paused=True)] * 2
    resumed = lab.resume(paused, **NARROW)
    assert [event.step for event in resumed.of("step")] == list(range(1, 11))
    assert [e.loss for e in resumed.of("eval")] == [e.loss for e in narrow.of("eval")]
    assert_same_bits(resumed, narrow)


def test_a_resume_in_another_layout_begins_with_the_merged_model(lab, whole, tmp_path):
    run = copy_of(whole, tmp_path)
    Folder.all_in(run.job.checkpoints)[0].remove()  # that of the last step
    run.events = [event for event in run.events if event.get("step") != 8 or event.type != "eval"]
    run.events = [event for event in run.events if event.get("step", 0) <= 8]
    resumed = lab.resume(run, **rare([2, 1], train={"eval_every": 4}))
    assert (resumed.from_step, resumed.warnings) == (8, [])
    evaluated, expected = ([event.loss for event in r.of("eval")] for r in (resumed, whole))
    assert evaluated[2] == pytest.approx(expected[2], rel=1e-6)
    assert resumed.curve() == pytest.approx(whole.curve(), rel=0.01)


def test_a_killed_rank_costs_the_steps_since_the_checkpoint_or_its_blocks_last_work(
    lab, narrow, tmp_path
):
    job = NARROW | {"checkpoint": {"every": 4}}
    with pytest.raises(RankError) as failure:
        run_ranks(lab.job(**job), partial(dying, rank=1, step=8, where="forward"), patient=True)
    shrunk = lab.resume(copy_of(failure.value.run, tmp_path))
    assert shrunk.from_step >= 6
    assert shrunk.warnings[0].startswith("1 of 2 blocks saved no state")
    assert shrunk.of("eval")[-1].loss == pytest.approx(narrow.of("eval")[-1].loss, rel=0.02)
    resumed = lab.resume(failure.value.run, **job)
    assert (resumed.from_step, resumed.warnings) == (4, [])
    assert_same_bits(resumed, narrow)


def _behind_a_dead_link(request, emit):
    """Block a never gets the merge that is due in step 6. Block b goes on until it must wait."""
    heartbeat.BEAT_S, orders = 0.05, queue.SimpleQueue()
    furthest = 5 + max(1, request.spec.distopt.cross_block_delay)

    def watching(event):
        emit(event)
        is_last = isinstance(event, Heartbeat) and event.step == furthest and event.collective
        if is_last and loop.trainer.meter._current == "waiting":
            orders.put("abort")

    loop = start(request, watching, orders)
    merges, wait = loop.trainer.merges, loop.trainer.merges.wait

    def stuck(step):
        if step == 6 and merges.is_due(step):
            while not Folder.all_in(request.checkpoints):
                time.sleep(0.02)
            raise PeerError("the link is dead")
        wait(step)

    if loop.mesh.place.block == "a":
        merges.wait = stuck
    loop.run()


def cut_off(lab, job):
    with pytest.raises(RankError, match="PeerError") as failure:
        run_ranks(lab.job(**job), _behind_a_dead_link, patient=True)
    return failure.value.run


def test_blocks_that_a_dead_link_stops_at_different_steps_lose_none(lab, narrow, tmp_path):
    run = cut_off(lab, NARROW)
    assert [folder.name[-9:] for folder in folders(run)] == ["05-rescue", "07-rescue"]
    shrunk = lab.resume(copy_of(run, tmp_path))
    assert (shrunk.from_step, shrunk.warnings) == (7, [])
    resumed = lab.resume(run, **NARROW)
    assert resumed.from_step == 7
    assert [event.step for event in resumed.of("step")] == list(range(1, 11))
    assert_same_bits(resumed, narrow)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "job",
    [
        rare([1, 1], distopt={"cross_block_delay": 0, "cross_block_dtype": "int8"}),
        rare([1, 2, 1], distopt={"cross_block_dtype": "int4"}, model=TIED),
        rare([2, 1], distopt={"cross_block_dtype": None}, train={"precision": "bf16"}),
    ],
    ids=["no delay", "three blocks", "bf16"],
)
def test_other_jobs_lose_no_step_to_a_dead_link_either(lab, job):
    resumed = lab.resume(cut_off(lab, job), **job)
    assert resumed.from_step == (7 if job["distopt"]["cross_block_delay"] else 6)
    assert_same_bits(resumed, lab.train(**job))


@pytest.mark.steps(7)
def test_a_block_halves_its_microbatch_while_the_other_trains_on(lab):
    job = lab.job(**rare([2, 1], train={"device_microbatch_size": "auto"}))
    job.plan.device_microbatch_size = 2
    failing = partial(_short_of_memory, rank=1, from_step=5, fits=1, backward=True)
    run = run_ranks(job, failing, pool=lab.pool)
    assert run.warnings == ["In block a: Out of memory: the microbatch is halved to 1 sample(s)."]
    lab.assert_reference(run)
