"""DPO beside its judge and beside trl, and its reference through a job's life."""

import math
import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from skerry import JobSpec, storage
from skerry.rules import batches
from skerry_worker import tasks
from skerry_worker.runtime import verification
from skerry_worker.runtime.models import whole_model
from skerry_worker.runtime.objectives.defined import Scoring
from skerry_worker.runtime.training import reference_pass
from tests.runtime.lab import RankError, run_ranks
from tests.runtime.models import tiny
from tests.runtime.pool import patch, tidy
from tests.runtime.test_models import saved
from tests.runtime.test_rehearsal import assert_activations_agree, medium, planned
from tests.runtime.test_router_loss import MIXTURE as UNLISTED_MIXTURE
from tests.runtime.test_unequal import job_on

exhaustive = pytest.mark.exhaustive
DPO = {"objective": {"name": "dpo", "beta": 0.3}}
LORA = {"lora": {"r": 3}, "optimizer": {"clip_grad_norm": 0.01}}
SHARDED = {"distopt": {"shard_params": True}}
ROUTED = {"model": {"config": tiny("qwen3_moe", router_aux_loss_coef=0.7)}}
ONE_EACH = {"train": {"global_batch_size": 5, "device_microbatch_size": 1}}
"""Some replica then adds a blank pass."""
RARE = {"cross_block_every": 3, "cross_block_warmup": 2, "cross_block_dtype": "fp32"}
LONG_ROPE = {
    "max_position_embeddings": 16,
    "rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0},
}


@tidy
def _with_the_models_own_logits(request, emit):
    try_out = whole_model.try_out
    patch(whole_model, "try_out", lambda model: try_out(model)._replace(head=None))
    tasks.run(request, emit)


LAYOUTS = {
    "split mixture": {"parallel": {"data": 2, "expert": 2, "sequence": 2}} | ROUTED | SHARDED,
    "unlisted mixture": {"model": {"config": UNLISTED_MIXTURE}, "parallel": {"data": 2}}
    | SHARDED
    | ONE_EACH,
}
FURTHER_LAYOUTS = {
    "data": {"parallel": {"data": 3}, "blocks": [2, 1]},
    "tensor": {"parallel": {"tensor": 2}},
    "pipeline": {"parallel": {"pipeline": 3}},
    "sequence": {"parallel": {"sequence": 3}, "train": {"device_microbatch_size": 1 / 3}},
    "blank passes": {"parallel": {"data": 2, "expert": 2}} | ROUTED | SHARDED | ONE_EACH,
    "routers in stages": {"parallel": {"tensor": 2, "pipeline": 2}} | ROUTED | LORA,
    "rare": {"parallel": {"data": 2}, "blocks": [1, 1], "distopt": RARE} | ROUTED,
    "only the head": {"model": {"config": tiny("qwen2"), "freeze": ["model.*"]}},
    "delta net": {"model": {"config": tiny("qwen3_5_text")}, "parallel": {"sequence": 2}},
    "rope by length": {"model": {"config": tiny("llama", **LONG_ROPE)}},
    "own logits": {"model": {"config": UNLISTED_MIXTURE}, "body": _with_the_models_own_logits},
}


@pytest.mark.parametrize(
    "name", [*LAYOUTS, *(pytest.param(name, marks=exhaustive) for name in FURTHER_LAYOUTS)]
)
def test_each_kind_of_layout_gives_the_reference_result(lab, name):
    lab.assert_reference(lab.train(**DPO, **(LAYOUTS | FURTHER_LAYOUTS)[name]))


@exhaustive
@pytest.mark.parametrize("train", [{"precision": "bf16"}, {"compile": True}], ids=str)
def test_rounded_or_compiled_it_begins_at_ln_2_and_stays_near(lab, train):
    run = lab.train(objective="dpo", train=train | {"steps": 3})
    assert run.curve()[0] == pytest.approx(math.log(2), abs=1e-6)
    lab.assert_reference(run, 3e-2 if "precision" in train else 1e-4)


@exhaustive
def test_unequal_shares_give_the_reference_result(lab):
    job = job_on(lab, [[1, 0.5], [0.5]], parallel={"data": 3}, **DPO, **SHARDED)
    assert [rank.samples for rank in job.plan.ranks] == [4, 2, 2]
    lab.assert_reference(run_ranks(job, tasks.run, pool=lab.pool))


@tidy
def _in_small_chunks(request, emit):
    patch(batches, "CPU_TOKENS", 7)
    tasks.run(request, emit)


@pytest.fixture(scope="module")
def run(lab):
    """More than an epoch, with all the dropout that there is, and a loss of several chunks."""
    drops = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.3)
    train = {"steps": 10, "activation_checkpointing": True}
    return lab.train(_in_small_chunks, **DPO, model={"config": tiny("gpt2", **drops)}, train=train)


def test_it_begins_at_ln_2_whatever_the_dropout_and_learns_the_preference(lab, run):
    lab.assert_reference(run)
    first, last = run.of("eval")
    assert [run.curve()[0], first.loss] == pytest.approx([math.log(2)] * 2, abs=1e-12)
    assert first.metrics["reward_margin"] == 0 < last.metrics["reward_margin"]
    assert run.model().config.resid_pdrop == 0.3


def test_verify_passes_it_but_not_a_margin_that_is_a_little_off(lab, run, monkeypatch):
    job, expected = run.job, lab.reference(run.job)
    monkeypatch.setattr(verification.reference, "train", lambda *_: expected)
    steps = run.of("step")
    compare = partial(verification.differences, job.spec, job.dataset, job.storage)
    found = compare(steps, Path(job.output), exact=True)
    assert all(row.difference <= row.limit for row in found.values())
    steps[5] = steps[5].model_copy(deep=True)
    steps[5].metrics["reward_margin"] *= 1.01
    margin = compare(steps, Path(job.output), exact=True)["reward_margin"]
    assert (margin.difference > margin.limit, margin.where) == (True, "step 6")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_trl_gives_the_same_losses_and_metrics(lab, tmp_path):
    from benchmarks.dpo import Settings, with_trl  # late, since it takes seconds

    run = lab.train(
        **DPO,
        model=saved(tmp_path / "model", tiny("llama")),
        data={"shuffle": False, "eval": None},
        train={"global_batch_size": 4},
        optimizer={"schedule": "constant", "warmup_steps": 0},
    )
    logs, _ = with_trl(run.job.spec, Settings(pairs_a_pass=4, precompute=False), tmp_path)
    names = {"loss": "loss", "grad_norm": "grad_norm"}
    names |= {"reward_margin": "rewards/margins", "reward_accuracy": "rewards/accuracies"}
    for side in "chosen", "rejected":
        names |= {f"reward_{side}": f"rewards/{side}", f"logp_{side}": f"logps/{side}"}
    for step, log in zip(run.of("step"), logs, strict=True):
        ours = step.metrics | {"loss": step.loss, "grad_norm": step.grad_norm}
        theirs = {name: log[theirs] for name, theirs in names.items()}
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-5)


@tidy
def _counting(request, emit, dies_at=None):
    """Returns how many pairs the reference has scored on this rank."""
    score, scored = Scoring.__call__, []

    def counted(self, outputs, batch):
        if len(scored) == dies_at:
            os._exit(1)
        scored.extend(batch.pairs.keys)
        return score(self, outputs, batch)

    patch(Scoring, "__call__", counted)
    patch(reference_pass, "SAVE_S", 0)
    patch(reference_pass, "COST_RATIO", 0)
    tasks.run(request, emit)
    return len(scored)


def test_the_reference_stays_the_first_model_and_no_pair_is_scored_twice(lab):
    def of(steps):
        optimizer = {"schedule": "constant"}
        train = {"steps": steps, "global_batch_size": 4}
        return DPO | {"train": train, "optimizer": optimizer, "checkpoint": {"every": 2}}

    with pytest.raises(RankError, match="died") as killed:
        lab.train(partial(_counting, dies_at=8), **of(3))
    told = [event.reason for event in killed.value.run.of("waiting")]
    assert re.fullmatch(r".* scores the pairs first: 20% done\.", told[0])
    short = lab.resume(killed.value.run, _counting, **of(3))
    held_out = short.job.dataset.eval_samples
    assert short.results == {0: 4 + held_out}

    longer = lab.resume(short, _counting, parallel={"pipeline": 2}, **of(6))
    assert (longer.from_step > 0, longer.results) == (True, {0: 0, 1: 12})
    lab.assert_reference(longer)
    assert lab.resume(longer, _counting, **of(6)).results == {0: 0}

    file = Path(short.job.checkpoints, reference_pass.FILE)
    file.write_bytes(file.read_bytes()[:-40])
    mended = lab.resume(longer, **of(7))
    assert [message for message in mended.warnings if "reference-1.npz is damaged" in message]
    lab.assert_reference(mended)


def _short_of_memory(request, emit):
    score = Scoring.__call__

    def allocating(self, outputs, batch):
        if request.rank == 1 and len(batch.pairs.keys) > 2:
            torch.empty(2**60, dtype=torch.uint8)
        return score(self, outputs, batch)

    Scoring.__call__ = allocating
    tasks.run(request, emit)


@exhaustive
def test_the_references_pass_halves_a_microbatch_that_does_not_fit(lab):
    job = lab.job(**DPO, parallel={"data": 2}, train={"device_microbatch_size": "auto"})
    job.plan.device_microbatch_size = 4
    run = run_ranks(job, _short_of_memory)
    assert run.warnings == ["Out of memory: the microbatch is halved to 2 sample(s)."]
    lab.assert_reference(run)


@pytest.mark.parametrize(
    "distopt",
    [
        pytest.param(distopt, marks=exhaustive)
        for distopt in (
            {"cross_block_dtype": "int4", "shard": "all"},
            RARE,
            RARE | SHARDED["distopt"],
        )
    ],
    ids=str,
)
def test_scoring_again_leaves_what_blocks_carry_as_it_was(lab, distopt):
    sections = DPO | {"parallel": {"data": 4}, "distopt": distopt, "checkpoint": {"every": 6}}
    whole = lab.train(blocks=[2, 2], **sections)
    for path in Path(whole.job.checkpoints).iterdir():
        if "00000006" not in path.name:
            storage.remove(str(path))
    again = run_ranks(replace(whole.job, attempt=2), tasks.run, pool=lab.pool)
    assert (again.from_step, again.curve()[-4:]) == (6, whole.curve()[-4:])
    torch.testing.assert_close(again.curve("grad_norm")[-4:], whole.curve("grad_norm")[-4:])


def test_with_an_adapter_the_reference_includes_it(lab, tmp_path):
    base = {"model": saved(tmp_path, tiny("llama")), "train": {"steps": 3}}
    tuned = lab.train(**base, lora={"r": 3, "merge": False}, optimizer={"lr": 0.05})
    lora = {"adapter": tuned.job.output, "dropout": 0.5}
    rows = [{"prompt_ids": [n], "chosen_ids": [1] * n, "rejected_ids": [2]} for n in range(1, 9)]
    parts = {"few": rows[:3], "more": rows[3:]}
    named = [{"path": lab.write_rows(f"{n}.jsonl", r), "name": n} for n, r in parts.items()]
    run = lab.train(_in_small_chunks, **DPO, **base, **LORA | {"lora": lora}, data={"eval": named})
    assert run.of("eval")[0].sources == pytest.approx(dict.fromkeys(parts, math.log(2)), abs=1e-12)
    assert run.curve()[0] == pytest.approx(math.log(2), abs=1e-12)
    assert "lora.dropout has no effect: pairs are scored without dropout." in run.job.plan.warnings
    lab.assert_reference(run)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        *(
            pytest.param(family, settings, marks=exhaustive)
            for family, settings in (
                ("llama", {"also": {"lora": True}}),
                ("llama", {"activation_checkpointing": True}),
                ("llama", {"parallel": {"tensor": 2, "sequence": 2, "pipeline": 2}}),
                ("qwen3_moe", {"parallel": {"data": 2, "expert": 2}}),
                ("qwen3_5_text", {}),
                ("gemma2", {}),
                ("cohere", {}),
            )
        ),
    ],
    ids=str,
)
def test_the_planner_knows_what_pairs_keep(lab, family, settings):
    plain = medium(lab, family, global_batch_size=4, device_microbatch_size=1, **settings)
    job = planned(lab, JobSpec.parse(plain.spec.model_dump() | DPO), "8xH200")
    assert_activations_agree(job, gap=0.15)
    assert 1.4 < job.plan.step_s / plain.plan.step_s < 2.3
    assert (job.plan.pairs, job.plan.ideal_step_s) == (True, None)
