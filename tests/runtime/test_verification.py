"""The judge behind `skerry verify` raises no false alarm, and misses no true one."""

import math
from dataclasses import replace
from pathlib import Path

import pytest

from skerry_worker import reference, verification


@pytest.fixture(scope="module")
def run(lab):
    """Its second step has no target."""
    rows = [{"input_ids": [1, 2, 3]}, *[{"input_ids": [256]}] * 3, {"input_ids": [3, 2, 1]}]
    data = {"train": lab.write_rows("gap.jsonl", rows), "seq_len": 3, "shuffle": False}
    return lab.train(data=data | {"eval": None}, train={"steps": 3, "global_batch_size": 1})


def differences(run):
    job = run.job
    return verification.differences(
        job["spec"], job["storage"], run.of("step"), Path(job["output"])
    )


def test_the_reference_skips_a_step_without_targets_as_the_job_does(run):
    assert run.curve("tokens") == [2, 0, 2]
    assert all(row["difference"] < 1e-4 for row in differences(run).values())


def test_a_loss_that_is_not_finite_in_the_reference_alone_is_a_difference(run, lab, monkeypatch):
    sound = lab.reference(run.job)
    broken = replace(sound, losses=[*sound.losses[:2], math.nan])
    monkeypatch.setattr(reference, "train", lambda *_: broken)
    assert differences(run)["loss"] == {"difference": math.inf, "where": "step 3"}
