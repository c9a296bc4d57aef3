"""Every rank's recorded schedule, replayed under NCCL's rules. Gloo forgives what these do not."""

import math
import random
from functools import cache
from itertools import pairwise, product

import pytest

from skerry.messages.child import Heartbeat
from skerry.messages.tasks import Probe, Rehearse
from skerry_service import planning
from skerry_service.planning import Speeds
from skerry_service.planning.planner import UNMEASURED
from skerry_worker import tasks
from skerry_worker.node.actors.hangs import Watchdog
from skerry_worker.runtime.pipeline import executor
from tests.planning.cases import cluster
from tests.runtime.matrix import FACTORS
from tests.runtime.replay import Deadlock, record_all, replay

MOST_RANKS = 16
DEGREES = ("data", "tensor", "pipeline", "sequence")
LAYOUTS = [d for d in product(range(1, MOST_RANKS + 1), repeat=4) if math.prod(d) <= MOST_RANKS]
SWITCHES = [name for name in FACTORS if name.startswith(("mp.", "distopt.", "train.pipeline"))]
SWITCHES.remove("distopt.shard_params")
SWITCHES.remove("distopt.cross_block_every")
SHAPES = {}


def llama(layers, hidden=32, **changes):
    sizes = {"hidden_size": hidden, "intermediate_size": hidden, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4}
    return {"config": {"model_type": "llama", "vocab_size": 16, **sizes, **heads, **changes}}


def gpu_job(lab, blocks, speeds=UNMEASURED, **sections):
    spec = lab.spec(**sections)
    if (model := repr([spec.model, spec.lora, spec.objective])) not in SHAPES:
        SHAPES[model] = tasks.run(Probe(spec=spec, storage=lab.storage))
    nodes = cluster(*([size] for size in blocks), gpus=True)
    plan = planning.plan(spec, SHAPES[model], nodes, speeds)
    return Rehearse(spec=spec, storage=lab.storage, plan=plan)


def drawn_job(lab, degrees, seed, sharded=False):
    """With switches and blocks by chance, and replicas whose microbatches differ in number."""
    draw, ranks = random.Random(repr((degrees, seed))), math.prod(degrees)
    sections = {
        "model": llama(1 + (seed > 0), tie_word_embeddings=draw.random() < 0.5),
        "data": {"seq_len": 16},
        "train": {
            "global_batch_size": degrees[0] + 1 + seed * degrees[0] * degrees[2],
            "device_microbatch_size": 1 / degrees[3],
            "precision": "fp32",
        },
        "parallel": dict(zip(DEGREES, degrees, strict=True)),
    }
    for path in SWITCHES:
        section, key = path.split(".")
        sections.setdefault(section, {})[key] = draw.choice(FACTORS[path])
    if sharded:
        sections["distopt"] |= {"shard_params": True, "shard": draw.choice(["block", "all"])}
        sections["train"]["activation_checkpointing"] = draw.random() < 0.5
    cuts = sorted({0, ranks, *draw.choice([[], [ranks // 2], draw.choices(range(ranks), k=2)])})
    return gpu_job(lab, [b - a for a, b in pairwise(cuts)], **sections)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in (1, 2))]
)
@pytest.mark.parametrize("ranks", range(1, MOST_RANKS + 1))
def test_no_layout_deadlocks(lab, ranks, seed):
    for degrees in (d for d in LAYOUTS if math.prod(d) == ranks):
        job = drawn_job(lab, degrees, seed)
        # Streams only take constraints away, so what ends in one queue ends on streams too.
        assert replay(job.plan, record_all(job, steps=1 + (seed > 0)), one_queue=True), degrees


@pytest.mark.parametrize("degrees", [(1, 1, 4, 1), (2, 2, 2, 1), (2, 1, 3, 1), (1, 1, 2, 2)])
def test_no_full_pipeline_deadlocks_from_one_step_into_the_next(lab, degrees):
    job = drawn_job(lab, degrees, seed=3)
    assert replay(job.plan, record_all(job, steps=2), one_queue=True)


@pytest.mark.parametrize(
    "degrees",
    [
        (2, 2, 2, 1),
        (3, 1, 1, 2),
        *(pytest.param(d, marks=pytest.mark.exhaustive) for d in LAYOUTS if math.prod(d) == 6),
    ],
    ids=str,
)
def test_gathering_layers_deadlocks_with_no_other_group(lab, degrees):
    job = drawn_job(lab, degrees, seed=1, sharded=True)
    assert replay(job.plan, record_all(job, steps=2), one_queue=True)


def test_pairs_deadlock_with_no_other_group(lab):
    job = gpu_job(
        lab,
        [4, 4],
        objective="dpo",
        model=llama(2, tie_word_embeddings=False),
        parallel={"data": 2, "pipeline": 2, "sequence": 2},
        train={"global_batch_size": 5, "device_microbatch_size": 0.5},
        distopt={"shard_params": True},
    )
    assert replay(job.plan, record_all(job), one_queue=True)


RARE = {"cross_block_every": 3, "cross_block_warmup": 1, "cross_block_delay": 2}
INT4 = {"cross_block_dtype": "int4"}


@pytest.mark.parametrize(
    ("blocks", "parallel", "distopt"),
    [
        ([2, 1, 1], {"data": 4}, INT4 | {"shard": "block"}),
        ([2, 1], {"data": 3}, INT4 | {"shard": "all", "overlap_param_sync": True}),
        ([2, 2], {"data": 2, "pipeline": 2}, INT4 | {"shard": "all"}),
        ([2, 1, 1], {"data": 4}, RARE | INT4),
        ([2, 1], {"data": 3}, RARE | {"shard": "none", "cross_block_delay": 0}),
        ([2, 2], {"data": 2, "pipeline": 2}, RARE),
        ([2, 2], {"data": 2, "tensor": 2}, RARE | INT4),
        ([2, 2], {"data": 4}, RARE | {"shard_params": True, "overlap_param_sync": True}),
    ],
    ids=str,
)
def test_narrow_and_rare_exchange_deadlock_with_no_other_group(lab, blocks, parallel, distopt):
    model = llama(2, tie_word_embeddings=True)
    train = {"global_batch_size": 4, "device_microbatch_size": 1}
    job = gpu_job(lab, blocks, model=model, parallel=parallel, distopt=distopt, train=train)
    schedules = record_all(job, steps=5 if "cross_block_every" in distopt else 2, merged=True)
    assert replay(job.plan, schedules, one_queue=True)


def test_no_kernel_waits_for_a_merge_before_it_is_due(lab):
    def steps(delay):
        distopt = RARE | {"cross_block_delay": delay}
        job = gpu_job(lab, [2, 2], model=llama(2), parallel={"data": 4}, distopt=distopt)
        warmup, schedules = record_all(job), record_all(job, steps=7)
        step = replay(job.plan, warmup)
        link = job.plan.cross_block_bytes / 2 / (0.8 * step)
        return (replay(job.plan, schedules, link=link) - replay(job.plan, warmup, link=link)) / step

    assert steps(delay=0) == pytest.approx(6 * 1.8, rel=0.05)
    assert steps(delay=1) == pytest.approx(6 + 0.8, rel=0.005)  # the last is still in flight


def test_the_replay_finds_receives_that_are_posted_too_soon(lab, monkeypatch):
    def expecting_all(self):
        expect, self._expect = self._expect, lambda _: None
        for tick in executor.schedule(self.shape, len(self.microbatches), self.training):
            for consumer in filter(None, (a.consumer(self.shape.stages) for a in tick if a)):
                if consumer.stage in self.pipeline.stages:
                    expect(consumer)
        return run(self)

    run = executor._Pass.run
    monkeypatch.setattr(executor._Pass, "run", expecting_all)
    job = gpu_job(lab, [2], model=llama(2), parallel={"pipeline": 2})
    schedules = record_all(job)
    assert replay(job.plan, schedules)
    with pytest.raises(Deadlock, match="the ranks wait"):
        replay(job.plan, schedules, one_queue=True)


def pipeline_job(lab, blocks, speeds=UNMEASURED, schedule="1f1b", **parallel):
    """Of 32 microbatches, with stages of equal work."""
    train = {"global_batch_size": 32, "device_microbatch_size": 1, "pipeline_schedule": schedule}
    layers = parallel["pipeline"] * (2 if schedule == "interleaved" else 1)
    model = llama(layers, hidden=128, vocab_size=2)
    sections = {"model": model, "train": train | {"precision": "fp32"}, "parallel": parallel}
    return gpu_job(lab, blocks, speeds, **sections)


@pytest.mark.parametrize(
    ("blocks", "schedule", "parallel", "load"),
    [
        ([2, 2], "1f1b", {"pipeline": 4}, 2 / 3),
        ([2, 2], "1f1b", {"pipeline": 2, "tensor": 2}, 2 / 3),
        ([1, 1, 1], "1f1b", {"pipeline": 3}, 2 / 3),
        ([2, 2], "interleaved", {"pipeline": 4}, 1 / 2),
    ],
    ids=str,
)
def test_a_pipeline_across_blocks_comes_near_its_ideal(lab, blocks, schedule, parallel, load):
    """The ideal has a link that takes no time. This one is busy for `load` of the compute's."""
    job = pipeline_job(lab, blocks, schedule=schedule, **parallel)
    schedules = record_all(job)
    busy = max(sum(op.flops for op in schedule.ops) for schedule in schedules)
    stages = len(job.plan.stages)
    ideal = replay(job.plan, schedules)
    assert ideal == pytest.approx(
        busy * (1 + (parallel["pipeline"] - 1) / 32 * parallel["pipeline"] / stages), rel=0.02
    )
    link = job.plan.cross_block_bytes / 2 / (load * busy)
    assert ideal < replay(job.plan, schedules, link=link) < 1.05 * ideal


def planned(lab, link):
    speeds = Speeds(flops=1e6, cross_block=link, cross_block_latency_s=1e-9)
    return pipeline_job(lab, [2, 2], speeds, pipeline=2, tensor=2)


@pytest.fixture(scope="module")
def on_a_free_link(lab):
    job = planned(lab, 1e18)
    return job.plan, record_all(job)


@pytest.mark.parametrize("load", [0.3, 0.95, 3])
def test_transfers_hide_as_far_as_the_planner_assumes(lab, on_a_free_link, load):
    plan, schedules = on_a_free_link
    flops = replay(plan, schedules) / plan.step_s
    link = plan.cross_block_bytes / 2 / (load * plan.step_s)
    replayed = replay(plan, schedules, flops, link)
    assert replayed == pytest.approx(planned(lab, link).plan.step_s, rel=0.05)


def test_each_tensor_rank_sends_only_its_share_and_only_the_slow_edge_is_on_sockets(lab):
    job = gpu_job(lab, [4, 4], model=llama(4), parallel={"pipeline": 4, "tensor": 2})
    sends = [op for schedule in record_all(job) for op in schedule.ops if op.name == "send"]
    assert {op.nbytes for op in sends} == {2 * 25 * 32 * 2 // 2}
    slow = [op for op in sends if op.communicator.network == "Socket"]
    assert {op.communicator.ranks for op in slow} == {(2, 4), (3, 5), (4, 2), (5, 3)}
    assert sum(op.nbytes for op in slow) == job.plan.cross_block_bytes


@pytest.mark.parametrize("sharded", [False, True])
def test_gradients_cross_beside_the_last_backward_pass(lab, sharded):
    def step(overlap, link):
        distopt = {"overlap_grad_sync": overlap, "bucket_cap_mb": 0.005, "shard_params": sharded}
        train = {"global_batch_size": 4, "device_microbatch_size": 1}
        job = gpu_job(
            lab, [2, 2], model=llama(8), parallel={"data": 4}, distopt=distopt, train=train
        )
        schedules = record_all(job)
        compute = replay(job.plan, schedules)
        link = job.plan.cross_block_bytes / 2 / (link * compute)
        return replay(job.plan, schedules, link=link) / compute

    assert step(False, link=0.5) == pytest.approx(1.5, rel=0.02)
    assert step(True, link=0.5) < 1.1


@pytest.mark.parametrize("overlap", [False, True])
def test_an_async_all_reduce_is_ahead_of_the_product_beside_it_on_a_stream_of_its_own(lab, overlap):
    job = gpu_job(lab, [2], model=llama(1), parallel={"tensor": 2}, mp={"async_allreduce": overlap})
    ops = record_all(job)[0].ops

    @cache
    def needs(op):
        return set(op.after).union(*(needs(mark) for mark in op.after if not mark.flops))

    beside = []
    for at, op in enumerate(ops):
        product = next((later for later in ops[at:] if later.flops), None)
        if op.name == "allreduce" and product and op not in needs(product):
            beside.append(op.after[0] in needs(product))  # the mark in front of it, in its stream
    microbatches = 4
    assert beside == [True] * 2 * microbatches * overlap


@pytest.fixture(scope="module")
def four_stages(lab):
    job = pipeline_job(lab, [2, 2], pipeline=4)
    return job.plan, record_all(job)


@pytest.mark.parametrize("culprit", range(4))
def test_the_rank_whose_gpu_hangs_is_named_though_its_messages_are_pending(four_stages, culprit):
    plan, schedules = four_stages
    products = [op for op in schedules[culprit].ops if op.flops]
    replay(plan, schedules, stuck=products[len(products) // 2])
    watchdog = Watchdog(timeout_s=5, spins=True)
    for now, rank in product((0, 10), range(4)):
        watchdog.hear(now, rank, Heartbeat("training", 0, 1, schedules[rank].meter.waiting_in()))
    assert watchdog.verdict().culprits == [culprit]
    assert "in the pipeline group of ranks" in watchdog.verdict().message
