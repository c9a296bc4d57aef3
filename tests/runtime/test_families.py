from functools import cache
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.families import FAMILIES, MULTIMODAL
from tests.runtime.models import tiny
from tests.runtime.small import TWO_PASSES
from tests.runtime.test_checkpoints import pausing

LAYOUTS = {
    "tensor-pipeline": {"tensor": 2, "pipeline": 2},
    "sequence": {"sequence": 2},
    "tensor": {"tensor": 3},
}
# Other tests split GPT-2, GPT-NeoX, Phi, Phi-3, OLMo 2 and Llama, and the matrix has them all.
QUICK = {
    *(
        (family, "tensor-pipeline", "new")
        for family in ("gemma2", "gemma3_text", "granite", "mistral", "qwen3")
    ),
    ("gemma4", "tensor-pipeline", "files"),
    ("deepseek_v3", "tensor-pipeline", "files"),
    ("qwen3_5_text", "sequence", "files"),
    ("gpt_oss", "sequence", "files"),
}
CASES = [
    pytest.param(*case, marks=() if case in QUICK else pytest.mark.exhaustive)
    for family in [*FAMILIES, *MULTIMODAL]
    for layout in LAYOUTS
    for case in [(family, layout, "new"), (family, layout, "files")]
]


def stored(folder, settings):
    """With all that the files hold at random, so that a buffer or a norm read wrongly shows."""
    torch.manual_seed(0)
    ids = {"vocab_size": 257, "pad_token_id": None, "bos_token_id": 256, "eos_token_id": 256}
    if text := settings.get("text_config"):
        config = AutoConfig.for_model(**settings | {"text_config": ids | text})
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**ids | settings))
    for name, tensor in model.state_dict().items():
        tensor.add_(torch.randn_like(tensor), alpha=0.05)
        if name.endswith("A_log"):  # as drawn, a head forgets nearly all at each token
            tensor.sub_(4)
    model.save_pretrained(folder)
    return {"name": str(folder), "tokenizer": "bytes"}


@pytest.fixture(scope="module")
def files_of(tmp_path_factory):
    """Once for each family, so that its layouts share a reference."""
    return cache(lambda family: stored(tmp_path_factory.mktemp(family), tiny(family)))


@pytest.mark.parametrize(("family", "layout", "source"), CASES)
def test_each_family_gives_the_reference_result(lab, files_of, family, layout, source):
    model = {"config": tiny(family)} if source == "new" else files_of(family)
    lab.assert_reference(lab.train(model=model, parallel=LAYOUTS[layout], train=TWO_PASSES))


@pytest.mark.exhaustive
@pytest.mark.steps(4)
@pytest.mark.parametrize(
    ("config", "parallel"),
    [
        (tiny("gemma4_text"), {"pipeline": 4}),
        (tiny("gemma4_text", attention_k_eq_v=False, enable_moe_block=False), {"pipeline": 3}),
        (tiny("gemma4_text", num_kv_shared_layers=0), {"tensor": 2, "pipeline": 2}),
        (tiny("gemma4_text", hidden_size_per_layer_input=0), {"tensor": 3, "pipeline": 2}),
        (tiny("deepseek_v3", q_lora_rank=None, v_head_dim=12), {"tensor": 2, "sequence": 2}),
        (tiny("qwen3_5_text"), {"tensor": 2, "sequence": 2}),
        (tiny("qwen3_5_text"), {"tensor": 4}),
        (tiny("gpt_oss", output_router_logits=True), {"sequence": 4}),
        (tiny("glm4_moe", n_shared_experts=0), {"tensor": 2}),
    ],
    ids=lambda value: value.get("model_type") or str(value),
)
def test_a_familys_other_forms_give_the_reference_result(lab, tmp_path, config, parallel):
    train = {"activation_checkpointing": True}
    lab.assert_reference(lab.train(model=stored(tmp_path, config), parallel=parallel, train=train))


@pytest.mark.steps(2)
def test_gemma_4s_files_may_hold_keys_for_layers_that_use_anothers(lab, tmp_path):
    """As the published ones do."""
    model, file = stored(tmp_path, tiny("gemma4")), tmp_path / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    (keys,) = (key for key in tensors if "language_model.layers.0.self_attn.k_proj" in key)
    tensors[keys.replace(".0.", ".2.")] = tensors[keys].clone()
    save_file(tensors, file, {"format": "pt"})
    exported = load_file(f"{lab.train(model=model, train=TWO_PASSES).job.output}/model.safetensors")
    assert exported.keys() == tensors.keys()
    same = {key for key in tensors if exported[key].equal(tensors[key])}
    assert {key for key in tensors if "vision" in key or "layer_scalar" in key} < same
    assert keys not in same


def _pausing_unsplit(request, emit):
    with mock.patch.object(Blueprint, "family", None):
        return pausing(request, emit, after=2)


@pytest.mark.exhaustive
@pytest.mark.steps(4)
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "gpt_oss", "deepseek_v3"])
def test_a_checkpoint_from_before_a_family_was_listed_opens_split(lab, files_of, family):
    whole = lab.train(_pausing_unsplit, model=files_of(family))
    split = lab.resume(whole, model=files_of(family), parallel={"tensor": 2})
    assert split.from_step == 2
    expected = lab.reference(split.job).model.state_dict()
    torch.testing.assert_close(split.model().state_dict(), expected, rtol=1e-4, atol=1e-4)
