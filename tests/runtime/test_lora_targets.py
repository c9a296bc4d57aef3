"""What `lora.targets` and `model.freeze` select, with peft as the judge."""

import copy

import peft
import pytest
import torch

from skerry_worker.errors import InputError
from skerry_worker.runtime.lora.selection import select
from skerry_worker.runtime.lora.targets import candidates, held_in
from skerry_worker.runtime.models.blueprint import Blueprint
from tests.runtime.models import SIZES, tiny

SMALL = {**SIZES, "num_hidden_layers": 2, "intermediate_size": 16, "num_experts_per_tok": 2}
MIXTRAL = {"model_type": "mixtral", **SMALL, "num_local_experts": 3}
GPT_OSS = {"model_type": "gpt_oss", **SMALL, "num_local_experts": 3, "head_dim": 8}
QWEN2_MOE = {
    "model_type": "qwen2_moe",
    **SMALL,
    "num_experts": 3,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 12,
}
MLP = ["gate_proj", "up_proj", "down_proj"]


def selected(lab, config, lora=None, freeze=(), **model):
    spec = lab.spec(model={"config": config, "freeze": list(freeze), **model}, lora=lora)
    blueprint = Blueprint.read(spec.model, lab.storage)
    return select(spec, blueprint), blueprint


def adapter_of(model):
    tensors = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    return {key.removeprefix("base_model.model."): value for key, value in tensors.items()}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("config", "targets", "as_peft"),
    [
        (tiny("llama"), "all-linear", None),
        (tiny("gpt2"), ["c_attn", "mlp.c_proj"], None),
        (tiny("phi3"), ["embed_tokens", "lm_head", "layers.1.self_attn.qkv_proj"], None),
        (MIXTRAL, "all-linear", None),
        (QWEN2_MOE, "all-linear", None),
        (QWEN2_MOE, MLP, None),
        (GPT_OSS, "all-linear", None),
        (GPT_OSS, ["experts.gate_up_proj"], {"target_parameters": ["experts.gate_up_proj"]}),
    ],
    ids=lambda value: value.get("model_type", "") if isinstance(value, dict) else str(value),
)
def test_targets_and_their_merge_are_pefts(lab, config, targets, as_peft):
    selection, blueprint = selected(lab, config, {"r": 3, "alpha": 5, "targets": targets})
    base = blueprint.instantiate()
    settings = as_peft or {"target_modules": targets}
    theirs = peft.get_peft_model(
        copy.deepcopy(base), peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **settings)
    )
    tensors = adapter_of(theirs)
    assert {key for target in selection.targets for key in target.keys} == set(tensors)

    alphas = {target.peft_name: target.alpha for target in selection.targets}
    possible = candidates(base, base.state_dict())
    assert held_in(tensors, lambda name, _: alphas.get(name), possible) == selection.targets
    again = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**selection.peft_settings()))
    shapes = {key: value.shape for key, value in tensors.items()}
    assert {key: value.shape for key, value in adapter_of(again).items()} == shapes

    merged = base.state_dict()
    for target in selection.targets:
        stored = tuple(tensors[key] for key in target.keys)
        pair = target.from_peft(*stored)
        torch.testing.assert_close(target.to_peft(*pair), stored)
        merged[target.weight] = target.merged(merged[target.weight], *pair)
    torch.testing.assert_close(merged, theirs.merge_and_unload().state_dict())


def test_a_tied_table_is_frozen_by_either_name(lab):
    for name in ("lm_head.weight", "model.embed_tokens.*"):
        selection, blueprint = selected(lab, tiny("llama"), freeze=[name])
        names = set(dict(blueprint.skeleton().named_parameters()))
        assert names - selection.trained == {"model.embed_tokens.weight"}


def test_beside_lora_a_frozen_weight_gets_no_adapter_and_a_matrix_can_be_frozen(lab):
    lora, freeze = {"targets": ["v_proj"]}, ["model.layers.[01].*", "*.lora_A.*"]
    selection, _ = selected(lab, tiny("llama"), lora, freeze)
    assert [target.module for target in selection.targets] == ["model.layers.2.self_attn.v_proj"]
    assert selection.trained == {"model.layers.2.self_attn.v_proj.lora_B.weight"}


def test_new_tokens_do_not_make_up_for_an_adapter_that_is_all_frozen(lab):
    with pytest.raises(InputError, match=r"freeze: it leaves no weight with an adapter"):
        selected(lab, tiny("llama"), {}, ["*.layers.*"], add_tokens=["gull"])
    alone, _ = selected(lab, tiny("llama"), None, ["*"], add_tokens=["gull"])
    assert alone.trained == {"model.embed_tokens.token_adapter.trainable_tokens_delta"}


@pytest.mark.parametrize(
    ("config", "lora", "freeze", "message"),
    [
        (tiny("llama"), {"targets": ["q_proj", "vproj"]}, [], "targets: vproj .* mean v_proj"),
        (tiny("llama"), {"targets": ["self_attn"]}, [], "targets: self_attn names no module"),
        (tiny("llama"), {"targets": ["lm_head"]}, [], "targets: lm_head shares its weight"),
        (MIXTRAL, {"targets": ["w1"]}, [], "targets: the experts' w1 and w3 are one matrix"),
        (tiny("llama"), None, ["model.norm"], r"freeze: model.norm .* mean model.norm.\*"),
        (tiny("llama"), None, ["*"], "freeze: it leaves nothing to train"),
        (tiny("llama"), {}, ["*.lora_B.*"], "freeze: it leaves nothing to train"),
    ],
)
def test_what_selects_nothing_is_refused(lab, config, lora, freeze, message):
    with pytest.raises(InputError, match=message):
        selected(lab, config, lora, freeze)
