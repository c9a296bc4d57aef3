"""`distopt.shard_params`: the same result, from a share of the weights and gradients."""

from functools import partial

import pytest

from skerry_worker.runtime.models.split_model import SplitModel
from skerry_worker.runtime.training.loop import start
from tests.runtime.lab import RankError, run_ranks
from tests.runtime.models import FAMILIES
from tests.runtime.pool import tidy
from tests.runtime.small import shallow
from tests.runtime.test_checkpoints import dying, pause
from tests.runtime.test_lora import OPT
from tests.runtime.test_memory_errors import _short_of_memory
from tests.runtime.test_models import OTHERS
from tests.runtime.tracing import settle

SHARDED = {"shard_params": True}
UNLISTED = OTHERS | {"opt": OPT}
exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)


def job(family="llama", blocks=None, distopt=None, train=None, config=None, **parallel):
    known = UNLISTED.get(family) or FAMILIES[family]
    return {
        "model": {"config": {"model_type": family} | known | (config or {})},
        "blocks": blocks,
        "parallel": parallel,
        "distopt": SHARDED | (distopt or {}),
        "train": train or {},
    }


TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
AGAIN = {"activation_checkpointing": True}
ALL = {"shard": "all", "overlap_param_sync": True}
INTERLEAVED = {"pipeline_schedule": "interleaved"}


@pytest.mark.steps(5)
@pytest.mark.parametrize(
    "sections",
    [
        job(blocks=[2, 1], data=3, distopt=ALL, train=AGAIN | {"global_batch_size": 7}),
        job(config=TIED, data=2, pipeline=2, train=INTERLEAVED),
        job("gpt2", sequence=2, tensor=2),
        job("opt", data=3, train={"global_batch_size": 7}),
        exhaustive(job(config=TIED, data=2)),
        exhaustive(job(config=UNTIED, data=1)),
        exhaustive(job(blocks=[2, 2], data=4, train={"global_batch_size": 3})),
        exhaustive(job(blocks=[3, 2], data=5, distopt={"overlap_grad_sync": False})),
        exhaustive(job(blocks=[4, 2], data=3, pipeline=2, config=TIED, distopt=ALL)),
        exhaustive(job("opt", blocks=[2, 2], data=4, train=AGAIN)),
        exhaustive(job(data=2, train=AGAIN | {"compile": True})),
        exhaustive(job("gemma4_text", data=2, pipeline=2, train=AGAIN)),
        exhaustive(job("gpt_oss", [4, 2], ALL, data=6, expert=2)),
        *(exhaustive(job(other, data=2, train={"global_batch_size": 5})) for other in OTHERS),
    ],
)
def test_sharded_parameters_give_the_reference_result(lab, sections):
    run = lab.train(**sections)
    assert run.job.plan.shard_params
    lab.assert_reference(run)


@pytest.mark.parametrize("shard", ["block", exhaustive("all")])
@pytest.mark.parametrize(
    "narrow", [{"train": {"precision": "bf16"}}, exhaustive({"param_sync_dtype": "bf16"})]
)
def test_16_bits_stay_near_the_reference(lab, narrow, shard):
    wires = {"grad_sync_dtype": "bf16", "shard": shard} | narrow
    run = lab.train(**job(blocks=[2, 1], data=3, train=wires.pop("train", None), distopt=wires))
    assert run.curve() == pytest.approx(lab.reference(run.job).losses, rel=1e-2)


@pytest.mark.steps(3)
def test_frozen_weights_are_sharded_in_unequal_blocks(lab):
    tuning = {"lora": {"r": 3}, "optimizer": {"lr": 5e-3, "clip_grad_norm": 0.01}}
    lab.assert_reference(lab.train(**job("mistral", [2, 1], data=3, train=AGAIN), **tuning))


@tidy
def _watched(request, emit):
    """In step 2: the most layers that are whole at once, and what starts when."""
    loop, whole, trace = start(request, emit), [], []
    layers = loop.trainer.model.layers
    weights = [next(p for p in layer.parameters() if p.ndim == 2) for layer in layers]
    flats = {p: flat.values for flat in loop.trainer.optimizer.flats for p in flat.places}
    lane = loop.mesh.replicas.cross_block

    def look(*_):
        have = [n for n, weight in enumerate(weights) if flats[weight].untyped_storage().nbytes()]
        whole.append((have, [n for n, weight in enumerate(weights) if weight.grad is not None]))
        trace.append("layer")

    def after(_, __, output):
        look()
        output.register_hook(look)

    loop.step(1)
    for layer in layers:
        layer.register_forward_hook(after)
    submit, lane.submit = lane.submit, lambda *task: trace.append("cross") or submit(*task)
    loop.step(2)
    look()
    settle(loop)
    storages = (tensor.untyped_storage() for tensor in loop.trainer.parameters.resident())
    return whole, trace, sum({s.data_ptr(): s.nbytes() for s in storages}.values())


def test_two_layers_are_whole_at_a_time_and_gradients_cross_once_in_the_last_pass(lab):
    train = {"global_batch_size": 8, "device_microbatch_size": 1}
    sections = job(config={"num_hidden_layers": 3}, blocks=[2, 2], data=4, train=train)
    run = lab.train(_watched, **sections)
    whole, trace, resident = run.results[0]
    assert resident == pytest.approx(run.job.plan.ranks[0].state_bytes, rel=0.03)
    assert resident < 0.8 * 12 * run.parameters  # which it holds without the switch
    forward = [([0, 1], []), ([1, 2], []), ([1, 2], [])]
    backward = [([1, 2], [2]), ([0, 1], [1]), ([0], [0])]
    assert whole == 2 * (forward + backward) + [([], [])]
    assert trace[: trace.index("cross")] == ["layer"] * 10
    assert run.curve("cross_block_bytes")[-1] == pytest.approx(8 * run.parameters, rel=0.03)


@pytest.mark.steps(6)
@pytest.mark.parametrize(
    ("blocks", "sharded"), [([2, 2], True), exhaustive([4, 2], True), exhaustive([4, 2], False)]
)
def test_a_job_resumes_with_the_switch_either_way_and_twins_rescue_a_rank_and_its_experts(
    lab, blocks, sharded
):
    mixture = job("qwen3_moe", blocks, {"shard_params": sharded}, data=sum(blocks), expert=2)
    mixture["model"] = shallow(2, "qwen3_moe")
    paused = pause(lab, after=2, model=mixture["model"])
    with pytest.raises(RankError, match=r"PeerError|died") as failure:
        lab.resume(paused, partial(dying, rank=1, step=5, where="backward"), **mixture)
    failure.value.run.events[:0] = paused.events
    run = lab.resume(failure.value.run, model=mixture["model"])
    assert run.from_step == 4
    lab.assert_reference(run)


def _apart(request, emit, name):
    """The last rank finds another value in its files."""
    read = SplitModel.initial_value
    is_odd = request.rank == len(request.plan.ranks) - 1
    SplitModel.initial_value = lambda model, p: read(model, p) + (is_odd and name in p.name)
    start(request, emit)


@pytest.mark.parametrize(
    ("name", "lora"), [("experts.down_proj", None), exhaustive("o_proj.weight", {"r": 2})]
)
def test_blocks_whose_shards_would_start_apart_are_found_out(lab, name, lora):
    sections = job("qwen3_moe", [2, 2], data=4, expert=2)
    with pytest.raises(RankError, match="would start from different weights"):
        lab.train(partial(_apart, name=name), lora=lora, **sections)


def test_halving_the_microbatch_drops_the_layers_in_flight(lab):
    planned = lab.job(**job(data=3, train={"device_microbatch_size": "auto"}))
    planned.plan.device_microbatch_size = 3
    failing = partial(_short_of_memory, rank=1, from_step=3, fits=2, backward=True)
    run = run_ranks(planned, failing, pool=lab.pool)
    assert run.warnings == ["Out of memory: the microbatch is halved to 2 sample(s)."]
    lab.assert_reference(run)


def test_a_model_that_skips_layers_by_chance_is_refused(lab):
    with pytest.raises(RankError, match=r"model.config.layerdrop: with distopt.shard_params"):
        lab.train(**job("opt", config={"layerdrop": 0.1}))
