"""A model's files bring no code, no pickle and no file from elsewhere."""

import json

import pytest
import torch
from safetensors.torch import load_file

from skerry.spec.sections import ModelSpec
from skerry_worker.errors import InputError
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.loading import load_whole
from tests.runtime.models import tiny
from tests.runtime.test_models import saved


@pytest.fixture
def read(tmp_path):
    """The blueprint of a saved model, after these changes to its config.json."""
    model = saved(tmp_path, tiny("llama"))

    def read(overrides=None, **stored):
        config = tmp_path / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | stored))
        return Blueprint.read(ModelSpec(**model, config=overrides), str(tmp_path))

    return read


def test_a_config_cannot_put_a_pickle_in_place_of_the_weights(read, tmp_path):
    weights = load_file(tmp_path / "model.safetensors")
    torch.save({key: value * 0 for key, value in weights.items()}, tmp_path / "adapter_model.bin")
    model = load_whole(read(transformers_weights="adapter_model.bin"), seed=0)
    assert model.model.norm.weight.equal(weights["model.norm.weight"])

    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(InputError, match="Only safetensors"):
        load_whole(read(), seed=0)


def test_a_models_own_code_and_kernels_are_passed_over(read, tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    auto_map = dict.fromkeys(["AutoConfig", "AutoModelForCausalLM"], "own.LlamaForCausalLM")
    blueprint = read(auto_map=auto_map, attn_implementation="someone/kernel")
    assert blueprint.config._attn_implementation is None
    assert "own.LlamaForCausalLM, is not run" in blueprint.warnings[0]
    assert "auto_map" not in blueprint.config.to_dict()
    assert type(load_whole(blueprint, seed=0)).__name__ == "LlamaForCausalLM"


@pytest.mark.parametrize("key", ["_attn_implementation", "transformers_weights", "auto_map"])
def test_a_spec_cannot_ask_for_them(read, key):
    with pytest.raises(InputError, match="would load code or weights") as refusal:
        read({key: "someone/kernel"})
    assert refusal.value.field == f"model.config.{key}"


@pytest.mark.parametrize("key", ["merges", "gguf_file", "init_inputs"])
def test_a_tokenizers_settings_cannot_name_a_file(read, tmp_path, key):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({key: str(tmp_path / "a.txt")}))
    with pytest.raises(InputError, match=f"names another file in {key}"):
        read()
