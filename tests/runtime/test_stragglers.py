"""A rank that is always the slow one is named, and so is a link that all wait for."""

import time

from skerry_worker import tasks
from skerry_worker.runtime.comm.gloo import GlooGroup
from skerry_worker.runtime.training.loop import start
from skerry_worker.runtime.training.slowness import SlowLink, Stragglers
from tests.runtime.pool import patch, tidy
from tests.runtime.small import shallow


def test_a_rank_that_is_always_slow_is_named_once(lab):
    stragglers = Stragglers(lab.job(parallel={"data": 3}).plan, global_batch_size=9)
    now_and_then = [[1, 1, 3], [1, 1.2, 1]] * 30
    assert not [warning for step in now_and_then for warning in stragglers.observe(step)]
    (warning,) = [warning for _ in range(50) for warning in stragglers.observe([1, 2, 1])]
    assert warning.startswith("Rank 1 on 127.0.0.1 has been the slow one for 20 steps")


def test_a_slow_rank_is_judged_by_its_share_and_its_speed(lab):
    plan = lab.job([1, 1], parallel={"data": 2}).plan

    def warnings(samples, speeds, compute_s):
        for place, count, speed in zip(plan.ranks, samples, speeds, strict=True):
            place.samples, place.speed = count, speed
        stragglers = Stragglers(plan, sum(samples))
        return [warning for _ in range(30) for warning in stragglers.observe(compute_s)]

    assert not warnings([8, 4], [1, 0.5], [1, 1])
    assert not warnings([1, 1], [1, 0.5], [1, 2])
    assert not warnings([1, 2], [1, 1], [1, 1])
    assert not warnings([0, 1], [1, 1], [0.1, 1])
    assert "skerry/speed=0.25 " in warnings([8, 4], [1, 0.5], [1, 2])[0]
    assert "skerry/speed=0.5 " in warnings([6, 6], [1, 1], [1, 2])[0]


@tidy
def with_a_slow_rank(request, emit):
    loop = start(request, emit)
    if loop.mesh.rank == 1:
        loop.trainer.model.layers[0].register_forward_hook(lambda *_: time.sleep(0.15))
    loop.run()


def test_the_warning_names_the_rank_that_computes_long_and_not_those_that_wait(lab):
    train = {"steps": 40, "global_batch_size": 2}
    run = lab.train(with_a_slow_rank, model=shallow(1), train=train, parallel={"data": 2})
    assert [warning[:6] for warning in run.warnings] == ["Rank 1"]


def test_only_waiting_that_all_ranks_share_and_that_is_for_another_block_blames_the_link(lab):
    def warnings(waiting, across, **distopt):
        job = lab.job([1, 1], parallel={"data": 2}, distopt=distopt)
        link = SlowLink(job.spec, job.plan, steps=50)
        return [warning for n in range(1, 51) for warning in link.observe(n, 1, waiting, across)]

    assert not warnings([0.6, 0.7], [0.6, 0.7], cross_block_every=4, cross_block_warmup=40)
    assert len(warnings([0.6, 0.7], [0.6, 0.7])) == 1
    assert not warnings([0.0, 0.7], [0.0, 0.7])
    assert not warnings([0.6, 0.7], [0.1, 0.1])


@tidy
def with_a_slow_link(request, emit):
    start = GlooGroup.start_all_reduce
    patch(GlooGroup, "start_all_reduce", lambda *given: time.sleep(0.25) or start(*given))
    tasks.run(request, emit)


def test_a_job_that_the_link_bounds_says_so_and_what_would_help(lab):
    sections = {"train": {"steps": 24, "global_batch_size": 2}, "distopt": {"bucket_cap_mb": 9}}
    run = lab.train(with_a_slow_link, [1, 1], model=shallow(1), parallel={"data": 2}, **sections)
    (warning,) = run.warnings
    assert warning.startswith("The link between blocks bounds this job")
    assert "distopt.cross_block_dtype: bf16" in warning
