"""What ranks report while their supervisor is frozen or dead is sent again after the restart."""

from functools import partial

import pytest

from skerry.events import SampleEvent
from skerry.rules.checkpoints import read_best
from skerry_worker.runtime.training import report
from tests.runtime.lab import Run
from tests.runtime.small import shallow
from tests.runtime.test_checkpoints import crash, pause, pausing

JOB = {
    "model": shallow(1),
    "parallel": {"data": 2},
    "distopt": {"shard": "none"},
    "train": {"steps": 6, "eval_every": 2, "sample_prompts": ["t", "gull"], "sample_tokens": 2},
}


def story(run):
    kinds = "step", "eval", "sample"
    fields = "type", "step", "loss", "prompt", "text"
    return [tuple(map(event.get, fields)) for event in run.events if event["type"] in kinds]


def heard_up_to(run, step):
    heard = [event for event in run.events if event.get("step", 0) <= step]
    return Run(run.job, heard)


@pytest.fixture(scope="module")
def whole(lab):
    return story(lab.train(**JOB))


@pytest.mark.parametrize("keep_best", [False, True])
def test_a_rescue_without_rank_0_has_the_evaluations_and_each_comes_once(lab, whole, keep_best):
    job = JOB | {"checkpoint": {"keep_best": keep_best}}
    resumed = lab.resume(heard_up_to(crash(lab, 0, 5, "forward", **job), 1), **job)
    assert resumed.from_step == 4
    assert story(resumed) == whole
    if keep_best:
        lowest = min(resumed.of("eval"), key=lambda event: event.loss)
        assert read_best(resumed.job.checkpoints).step == lowest.step


def test_checkpoints_pass_them_on_through_several_attempts(lab, whole):
    second = lab.resume(pause(lab, after=3, **JOB), partial(pausing, after=5), **JOB)
    third = lab.resume(heard_up_to(second, -1), **JOB)
    assert third.from_step == 5
    assert story(third) == whole


def test_of_long_samples_only_the_latest_are_remembered():
    text = "x" * (report.REMEMBERED_CHARACTERS // 3)
    samples = [SampleEvent(step=step, prompt="", text=text) for step in range(5)]
    assert [event.step for event in report._latest(samples)] == [3, 4]
