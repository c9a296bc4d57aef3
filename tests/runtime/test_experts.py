"""Mixtures of experts in every kind of layout."""

import gc
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from skerry.plan import Degrees
from skerry.rules.experts import held_experts, most_held
from skerry_worker import tasks
from skerry_worker.corpus.samples.reader import Samples
from skerry_worker.runtime.comm.gloo import GlooGroup
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.families import FAMILIES
from skerry_worker.runtime.reference import mean_losses
from skerry_worker.runtime.rehearsal.device import MetaBackend, MetaGpu, gpu_kernels
from skerry_worker.runtime.rehearsal.step import lone_trainer, take_step
from skerry_worker.runtime.training.loop import start
from tests.runtime.gpu_stand_ins import train_as_on_gpus
from tests.runtime.models import SIZES, tiny
from tests.runtime.pool import tidy
from tests.runtime.replay import record_all, replay
from tests.runtime.test_gpu_code import rehearse
from tests.runtime.test_models import saved
from tests.runtime.test_replay import gpu_job
from tests.runtime.tracing import settle

pytestmark = pytest.mark.steps(3)
exhaustive = pytest.mark.exhaustive
MIXTURE = {
    **SIZES,
    "model_type": "qwen3_moe",
    "moe_intermediate_size": 12,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "mlp_only_layers": [1],
    "router_aux_loss_coef": 0.5,
}
RECOMPUTED = {"activation_checkpointing": True}
LAYOUTS = [
    ({"data": 2, "expert": 2, "tensor": 2}, {}),
    ({"data": 2, "expert": 2, "pipeline": 2}, {"train": RECOMPUTED}),
    ({"data": 2, "expert": 2, "sequence": 2}, {"distopt": {"shard_params": True}}),
    # Unequal numbers of microbatches, and in evaluation none for some replicas.
    ({"data": 3, "expert": 3}, {"train": {"device_microbatch_size": 2}}),
    *(
        pytest.param(*case, marks=exhaustive)
        for case in [
            ({}, {}),
            ({"data": 4, "expert": 2}, {"blocks": [2, 2], "distopt": {"shard": "all"}}),
            ({"data": 4, "expert": 2}, {"train": RECOMPUTED, "distopt": {"shard_params": True}}),
            ({"tensor": 3}, {"train": RECOMPUTED, "mp": {"async_allreduce": True}}),
            ({"sequence": 3}, {"train": RECOMPUTED}),
            ({"tensor": 2, "pipeline": 2}, {"train": {"pipeline_schedule": "interleaved"}}),
            ({"data": 2, "expert": 2}, {"train": {"compile": True, **RECOMPUTED}}),
        ]
    ),
]


@pytest.fixture(scope="module")
def answers(lab):
    """Packed, so that samples have padding, and unequal numbers of targets."""
    rows = [{"prompt": f"{n} is" * (1 + n % 3), "completion": str(n**3)} for n in range(60)]
    return {"train": lab.write_rows("cubed.jsonl", rows), "eval": 0.05, "seq_len": 33}


def test_every_expert_has_one_holder_among_tensor_and_expert_ranks():
    degrees = Degrees(data=6, tensor=2, expert=3)
    runs = [range(16)[held_experts(16, degrees, t, d)] for t in range(2) for d in range(3, 6)]
    assert [expert for run in runs for expert in run] == list(range(16))
    assert max(map(len, runs)) == most_held(16, degrees) == 3


@pytest.mark.parametrize(("parallel", "sections"), LAYOUTS, ids=str)
def test_no_layout_changes_the_result_or_the_routers_figures(lab, answers, parallel, sections):
    run = lab.train(model={"config": MIXTURE}, data=answers, parallel=parallel, **sections)
    lab.assert_reference(run)
    dataset, found = run.job.dataset, run.of("eval")[-1]["metrics"]
    with torch.no_grad():
        held_out = Samples(dataset, lab.storage).eval(0, dataset.eval_samples)
        expected = mean_losses(lab.reference(run.job).model, held_out)
    assert found["router_loss"] == pytest.approx(expected["router_loss"], rel=1e-4)
    assert 1 < found["expert_load"] <= 5 / 2


@exhaustive
@pytest.mark.parametrize("family", [n for n, family in FAMILIES.items() if family.mixture])
def test_each_kind_of_mixture_gives_the_reference_result(lab, answers, family):
    parallel = {"data": 2, "expert": 2, "tensor": 2}
    model = {"config": tiny(family)}
    lab.assert_reference(lab.train(model=model, data=answers, parallel=parallel, train=RECOMPUTED))


@pytest.mark.parametrize(
    ("config", "parallel", "shard_params"),
    [
        (MIXTURE, {"tensor": 2}, False),
        pytest.param(tiny("deepseek_v3"), {"tensor": 2}, True, marks=exhaustive),
        pytest.param(tiny("qwen3_5_moe_text"), {"tensor": 2}, False, marks=exhaustive),
        pytest.param(MIXTURE, {"sequence": 2}, True, marks=exhaustive),
    ],
)
def test_adapters_on_experts_train_as_in_peft(lab, answers, config, parallel, shard_params):
    run = lab.train(
        model={"config": config},
        lora={"r": 3},
        data=answers,
        train=RECOMPUTED,
        optimizer={"clip_grad_norm": 0.05},
        parallel={"data": 2, "expert": 2, **parallel},
        distopt={"shard_params": shard_params},
    )
    lab.assert_reference(run)


def test_a_rank_whose_experts_get_no_token_only_decays_them(lab):
    config = MIXTURE | {"num_experts": 4, "router_aux_loss_coef": 0.0, "mlp_only_layers": []}
    source = saved(folder := lab.folder / "lopsided", config)
    model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():  # every token has a large first coordinate, which the routers go by
        model.model.embed_tokens.weight[:, 0] = 5
        for layer in model.model.layers:
            layer.mlp.gate.weight[:2, 0] = 1
    model.save_pretrained(folder)
    sections = {"optimizer": {"weight_decay": 0.5}, "parallel": {"data": 2, "expert": 2}}
    run = lab.train(model=source, **sections)
    lab.assert_reference(run)
    assert run.curve("metrics") == [{"expert_load": 2.0}] * 3
    before, after = (m.model.layers[0].mlp.experts.down_proj[2:] for m in (model, run.model()))
    decay = torch.tensor([1 - 0.5 * lr for lr in run.curve("lr")]).prod()
    torch.testing.assert_close(after, before * decay)


def test_tokens_go_once_to_each_rank_and_padding_stays(lab, answers):
    sections = {"model": {"config": MIXTURE}, "data": answers}
    train = {"device_microbatch_size": 4, **RECOMPUTED}
    run = lab.train(_traffic, parallel={"data": 2, "expert": 2}, train=train, **sections)
    for tokens, trades in run.results.values():
        assert tokens < 4 * answers["seq_len"], "some must be padded"
        # In each of two layers: there and back each way, and there again for the recomputation.
        assert len(trades) == 2 * 5
        assert max(trades[0]) <= tokens < sum(trades[0]) < 2 * tokens


@tidy
def _traffic(request, emit):
    loop, plain, trades = start(request, emit), GlooGroup.all_to_all_uneven, []

    def trade(group, rows, sent, received):
        trades.extend([sent] * (rows.shape[1] == MIXTURE["hidden_size"]))
        return plain(group, rows, sent, received)

    with mock.patch.object(GlooGroup, "all_to_all_uneven", trade):
        loop.step(1)
    settle(loop)
    return sum(loop.trainer.batches.train(1)[0].sample_tokens), trades


def test_a_job_repeats_bit_for_bit_and_the_gpus_code_agrees(lab, answers):
    job = {"model": {"config": MIXTURE}, "data": answers, "parallel": {"data": 2, "expert": 2}}
    first, second, gpus = (
        lab.train(body, train={"precision": "bf16"}, **job)
        for body in (tasks.run, tasks.run, train_as_on_gpus)
    )
    assert first.curve("grad_norm") == second.curve("grad_norm")
    expected = lab.reference(first.job)
    for run in first, gpus:
        assert run.curve("loss") == pytest.approx(expected.losses, rel=5e-3)
        assert run.curve("grad_norm") == pytest.approx(expected.grad_norms, rel=5e-2)


def test_a_gpus_kernels_do_not_depend_on_the_number_of_experts(lab):
    sections = {"parallel": {"data": 2, "expert": 2}, "distopt": {"bucket_cap_mb": 100}}
    few, many = (rehearse(lab, MIXTURE | {"num_experts": n}, **sections) for n in (4, 32))
    assert few.calls == many.calls
    assert many.calls["aten::_grouped_mm"] == 2 * 6


def test_a_pass_that_ran_out_of_memory_holds_none_in_the_next(lab):
    job = lab.job(model={"config": MIXTURE}, train=RECOMPUTED)
    trainer = lone_trainer(job, Blueprint.read(job.spec.model, lab.storage), 0, MetaBackend())
    last = trainer.model.layers[-1].mlp.experts
    with gpu_kernels(), MetaGpu() as gpu:
        take_step(trainer, 1)
        gc.collect()
        state = gpu.held_bytes
        failing = mock.patch.object(last, "forward", side_effect=torch.OutOfMemoryError)
        with failing, pytest.raises(torch.OutOfMemoryError):
            take_step(trainer, 2)
        with mock.patch.object(trainer.batches, "train", return_value=[]):
            take_step(trainer, 2)
        gc.collect()
        assert gpu.held_bytes <= state


@pytest.mark.parametrize("shard_params", [pytest.param(False, marks=exhaustive), True])
def test_experts_deadlock_no_pipeline_under_nccls_rules(lab, shard_params):
    job = gpu_job(
        lab,
        [4, 4],
        model={"config": MIXTURE},
        train={"global_batch_size": 5, "device_microbatch_size": 1, **RECOMPUTED},
        parallel={"data": 4, "expert": 2, "pipeline": 2},
        distopt={"shard_params": shard_params},
    )
    with gpu_kernels(), MetaGpu():
        assert replay(job.plan, record_all(job, device="meta"), one_queue=True)
