"""First weights come a piece at a time, and are what transformers would load."""

import json
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from skerry_worker.errors import InputError
from skerry_worker.runtime.models import weights as weights_module
from skerry_worker.runtime.models.loading import load_lazily, load_whole
from skerry_worker.runtime.models.tensor_files import Stored
from skerry_worker.runtime.models.weights import DrawnWeights, first_weights
from tests.runtime.models import SIZES, tiny
from tests.runtime.test_export import STILL, assert_same, read, rewrite, tensors
from tests.runtime.test_model_files import blueprint_of, probe
from tests.runtime.test_models import OTHERS, saved

MIXTURE = {"model_type": "qwen3_moe", **SIZES, "moe_intermediate_size": 12, "num_experts": 11}
MIXTURE |= {"num_experts_per_tok": 2}
GATE_UP = "model.layers.1.mlp.experts.gate_up_proj"


def test_a_rank_reads_only_its_own_experts(tmp_path):
    source = first_weights(blueprint_of(saved(tmp_path, MIXTURE)), seed=0)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert_same({name: source.whole(name) for name in expected}, dict(expected))
    with mock.patch.object(Stored, "read", autospec=True, side_effect=Stored.read) as reads:
        assert_same(source.part(GATE_UP, (slice(9, 11),)), expected[GATE_UP][9:])
    assert [call.args[0].key.split(".")[5] for call in reads.mock_calls] == ["9", "9", "10", "10"]


def test_an_expert_that_the_files_lack_is_named(tmp_path):
    model = saved(tmp_path, MIXTURE)
    rewrite(tmp_path, lambda stored: {k: v for k, v in stored.items() if ".3.up_" not in k})
    with pytest.raises(InputError, match=rf"{GATE_UP} is \[10, 24, 48\] in the model's files"):
        first_weights(blueprint_of(model), seed=0).part(GATE_UP, (slice(0, 1),))


def test_a_rank_draws_only_its_own_experts():
    drawn, sizes = DrawnWeights(blueprint_of({"config": MIXTURE}).skeleton(), seed=0), []
    whole, initialize = drawn.whole(GATE_UP), weights_module.initialize

    def counting(model, name, module):
        sizes.extend(len(p) for p in module.parameters() if p.ndim == 3)
        return initialize(model, name, module)

    with mock.patch.object(weights_module, "initialize", counting):
        assert_same(drawn.part(GATE_UP, (slice(4, 6),)), whole[4:6])
        drawn.whole("model.layers.1.mlp.gate.weight")
    assert sizes == [1] * 6
    assert len(whole[:, 0, 0].unique()) == 11
    assert whole.std().item() == pytest.approx(0.08, rel=0.05)


@pytest.mark.parametrize("kind", OTHERS)
def test_an_unlisted_family_is_read_a_tensor_at_a_time(tmp_path, kind):
    blueprint = blueprint_of(saved(tmp_path, {"model_type": kind, **OTHERS[kind]}, torch.bfloat16))
    model, source = load_lazily(blueprint, 0, torch.float32)
    assert {parameter.untyped_storage().nbytes() for parameter in model.parameters()} == {4}
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    found = {name: source.whole(name) for name, _ in model.named_parameters()}
    assert_same(found, dict(expected.named_parameters()))
    assert_same(dict(model.named_buffers()), dict(expected.named_buffers()))


def mark(folder, **quantization):
    settings = read(folder) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(settings))


def in_fp8(folder, block):
    """Returns the plain tensors that the files then mean."""
    plain, packed = tensors(folder), {}
    for key in [key for key in plain if key.endswith("_proj.weight")]:
        codes, (rows, columns) = (plain[key] * 50).to(torch.float8_e4m3fn), plain[key].shape
        scales = wide = torch.rand(()) / 50
        if block:
            scales = torch.rand(-(-rows // block[0]), -(-columns // block[1])) / 50
            wide = torch.kron(scales, torch.ones(block))[:rows, :columns]
        packed |= {key: codes, f"{key}_scale_inv": scales}
        packed[key.replace("weight", "activation_scale")] = torch.ones(())
        plain[key] = codes.float() * wide
    plain = {key: tensor.clone() for key, tensor in plain.items()}
    rewrite(folder, lambda stored: stored | packed)
    mark(folder, quant_method="fp8", weight_block_size=block)
    return plain


@pytest.mark.parametrize("block", [None, [5, 7]], ids=["by tensor", "by block"])
def test_fp8_files_give_their_plain_values(tmp_path, block):
    model = saved(tmp_path / "fp8", MIXTURE)
    saved(tmp_path, MIXTURE)
    plain = in_fp8(tmp_path / "fp8", block)
    rewrite(tmp_path, lambda _: plain)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    blueprint = blueprint_of(model)
    assert probe(model).layers == 3
    assert_same(load_whole(blueprint, 0).state_dict(), expected)
    query, index = "model.layers.0.self_attn.q_proj.weight", (slice(None), slice(9, 30))
    assert_same(first_weights(blueprint, 0).part(query, index), expected[query][index])


def test_scales_that_do_not_fit_are_refused(tmp_path):
    model = saved(tmp_path, tiny("llama"))
    in_fp8(tmp_path, [5, 7])
    mark(tmp_path, quant_method="fp8", weight_block_size=[16, 16])
    with pytest.raises(InputError, match=r"is not quantized as its config\.json says"):
        first_weights(blueprint_of(model), 0)


def test_a_quantized_model_is_exported_plain_and_whole(lab, tmp_path):
    sizes = {**SIZES, "hidden_size": 64, "intermediate_size": 32, "head_dim": 8}
    config = {"model_type": "gpt_oss", **sizes, "num_local_experts": 3, "num_experts_per_tok": 2}
    model = saved(tmp_path, config, torch.bfloat16)
    plain, settings, packed = tensors(tmp_path), read(tmp_path), {}
    for key in [key for key in plain if key.endswith("_proj")]:
        experts, inputs, outputs = plain[key].shape
        scales = torch.randint(119, 123, (experts, outputs, inputs // 32), dtype=torch.uint8)
        codes = torch.randint(256, (*scales.shape, 16), dtype=torch.uint8)
        packed |= {f"{key}_blocks": codes, f"{key}_scales": scales}
        plain[key] = convert_moe_packed_tensors(codes, scales)
    plain = {key: tensor.clone() for key, tensor in plain.items()}
    rewrite(tmp_path, lambda old: {k: v for k, v in old.items() if v.ndim < 3} | packed)
    mark(tmp_path, quant_method="mxfp4")
    run = lab.train(model=model | {"freeze": ["*.1.mlp.experts.*"]}, **STILL)
    assert_same(tensors(run.job.output), plain)
    assert read(run.job.output) == settings
