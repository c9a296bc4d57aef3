"""The judge behind `skerry verify` raises no false alarm, and misses no true one."""

import math
from dataclasses import replace
from pathlib import Path

import pytest

from skerry_worker.runtime import reference, verification
from skerry_worker.runtime.devices import DTYPES
from tests.runtime.models import tiny
from tests.runtime.small import ONE_PASS


@pytest.fixture(scope="module")
def run(lab):
    """Its second step has no target."""
    rows = [{"input_ids": [1, 2, 3]}, *[{"input_ids": [256]}] * 3, {"input_ids": [3, 2, 1]}]
    data = {"train": lab.write_rows("gap.jsonl", rows), "seq_len": 3, "shuffle": False}
    return lab.train(data=data | {"eval": None}, train={"steps": 3, "global_batch_size": 1})


def differences(run, output=None):
    job, exact = run.job, run.job.plan.precision == "fp32"
    folder = output or Path(job.output)
    return verification.differences(
        job.spec, job.dataset, job.storage, run.of("step"), folder, exact
    )


def test_the_reference_skips_a_step_without_targets_as_the_job_does(run):
    assert run.curve("tokens") == [2, 0, 2]
    assert run.curve("loss")[1] is run.curve("grad_norm")[1] is None
    assert all(row.difference < 1e-4 for row in differences(run).values())


def test_a_loss_that_is_not_finite_in_the_reference_alone_is_a_difference(run, lab, monkeypatch):
    sound = lab.reference(run.job)
    broken = replace(sound, losses=[*sound.losses[:2], math.nan])
    monkeypatch.setattr(reference, "train", lambda *_: broken)
    assert differences(run)["loss"] == (math.inf, 1e-4, "step 3")


@pytest.mark.parametrize(("precision", "lr"), [("bf16", 1e-3), ("bf16", 2e-5), ("fp32", 1e-6)])
def test_untrained_weights_exceed_the_limit_and_trained_ones_do_not(
    lab, tmp_path, monkeypatch, precision, lr
):
    run = lab.train(
        model={"config": tiny("qwen2", initializer_range=0.02)},
        train={"steps": 5, "precision": precision, **ONE_PASS},
        optimizer={"lr": lr},
    )
    expected = lab.reference(run.job)
    monkeypatch.setattr(reference, "train", lambda *_: expected)  # once for both comparisons
    assert all(row.difference <= row.limit for row in differences(run).values())
    first = reference.initial_model(run.job.spec, lab.storage)
    first.to(DTYPES[precision]).save_pretrained(tmp_path)
    untrained = differences(run, tmp_path)["weights"]
    assert untrained.difference > untrained.limit


def test_dropout_is_found_in_a_nested_config(lab):
    model = {"config": {"model_type": "gemma3", "text_config": {"attention_dropout": 0.1}}}
    spec = lab.spec(model=model)
    assert verification.dropout_in_use(spec, lab.storage) == ["text_config.attention_dropout"]
