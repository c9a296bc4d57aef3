"""Reading, refusing and exporting models."""

import json
from functools import reduce
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from skerry import SpecError
from skerry.spec.sections import ModelSpec
from skerry_worker import tasks
from skerry_worker.errors import InputError
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.loading import load_whole
from skerry_worker.runtime.models.trial import try_out
from skerry_worker.runtime.training.loop import start
from tests.runtime.lab import RankError, run_ranks
from tests.runtime.models import SIZES, tiny
from tests.runtime.pool import patch, tidy
from tests.runtime.small import ONE_PASS, TWO_PASSES
from tests.runtime.tracing import settle

SMALL = {"hidden_size": 32, "num_hidden_layers": 2}
XGLM = {
    "d_model": 32,
    "ffn_dim": 40,
    "num_layers": 2,
    "attention_heads": 4,
    "dropout": 0.0,
    "attention_dropout": 0.0,
}
OTHERS = {
    "bloom": {**SMALL, "n_head": 4, "initializer_range": 0.1},
    "mamba": {**SMALL, "state_size": 4},
    "granitemoe": {**SIZES, "intermediate_size": 48, "num_local_experts": 3},
}


def saved(folder, config, dtype=torch.float32, **options):
    """With every parameter random, so that a bias or norm read wrongly shows."""
    torch.manual_seed(0)
    ids = {"vocab_size": 257, "pad_token_id": None, "bos_token_id": 256, "eos_token_id": 256}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**{**ids, **config}))
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
    model.to(dtype).save_pretrained(folder, **options)
    return {"name": str(folder), "tokenizer": "bytes"}


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "phi", "phi3", "olmo2"])
def test_ranks_read_their_own_slices_of_sharded_16_bit_files(lab, tmp_path, family):
    model = saved(tmp_path, tiny(family), torch.bfloat16, max_shard_size="30KB")
    lab.assert_reference(lab.train(model=model, parallel={"tensor": 3}, train=ONE_PASS))


def test_a_rank_holds_only_its_share_of_the_parameters(lab):
    run = lab.train(_held, model={"config": tiny("qwen2")}, parallel={"tensor": 2, "pipeline": 2})
    assert sum(run.results.values()) == pytest.approx(run.parameters, rel=0.01)


@tidy
def _held(request, emit):
    loop = start(request, emit)
    settle(loop)
    return sum(piece.parameter.numel() for piece in loop.trainer.model.pieces)


def test_a_new_models_weights_depend_on_the_seed_and_not_on_the_layout(lab):
    def weights(seed, **parallel):
        still = {"train": {"steps": 1, "seed": seed, **ONE_PASS}, "optimizer": {"lr": 0}}
        return lab.train(parallel=parallel, data={"eval": None}, **still).model().state_dict()

    alone = weights(1)
    torch.testing.assert_close(weights(1, tensor=3, pipeline=2), alone, rtol=0, atol=0)
    assert not torch.equal(weights(2)["lm_head.weight"], alone["lm_head.weight"])
    query = "model.layers.{}.self_attn.q_proj.weight"
    assert not torch.equal(alone[query.format(0)], alone[query.format(1)])
    assert alone[query.format(0)].std().item() == pytest.approx(0.08, rel=0.1)


def test_a_sharded_export_replaces_an_earlier_ones_weights_and_generates_text(lab):
    job = lab.job(parallel={"tensor": 2, "pipeline": 2}, train={"steps": 1, **ONE_PASS})
    (folder := Path(job.output)).mkdir()
    (folder / "model.safetensors").write_text("transformers would load this one first")
    run = run_ranks(job, tasks.run, pool=lab.pool)
    assert not (folder / "model.safetensors").exists()
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert set(index["weight_map"].values()) == {path.name for path in folder.glob("*.safetensors")}
    prompt = AutoTokenizer.from_pretrained(folder)("the tide", return_tensors="pt")
    assert run.model().generate(**prompt, min_new_tokens=3, max_new_tokens=3).shape == (1, 11)


@pytest.mark.parametrize("model_type", OTHERS)
def test_any_other_causal_model_trains_data_parallel(lab, model_type):
    run = lab.train(
        model={"config": {"model_type": model_type, **OTHERS[model_type]}},
        parallel={"data": 2},
        train={"steps": 4, "activation_checkpointing": model_type == "bloom"},
        distopt={"overlap_param_sync": True},
    )
    lab.assert_reference(run)


def test_another_pretrained_model_trains_in_bf16(lab, tmp_path):
    model = saved(tmp_path, {"model_type": "xglm", **XGLM})
    run = lab.train(model=model, parallel={"data": 2}, train={"steps": 3, "precision": "bf16"})
    lab.assert_reference(run, tolerance=3e-2)


LAYERS = {**SMALL, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 4}


@pytest.mark.parametrize(
    ("config", "head"),
    [
        ({"model_type": "starcoder2", **LAYERS}, (1, None)),
        ({"model_type": "cohere", **LAYERS, "logit_scale": 0.3}, (0.3, None)),
        ({"model_type": "vaultgemma", **LAYERS, "final_logit_softcapping": 2.0}, (1, 2)),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_another_model_is_never_loaded_whole_and_never_has_whole_logits(
    lab, tmp_path, config, head
):
    model = saved(tmp_path, config, torch.bfloat16)
    assert try_out(AutoModelForCausalLM.from_pretrained(tmp_path)).head == pytest.approx(head)
    sections = {"train": {"steps": 3, **TWO_PASSES}, "optimizer": {"clip_grad_norm": 0.1}}
    exact = lab.train(_loads_and_logits, model=model, **sections)
    lab.assert_reference(exact)
    rounded = lab.train(_loads_and_logits, model=model, train={"steps": 1, "precision": "bf16"})
    assert [exact.results[0], rounded.results[0]] == [(0, 1), (0, 1)]


@tidy
def _loads_and_logits(request, emit):
    """The whole loads, and the most tokens of a row that the stock output layer sees."""
    spy = mock.Mock(wraps=AutoModelForCausalLM.from_pretrained)
    patch(AutoModelForCausalLM, "from_pretrained", spy)
    loop, tokens = start(request, emit), []
    head = loop.trainer.model.module.get_output_embeddings()
    head.register_forward_hook(lambda _, __, logits: tokens.append(logits.shape[1]))
    loop.run()
    return spy.call_count, max(tokens)


def test_fp32_files_reach_the_master_weights_whole_whatever_their_config_says(lab, tmp_path):
    model = saved(tmp_path, {"model_type": "starcoder2", **LAYERS})
    blueprint = Blueprint.read(ModelSpec(**model, config={"dtype": "bfloat16"}), lab.storage)
    assert load_whole(blueprint, 0, torch.bfloat16).dtype == torch.float32


def test_a_model_that_does_more_to_its_logits_computes_them_itself():
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("starcoder2", **LAYERS))

    def forbid_a_word(_, __, output):
        output.logits = output.logits.index_fill(-1, torch.tensor([5]), -1e9)

    model.register_forward_hook(forbid_a_word)
    assert try_out(model).head is None


@pytest.mark.parametrize("degree", ["tensor", "pipeline", "sequence"])
def test_another_model_is_refused_by_name_for_what_it_cannot_do(lab, degree):
    with pytest.raises(SpecError, match=f"parallel.{degree}.*bloom"):
        lab.job(model={"config": {"model_type": "bloom", **OTHERS["bloom"]}}, parallel={degree: 2})


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        ({"model_type": "lama"}, "model.config: .* no model_type 'lama'. Did you mean llama"),
        ({"model_type": "vit"}, "model.config: vit is not a causal language model"),
        ({"model_type": "bert"}, "model.config: this encoder would see its own targets"),
        ({"model_type": "xlnet"}, "would see its own targets. Set model.config.attn_type: uni"),
        ({"model_type": "doge", "is_moe": True}, "would see its own targets"),
        (tiny("llama", hiden_size=8), "model.config.hiden_size: .* Did you mean hidden_size"),
        (tiny("llama", hidden_size="wide"), "model.config: .*hidden_size"),
        (tiny("llama", num_key_value_heads=4), "model.config: .*key.value.heads"),
        (tiny("llama", num_hidden_layers=0), "model.config: a model needs a layer"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(lab, config, fault):
    with pytest.raises(InputError, match=fault):
        lab.job(model={"config": config})


def test_a_config_that_does_not_fit_the_weights_names_the_tensor(lab, tmp_path):
    model = saved(tmp_path, tiny("llama")) | {"config": {"intermediate_size": 64}}
    with pytest.raises(
        RankError, match=r"model.config: model.layers.0.mlp.gate_proj.weight is \[50"
    ):
        lab.train(model=model)


def test_an_output_layer_of_its_own_is_not_dropped_by_tying(lab, tmp_path):
    model = saved(tmp_path, tiny("qwen2")) | {"config": {"tie_word_embeddings": True}}
    with pytest.raises(RankError, match=r"tie_word_embeddings: the model's files hold an output"):
        lab.train(model=model)


LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    ("family", "overrides", "path", "expected"),
    [
        ("llama", {"rope_theta": 7.0}, "rope_parameters.rope_theta", 7),
        ("llama", {"rope_scaling": LINEAR}, "rope_parameters", {**LINEAR, "rope_theta": 500}),
        ("llama", {"rope_parameters": LINEAR}, "rope_parameters", {**LINEAR, "rope_theta": 500}),
        ("gemma3_text", {"rope_theta": 7.0}, "rope_parameters.full_attention.rope_theta", 7),
        ("gpt_neox", {"rotary_pct": 1.0}, "rope_parameters.partial_rotary_factor", 1),
        ("qwen2", {"use_sliding_window": False}, "layer_types", ["full_attention"] * 3),
        ("qwen2", {"num_hidden_layers": 1}, "layer_types", ["sliding_attention"]),
        ("qwen2", {"head_dim": 4}, "head_dim", 4),
        ("gpt2", {"hidden_size": 20}, "n_embd", 20),
    ],
)
def test_an_override_takes_effect_and_changes_nothing_else(
    lab, tmp_path, family, overrides, path, expected
):
    AutoConfig.for_model(**tiny(family, rope_theta=500.0)).save_pretrained(tmp_path)
    blueprint = Blueprint.read(ModelSpec(name=str(tmp_path), config=overrides), lab.storage)
    assert reduce(dict.get, path.split("."), blueprint.config.to_dict()) == expected
    assert not blueprint.warnings


def test_a_common_setting_that_this_family_lacks_gets_a_warning(lab):
    run = lab.train(model={"config": tiny("gpt2", num_key_value_heads=2)}, train={"steps": 1})
    assert run.warnings == ["model.config.num_key_value_heads means nothing to a gpt2 model."]


def test_layers_that_are_dropped_at_random_are_not_taken_for_unused(lab):
    config = {
        "model_type": "opt",
        **SMALL,
        "num_attention_heads": 2,
        "ffn_dim": 8,
        "layerdrop": 0.99,
    }
    run = lab.train(_held, model={"config": config})
    assert run.results[0] == run.parameters


def test_a_model_trained_with_another_tokenizer_stops_at_that_ones_end(lab, tmp_path):
    config = AutoConfig.for_model(**tiny("llama", vocab_size=257, eos_token_id=2))
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    run = lab.train(model={"name": str(tmp_path), "tokenizer": "bytes"}, train={"steps": 2})
    assert run.model().generation_config.eos_token_id == [256]
