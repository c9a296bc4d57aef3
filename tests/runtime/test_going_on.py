"""Jobs that are made longer, or go on with other data."""

from dataclasses import replace

import pytest

from skerry.messages.course import Course, Leg
from skerry.messages.tasks import Reported
from skerry_worker import tasks
from skerry_worker.corpus.samples.reader import Samples
from skerry_worker.runtime.checkpoint.folder import Folder
from tests.runtime.lab import Run, run_ranks
from tests.runtime.small import SmallLab
from tests.runtime.test_checkpoints import assert_same_bits, flip_a_bit, folders

UNEVALUATED = {"data": {"eval": None}}


@pytest.fixture(scope="module")
def lab(lab, tmp_path_factory):
    return SmallLab(tmp_path_factory.mktemp("small"), pool=lab.pool)


def go_on(lab, run, course, **sections):
    """As the service would launch it. Its events follow `run`'s."""
    job = lab.job(**sections)
    job = replace(
        job,
        attempt=run.job.attempt + 1,
        checkpoints=run.job.checkpoints,
        reported=Reported(step=run.curve("step")[-1]),
        course=course,
    )
    later = run_ranks(job, tasks.run, pool=lab.pool)
    return Run(job, run.events + later.events)


def test_a_longer_wsd_job_goes_on_from_before_its_fall_as_if_it_had_always_been_so_long(lab):
    job = {"optimizer": {"schedule": "wsd", "decay_steps": 3}, **UNEVALUATED}
    short = lab.train(train={"steps": 7}, checkpoint={"every": 3, "keep": 1}, **job)
    assert [event.step for event in short.of("checkpoint")] == [3, 4, 6, 7]
    assert [folder.step for folder in Folder.all_in(short.job.checkpoints)] == [7, 4]
    longer = go_on(lab, short, Course().forked(1, 4), checkpoint={"every": 3, "keep": 1}, **job)
    assert (longer.from_step, longer.warnings) == (4, [])
    assert_same_bits(longer, lab.train(**job))
    assert [(f.attempt, f.step) for f in Folder.all_in(short.job.checkpoints)] == [(2, 10), (2, 7)]


def test_blocks_apart_go_on_from_their_last_step_with_its_merges_in_flight(lab):
    distopt = {"cross_block_every": 3, "cross_block_warmup": 1, "cross_block_dtype": "int8"}
    job = {
        "blocks": [1, 1],
        "parallel": {"data": 2},
        "distopt": distopt,
        "optimizer": {"schedule": "constant"},
        **UNEVALUATED,
    }
    short = lab.train(train={"steps": 5}, checkpoint={"every": 100}, **job)
    longer = go_on(lab, short, Course(), **job)
    assert longer.from_step == 5
    assert_same_bits(longer, lab.train(**job))


def test_other_data_begins_at_its_beginning_and_a_fall_back_reads_the_old_again(lab):
    steady = {"optimizer": {"schedule": "constant"}}
    first = lab.train(train={"steps": 4}, checkpoint={"every": 2}, **steady, **UNEVALUATED)
    rows = [{"text": "kelp and sand " * (1 + n % 3)} for n in range(40)]
    other = {"data": {"train": lab.write_rows("other.jsonl", rows), "eval": None}, **steady}
    course = Course().leaving(Leg(dataset=first.job.dataset, last_step=4)).forked(1, 4)
    straight = go_on(lab, first, course, **other)
    labels = Samples(straight.job.dataset, lab.storage).train(0, 6 * 8)[2].reshape(6, -1)
    assert straight.curve("tokens")[4:] == (labels >= 0).sum(1).tolist()

    flip_a_bit(next(folders(first)[-1].glob("*.safetensors")))
    fallen = go_on(lab, first, course, **other)
    assert fallen.from_step == 2
    assert_same_bits(fallen, straight)


@pytest.mark.parametrize(
    ("ends", "left"),
    [([5, 9], [5, 9]), ([5, 5], [5]), ([5, 9, 7], [5, 7]), ([5, 3], [3]), ([0], [])],
)
def test_data_that_is_left_after_a_fall_back_ends_where_the_job_stands(lab, ends, left):
    course, dataset = Course(), lab.job().dataset
    for end in ends:
        course = course.leaving(Leg(dataset=dataset, last_step=end))
    assert [leg.last_step for leg in course.legs] == left
