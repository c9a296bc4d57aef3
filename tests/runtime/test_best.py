"""`checkpoint.keep_best` keeps the step with the lowest held-out loss."""

import os
import shutil
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from skerry.messages.course import Course
from skerry.messages.tasks import Reported
from skerry.rules.checkpoints import BEST, committed_in, read_best
from skerry_worker import tasks
from skerry_worker.runtime.checkpoint.folder import Folder
from skerry_worker.runtime.training.loop import start
from tests.runtime.lab import RankError, run_ranks
from tests.runtime.small import SmallLab
from tests.runtime.test_checkpoints import DATA_2, assert_same_bits, crash, pausing

pytestmark = pytest.mark.steps(8)


@pytest.fixture(scope="module")
def lab(lab, tmp_path_factory):
    return SmallLab(tmp_path_factory.mktemp("small"), pool=lab.pool)


def overfitting(lab, lr=0.02, **checkpoint):
    """At first it learns what the held-out text shares with its own, and then the rest."""
    other = lab.write_rows(
        "other.jsonl", [{"text": "Die Flut kommt zweimal am Tag, und geht."}] * 3
    )
    return {
        "data": {"eval": other},
        "train": {"eval_every": 1},
        "optimizer": {"lr": lr, "schedule": "constant"},
        "checkpoint": {"every": 4, "keep": 1, "keep_best": True} | checkpoint,
    }


def kept(run):
    return sorted({saved.step for saved in committed_in(run.job.checkpoints)})


def lowest(run):
    return min(run.of("eval"), key=lambda event: event.loss).step


def test_the_best_step_stays_through_a_pause_until_the_held_out_data_changes(lab):
    sections = overfitting(lab)
    paused = lab.train(partial(pausing, after=6), **sections)
    assert 0 < lowest(paused) < 6 and kept(paused) == [lowest(paused), 6]
    run = lab.resume(paused, **sections)
    assert [event.step for event in run.of("eval")] == list(range(9))
    assert kept(run) == [lowest(run), 8] and lowest(run) == lowest(paused)

    # No loss on the other data could beat this record, if the two were compared.
    longer = lab.job(**sections | {"train": {"steps": 10, "eval_every": 1}, "data": {}})
    again = replace(
        longer, attempt=3, checkpoints=run.job.checkpoints, reported=Reported(step=8, eval=7)
    )
    record = read_best(again.checkpoints).model_copy(update={"loss": 0.0})
    Path(again.checkpoints, BEST).write_text(record.model_dump_json())
    run = run_ranks(replace(again, course=Course(held_out_since=3)), tasks.run, pool=lab.pool)
    assert kept(run) == sorted({lowest(run), 10})


def test_a_longer_job_that_only_gets_worse_loses_no_best_step(lab):
    def longer(course, **checkpoint):
        sections = overfitting(lab, lr=5.0, **checkpoint) | {"train": {"steps": 10}}
        job = replace(lab.job(**sections), attempt=2, checkpoints=str(root), course=course)
        shutil.rmtree(root, ignore_errors=True)
        shutil.copytree(short.job.checkpoints, root)
        return run_ranks(replace(job, reported=Reported(8, 8)), tasks.run, pool=lab.pool)

    short = lab.train(**overfitting(lab, lr=1e-4, keep=2) | {"train": {}})
    root = Path(f"{short.job.checkpoints}-again")
    record = read_best(short.job.checkpoints)
    assert record.step == 8

    run = longer(Course().forked(1, 4))  # as from before the fall of `wsd`
    assert (run.from_step, read_best(str(root))) == (4, record)
    assert (1, 8) in [saved[:2] for saved in committed_in(str(root))]

    run = longer(Course(held_out_since=2))
    assert read_best(str(root)) == record.model_copy(update={"attempt": 2})
    assert kept(run) == [8, 10] and [event.step for event in run.of("eval")] == [10]


def test_the_first_and_the_last_step_can_be_the_best_even_if_nothing_else_is_saved(lab):
    run = lab.train(**overfitting(lab, lr=0, every=None))
    assert kept(run) == [0]
    run = lab.train(**overfitting(lab, lr=1e-4, every=None) | {"data": {}})
    assert kept(run) == [8] == [lowest(run)]


def dying_in_a_save(request, emit, step):
    """Rank 0 is told of it, as a supervisor would."""
    loop, write = start(request, emit), Folder.write_part

    def writing(folder, rank, *arguments):
        if folder.step == step and rank:
            os.kill(os.getpid(), signal.SIGKILL)
        write(folder, rank, *arguments)
        if folder.step == step:
            loop.heartbeats.aborted.set()

    Folder.write_part = writing
    return loop.run()


def test_a_fault_while_the_best_step_is_saved_does_not_lose_it(lab):
    sections = overfitting(lab, every=None) | DATA_2 | {"distopt": {"shard": "none"}}
    whole = lab.train(**sections)
    with pytest.raises(RankError, match=r"PeerError|died") as failure:
        lab.train(partial(dying_in_a_save, step=lowest(whole)), **sections)
    run = lab.resume(failure.value.run, **sections)
    assert_same_bits(run, whole)
    assert run.from_step == lowest(whole)
    assert [event.step for event in run.of("eval")] == list(range(9))
    assert lowest(run) == lowest(whole) == read_best(run.job.checkpoints).step
    assert lowest(run) in kept(run)


@pytest.mark.exhaustive
@pytest.mark.parametrize("warmup", [0, 2])
def test_keeping_the_best_changes_nothing_for_blocks_that_train_apart(lab, warmup):
    distopt = {"cross_block_every": 3, "cross_block_delay": 1, "cross_block_warmup": warmup}
    sections = overfitting(lab) | DATA_2 | {"distopt": distopt, "blocks": [1, 1]}
    plain = lab.train(**sections | {"checkpoint": {}})
    run = lab.resume(crash(lab, 1, 1, "forward", **sections), **sections)
    assert_same_bits(run, plain)
    assert lowest(run) in kept(run)
