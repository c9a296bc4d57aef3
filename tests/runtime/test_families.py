import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from skerry_worker.runtime.models.families import FAMILIES, MULTIMODAL
from tests.runtime.models import tiny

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
    pytest.param(*case, marks=pytest.mark.steps(4) if case in QUICK else pytest.mark.exhaustive)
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


@pytest.mark.parametrize(("family", "layout", "source"), CASES)
def test_each_family_gives_the_reference_result(lab, tmp_path, family, layout, source):
    model = {"config": tiny(family)} if source == "new" else stored(tmp_path, tiny(family))
    lab.assert_reference(lab.train(model=model, parallel=LAYOUTS[layout]))


@pytest.mark.exhaustive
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
        (tiny("gpt_oss"), {"sequence": 4}),
    ],
    ids=lambda value: value.get("model_type") or str(value),
)
def test_a_familys_other_forms_give_the_reference_result(lab, tmp_path, config, parallel):
    train = {"activation_checkpointing": True}
    lab.assert_reference(lab.train(model=stored(tmp_path, config), parallel=parallel, train=train))
