"""LoRA, frozen weights and new tokens' rows give peft's result, and skip the work that they can."""

import re
import sys
from functools import partial

import peft
import pytest
import torch
from torch import nn
from torch.nn.functional import linear

from skerry_worker import tasks
from skerry_worker.errors import InputError
from skerry_worker.runtime import reference
from skerry_worker.runtime.mp.linear import Adapter, Matrix
from skerry_worker.runtime.pipeline import executor
from skerry_worker.runtime.training.loop import start
from tests.runtime.gpu_stand_ins import train_as_on_gpus
from tests.runtime.lab import RankError
from tests.runtime.models import FAMILIES, MULTIMODAL, tiny
from tests.runtime.pool import patch, tidy
from tests.runtime.small import TWO_PASSES
from tests.runtime.test_checkpoints import assert_same_bits, crash, dying, folders, pause
from tests.runtime.test_gpu_code import rehearse
from tests.runtime.test_lora_targets import MIXTRAL, selected
from tests.runtime.tracing import settle, traced

pytestmark = pytest.mark.steps(4)
exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)
LORA = {"r": 3, "alpha": 8}
NEW = ["gull", "the sea"]
OPT = {
    "model_type": "opt",
    "hidden_size": 32,
    "word_embed_proj_dim": 32,
    "ffn_dim": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "init_std": 0.08,
    "dropout": 0.0,
}


def job(config, lora=LORA, freeze=(), add_tokens=(), **sections):
    """B starts at zero, so only a high rate makes a wrong gradient of A show."""
    config = tiny(config) if isinstance(config, str) else config
    model = {"config": config, "freeze": list(freeze), "add_tokens": list(add_tokens)}
    optimizer = {"lr": 5e-3 if lora else 1e-3, "clip_grad_norm": 0.003}
    return {"model": model, "lora": lora, "optimizer": optimizer, **sections}


def layout(**degrees):
    return {"parallel": degrees}


RECOMPUTED = {"train": {"activation_checkpointing": True}}
RECOMPUTED_IN_TWO = {"train": RECOMPUTED["train"] | TWO_PASSES}
SHARDED = {"distopt": {"shard_params": True}}
TABLES = LORA | {"targets": ["embed_tokens", "lm_head", "qkv_proj", "down_proj"]}
JOBS = {
    "new tied rows": job("llama", add_tokens=NEW, **layout(tensor=2, pipeline=2), train=TWO_PASSES),
    "transposed, fused": job("gpt2", **layout(tensor=2, sequence=2), **RECOMPUTED_IN_TWO),
    "tables, sharded": job("phi3", TABLES, **layout(tensor=2, data=2), **SHARDED),
    "unlisted, new rows": job(OPT, add_tokens=NEW, **layout(data=2)),
    "experts": job("deepseek_v3", **layout(tensor=2, data=2, expert=2), **RECOMPUTED),
    "frozen stage, new untied rows": job(
        "phi", None, ["*.layers.[12].*", "*.embed_tokens.*", "lm_head.*"], NEW, **layout(pipeline=3)
    ),
}
MORE_JOBS = {
    "only the output layer": job("qwen2", None, ["model.*"], **layout(tensor=2, pipeline=2)),
    "unlisted mixture": job(MIXTRAL | {"router_aux_loss_coef": 0.1}, **RECOMPUTED),
    "named experts": job(
        "gpt_oss",
        LORA | {"targets": ["experts.gate_up_proj", "experts.down_proj", "router"]},
        **layout(data=4, expert=2),
        **SHARDED,
    ),
    "only routers": job("qwen3_moe", LORA | {"targets": ["gate"]}, **layout(tensor=2, pipeline=2)),
    "frozen mixture": job(
        "qwen3_moe", None, ["*.embed_tokens.*", "*.layers.[01].*"], **layout(pipeline=3)
    ),
    "multimodal, new rows": job("gemma4", add_tokens=NEW, **layout(tensor=2, pipeline=2)),
    "multimodal, frozen": job(
        "gemma4", None, ["*embed*", "*.per_layer_*", "*.layers.0.*"], **layout(pipeline=2)
    ),
    "only down_proj": job("llama", LORA | {"targets": ["down_proj"]}, **layout(tensor=2)),
    "frozen A": job("mistral", LORA, ["*.lora_A.*"], **layout(tensor=3), **RECOMPUTED),
    "only norms": job("gemma2", None, ["*_proj.*", "lm_head.*"], **layout(data=2), **SHARDED),
    "only biases": job("gpt2", None, ["*.weight"], **layout(tensor=2)),
    "frozen tied table": job("llama", None, ["lm_head.*"], NEW, **layout(pipeline=2, data=2)),
    "new rows, sharded": job("phi", add_tokens=NEW, **layout(data=2, tensor=2), **SHARDED),
    "new tied rows, capped": job("gemma2", add_tokens=NEW, **layout(data=2, pipeline=2), **SHARDED),
    "interleaved": job(
        "llama",
        LORA,
        ["*.layers.[01].*"],
        **layout(pipeline=2, data=2),
        train={"pipeline_schedule": "interleaved"},
        distopt={"overlap_param_sync": True, "shard": "all"},
    ),
    "compiled": job("llama", **layout(tensor=2), train={"compile": True}),
    "unlisted, compiled": job(OPT, train={"compile": True}),
    "unlisted, sharded": job(OPT, **layout(data=2), **SHARDED, **RECOMPUTED),
    "unlisted, frozen": job(OPT, None, ["*.embed_tokens.*", "*.0.*"], NEW),
    "mamba": job({"model_type": "mamba", "hidden_size": 16, "num_hidden_layers": 2}),
    "unlisted tables": job(
        OPT | {"tie_word_embeddings": False}, LORA | {"targets": ["embed_tokens", "lm_head"]}
    ),
}


@pytest.mark.parametrize("name", [*JOBS, *map(exhaustive, MORE_JOBS)])
def test_a_partly_trained_model_gives_the_reference_result(lab, name):
    lab.assert_reference(lab.train(**(JOBS | MORE_JOBS)[name]))


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:.*(Overriding|without torch.compile)")
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 5e-2)])
def test_the_gpus_code_gives_the_reference_result_with_an_adapter(lab, precision, tolerance):
    sections = job("qwen3_moe", add_tokens=NEW, **layout(tensor=2), train={"precision": precision})
    lab.assert_reference(lab.train(train_as_on_gpus, **sections), tolerance)


@pytest.mark.exhaustive
@pytest.mark.steps(10)
@pytest.mark.parametrize("family", [*FAMILIES, *MULTIMODAL])
def test_each_familys_adapter_is_pefts(lab, family):
    lab.assert_reference(lab.train(**job(family, **layout(tensor=2, pipeline=2))))


def test_peft_loads_the_adapter_and_a_job_goes_on_from_it(lab, tmp_path):
    base = reference.initial_model(lab.spec(**job("gpt2", None)), lab.storage)
    base.save_pretrained(tmp_path)
    stored = job("gpt2", **layout(tensor=2), train=TWO_PASSES) | {"model": {"name": str(tmp_path)}}
    stored["data"] = {"train": lab.write_rows("lora-ids.jsonl", _rows_of_ids())}
    run, ids = lab.train(**stored), torch.arange(20)[None]
    adapter, untrained = f"{run.job.output}/adapter", base.eval()(ids).logits
    logits = peft.PeftModel.from_pretrained(base, adapter)(ids).logits
    torch.testing.assert_close(logits, run.model()(ids).logits)
    assert (logits - untrained).abs().max() > 0.01

    stored["model"]["freeze"] = ["*.h.0.*"]
    second = lab.train(**stored | {"lora": {"adapter": adapter}} | layout(pipeline=2))
    assert second.of("eval")[0]["loss"] == pytest.approx(run.of("eval")[-1]["loss"], rel=1e-6)
    lab.assert_reference(second)
    with pytest.raises(InputError, match=r"lora.targets: lora.adapter sets them"):
        selected(lab, tiny("gpt2"), {"adapter": adapter, "targets": ["c_attn"]})
    with pytest.raises(InputError, match=r"lora.adapter: it is for another model: .*mlp.c_fc"):
        selected(lab, tiny("gpt2", n_inner=20), {"adapter": adapter})


def _rows_of_ids():
    ids = torch.randint(30, (60, 25), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row} for row in ids.tolist()]


@pytest.mark.steps(5)
def test_only_the_adapter_is_saved_and_crosses_blocks_and_it_resumes_in_any_layout(lab):
    paused = pause(lab, 2, **job("phi3", **layout(tensor=2)))
    saved = "".join(part.read_text() for part in folders(paused)[0].glob("*.json"))
    assert set(re.findall(r"(\w+)\.weight", saved)) == {"lora_A", "lora_B"}
    across = job("phi3", blocks=[2, 2], **layout(data=4))
    with pytest.raises(RankError, match=r"PeerError|died") as failure:
        lab.resume(paused, partial(dying, rank=1, step=4, where="backward"), **across)
    failure.value.run.events[:0] = paused.events
    run = lab.resume(failure.value.run, **job("phi3", **layout(pipeline=2)))
    assert run.from_step == 3
    lab.assert_reference(run)
    assert 0 < run.curve("cross_block_bytes")[2] < 8 * run.parameters / 5


def test_dropout_repeats_after_a_fault_and_under_recomputation(lab):
    dropping = job("llama", LORA | {"dropout": 0.3}, **layout(tensor=2), data={"eval": None})
    dropping["train"] = TWO_PASSES
    crashed = crash(lab, 1, 4, "backward", **dropping, checkpoint={"every": 2})
    whole = lab.train(_noting_masks, **dropping)
    assert_same_bits(lab.resume(crashed, **dropping | RECOMPUTED_IN_TWO), whole)
    assert whole.curve("grad_norm") != pytest.approx(lab.reference(whole.job).grad_norms, rel=0.01)
    # The ranks drop the same of an input that both hold, and each its own of one that they split.
    for (is_whole, first), (_, second) in zip(*whole.results.values(), strict=True):
        assert (first == second) == is_whole


@tidy
def _noting_masks(request, emit):
    masks, draw = [], Adapter._mask

    def noting(adapter, rows, seed):
        mask = draw(adapter, rows, seed)
        masks.append((rows.shape[1] == 48, mask.flatten()[:100].tolist()))
        return mask

    patch(Adapter, "_mask", noting)
    tasks.run(request, emit)
    return masks


def test_an_adapters_gradients_with_dropout_are_autograds():
    torch.manual_seed(0)
    x, a, *bs = (nn.Parameter(torch.randn(size)) for size in [(500, 6), (2, 6), (3, 2), (4, 2)])
    adapter = Adapter(Matrix(a), [Matrix(b) for b in bs], scale=1.5, dropout=0.25, share=0)
    grads, outputs = ([make(500, len(b)) for b in bs] for make in (torch.randn, torch.zeros))
    for parameter in (x, a, *bs):
        parameter.grad = torch.zeros_like(parameter)
    with torch.no_grad():
        kept = adapter.forward(x, outputs, training=True)
        adapter.backward(grads, x, kept, x.grad)
    mask = adapter._mask(x, kept.seed)
    assert mask.mean().item() == pytest.approx(0.75, abs=0.03)
    expected = [1.5 * linear(linear(x * mask / 0.75, a), b) for b in bs]
    found = [*outputs, *(parameter.grad for parameter in (x, a, *bs))]
    wanted = [*expected, *torch.autograd.grad(expected, (x, a, *bs), grads)]
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


def test_an_adapter_adds_no_collective_to_a_layer(lab):
    def sums(lora):
        one_pass = job("llama", lora, **layout(tensor=2), train={"global_batch_size": 2})
        trace = lab.train(traced, **one_pass).results[0]
        return trace[: trace.last("weight gradient")].count("tensor all_reduce")

    # Nothing needs the gradient of the first layer's input.
    assert sums(LORA) == sums(None) - 1


def test_frozen_weights_get_no_gradient_and_no_backward_pass_goes_below_what_trains(lab):
    frozen = ["*.embed_tokens.*", "*.layers.[01].*", "*_proj.*"]
    train = {"precision": "bf16", "device_microbatch_size": 4, "activation_checkpointing": True}
    run = lab.train(_work, **job("llama", None, frozen, **layout(pipeline=2), train=train))
    first, last = run.results[0], run.results[1]
    assert first["frozen"] == last["frozen"] == {(torch.bfloat16, None)}
    assert (first["sent"], last["sent"]) == ([False, False], [])
    assert first["graphs"] | last["graphs"] == {0: False, 1: False, 2: True}
    # A weight's gradient would be a product that sums over a microbatch's 4 x 24 or 25 tokens.
    assert last["summed"]
    assert not last["summed"] & {96, 100}


@tidy
def _work(request, emit):
    loop, seen = start(request, emit), {"sent": [], "graphs": {}, "summed": set()}
    model, send = loop.trainer.model, executor._Pass._send

    def sending(self, result, backward):
        seen["sent"].append(backward)
        send(self, result, backward)

    def after(layer, _, output):
        seen["graphs"][layer.self_attn.layer_idx] = output.requires_grad

    patch(executor._Pass, "_send", sending)
    for layer in model.layers:
        layer.register_forward_hook(after)
    with torch.profiler.profile(record_shapes=True) as profile:
        loop.step(1)
    settle(loop)
    for event in profile.events():
        if event.name in ("aten::mm", "aten::addmm_"):
            left = event.input_shapes[event.name == "aten::addmm_"]
            seen["summed"].add(left[1])
    frozen = [piece.parameter for piece in model.pieces if not piece.parameter.requires_grad]
    return seen | {"frozen": {(parameter.dtype, parameter.grad) for parameter in frozen}}


@pytest.mark.filterwarnings("ignore:.*Overriding")
def test_an_adapter_with_dropout_runs_on_the_meta_device_without_a_wait_for_it(lab):
    gpu = rehearse(lab, tiny("llama"), lora=LORA | {"dropout": 0.1})
    assert gpu.reads == 2  # the loss and the gradient's norm
    assert gpu.calls["aten::addmm.dtype_out"] == 3 * 7 * 2  # gradients of each A and B alone


def test_the_judge_says_when_peft_is_missing(lab, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(InputError, match=r"lora: .* pip install peft"):
        reference.initial_model(lab.spec(**job("llama")), lab.storage)
