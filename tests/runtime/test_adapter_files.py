"""Adapters go out as peft reads them, and come in as peft writes them."""

import json
import re
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from skerry.messages.tasks import Bounds, Probe
from skerry_worker import tasks
from skerry_worker.corpus.files.model_folder import check_unchanged, folder_digest
from skerry_worker.errors import InputError
from skerry_worker.runtime import verification
from skerry_worker.runtime.models.blueprint import auto_class
from tests.runtime.lab import RankError, run_ranks
from tests.runtime.models import MULTIMODAL, tiny
from tests.runtime.small import TWO_PASSES
from tests.runtime.test_export import assert_same, read, tensors
from tests.runtime.test_model_files import blueprint_of
from tests.runtime.test_models import saved
from tests.runtime.test_weights import MIXTURE

pytestmark = pytest.mark.steps(3)
IDS = torch.tensor([[5, 257, 97, 258, 3]])
FAST = {"lr": 1e-2, "clip_grad_norm": 0.01}


def assert_logits(model, expected, ids=IDS):
    torch.testing.assert_close(model(ids).logits, expected(ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "layout"),
    [
        (tiny("phi"), {"parallel": {"tensor": 2, "pipeline": 2}}),
        (
            tiny("gpt2", vocab_size=260),
            {"parallel": {"data": 2}, "distopt": {"shard_params": True}},
        ),
        (MIXTURE, {"parallel": {"data": 2, "expert": 2, "tensor": 2}}),
    ],
    ids=["an output bias", "tied, with spare rows", "experts"],
)
def test_peft_gives_the_merged_models_logits_with_new_tokens(lab, tmp_path, config, layout):
    model = saved(tmp_path, config, torch.bfloat16) | {"add_tokens": ["tide", "gull"]}
    run = lab.train(model=model, lora={"r": 3}, optimizer=FAST, train=TWO_PASSES, **layout)
    adapter = Path(run.job.output, "adapter")
    assert read(adapter, "adapter_config.json")["base_model_name_or_path"] == str(tmp_path)
    assert AutoTokenizer.from_pretrained(adapter).encode("gull") == [258]
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    assert_logits(adapted, run.model())
    assert_logits(adapted, lab.reference(run.job).model.eval())
    source, exported = tensors(tmp_path), tensors(run.job.output)
    norms = [key for key in source if "norm" in key or "ln_" in key]
    assert_same({key: exported[key] for key in norms}, {key: source[key] for key in norms})


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [*MULTIMODAL, "gpt_oss", "deepseek_v3"])
def test_a_family_with_a_tower_or_buffers_keeps_them_beside_an_adapter(lab, tmp_path, family):
    new = blueprint_of({"config": tiny(family)})
    new.instantiate().save_pretrained(tmp_path)
    if family.startswith("qwen3_5"):  # whose causal class has no tower
        AutoModelForImageTextToText.from_config(new.config).save_pretrained(tmp_path)
    model = {
        "name": str(tmp_path),
        "tokenizer": "bytes",
        "add_tokens": [f"<{n}>" for n in range(5)],
    }
    run = lab.train(model=model, lora={"r": 2}, optimizer=FAST, parallel={"tensor": 2})
    source, exported = tensors(tmp_path), tensors(run.job.output)
    assert source.keys() == exported.keys()
    kept = [key for key in source if re.search("vis|modal|correction_bias|layer_scalar", key)]
    assert_same({key: exported[key] for key in kept}, {key: source[key] for key in kept})
    loader = auto_class(type(new.config))
    base = loader.from_pretrained(tmp_path)
    base.resize_token_embeddings(262)
    adapted = peft.PeftModel.from_pretrained(base, Path(run.job.output, "adapter"))
    assert_logits(adapted, loader.from_pretrained(run.job.output), IDS + 3)


def test_an_adapter_alone_replaces_an_earlier_model_but_not_its_own_source(lab, tmp_path):
    model = saved(tmp_path, tiny("llama")) | {"tokenizer": None}
    data = {"train": lab.write_rows("ids.jsonl", [{"input_ids": [*range(25)]}] * 8), "eval": None}
    job = lab.job(model=model, data=data, lora={"merge": False}, optimizer=FAST)
    saved(output := Path(job.output), tiny("llama"))
    run_ranks(job, tasks.run, pool=lab.pool)
    assert {f.name for f in output.iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
    }
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(output)
    assert_logits(adapted, lab.reference(job).model.eval(), IDS % 200)
    again = lab.job(model=model, data=data, lora={"adapter": str(output)})
    with pytest.raises(RankError, match=r"lora\.adapter: the export would overwrite it"):
        run_ranks(replace(again, output=str(output)), tasks.run)


def test_a_new_models_adapter_comes_with_its_base(lab):
    run = lab.train(
        lora={"merge": False}, parallel={"pipeline": 2}, optimizer=FAST, train=TWO_PASSES
    )
    base = AutoModelForCausalLM.from_pretrained(Path(run.job.output, "base"))
    adapted = peft.PeftModel.from_pretrained(base, run.job.output)
    assert_logits(adapted, lab.reference(run.job).model.eval(), IDS % 200)


def test_verify_tells_a_merged_model_from_its_16_bit_source(lab, tmp_path, monkeypatch):
    run = lab.train(model=saved(tmp_path, tiny("llama"), torch.bfloat16), lora={}, train=TWO_PASSES)
    job, steps, expected = run.job, run.of("step"), lab.reference(run.job)
    monkeypatch.setattr(verification.reference, "train", lambda *_: expected)  # once for both
    for folder, passes in (Path(job.output), True), (tmp_path, False):
        rows = verification.differences(job.spec, job.dataset, job.storage, steps, folder, True)
        assert all(row.difference <= row.limit for row in rows.values()) == passes


def pefts(folder, config=None, **settings):
    saved(folder / "other", config or tiny("llama"))
    base = AutoModelForCausalLM.from_pretrained(folder / "other")
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], **settings))
    adapted.save_pretrained(folder / "adapter")
    return str(folder / "adapter")


def probe(lab, tmp_path, bounds=None, **lora):
    spec = lab.spec(model=saved(tmp_path / "base", tiny("llama")), lora=lora)
    return tasks.run(Probe(spec=spec, storage=lab.storage, bounds=bounds))


@pytest.mark.parametrize(
    ("config", "settings", "fault"),
    [
        (None, {"use_dora": True}, "has use_dora: true"),
        (None, {"modules_to_save": ["norm"]}, "has modules_to_save"),
        (None, {"init_lora_weights": "pissa"}, "has init_lora_weights"),
        (None, {"trainable_token_indices": [3]}, "other tokens than those that model.add_tokens"),
        (tiny("llama", hidden_size=24), {}, "for another model"),
        (tiny("llama", num_hidden_layers=2), {}, "for another model: .*layers.2.self_attn.q_proj"),
        (tiny("llama", num_hidden_layers=4), {}, "for another model"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(lab, tmp_path, config, settings, fault):
    with pytest.raises(InputError, match=f"lora.adapter: .*{fault}"):
        probe(lab, tmp_path, adapter=pefts(tmp_path, config, **settings))


def test_an_adapters_folder_is_guarded_as_a_models_is(lab, tmp_path, monkeypatch):
    adapter = pefts(tmp_path)
    probe(lab, tmp_path, adapter=adapter, r=8)
    with pytest.raises(InputError, match=r"lora\.r: lora\.adapter sets it, to 8"):
        probe(lab, tmp_path, adapter=adapter, r=16)
    with pytest.raises(InputError, match=r"has no adapter_config\.json"):
        probe(lab, tmp_path, adapter=str(tmp_path / "base"))

    spec = lab.spec(lora={"adapter": adapter})
    digest = folder_digest(spec, "")
    pefts(tmp_path, init_lora_weights=False)
    with pytest.raises(InputError, match=r"or lora\.adapter, has changed on disk"):
        check_unchanged(spec, "", digest)

    (weights := Path(adapter, "adapter_model.safetensors")).rename(weights.with_suffix(".bin"))
    with pytest.raises(InputError, match="Only safetensors weights are loaded"):
        probe(lab, tmp_path, adapter=adapter)
    monkeypatch.setattr("skerry_worker.corpus.files.roots._bounds", None)  # to be put back
    with pytest.raises(InputError, match=r"lora\.adapter: .* outside the server's --data-root"):
        probe(lab, tmp_path, Bounds([str(tmp_path / "base")], []), adapter=adapter)


def test_an_adapter_of_another_hub_model_of_the_same_shape_is_refused(lab, tmp_path):
    file = Path(adapter := pefts(tmp_path), "adapter_config.json")
    other = {"base_model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct"}
    file.write_text(json.dumps(json.loads(file.read_text()) | other))
    spec = lab.spec(model={"name": "HuggingFaceTB/SmolLM2-135M"}, lora={"adapter": adapter})
    with pytest.raises(InputError, match=r"for another model: .*-Instruct\. Write that as"):
        tasks.run(Probe(spec=spec, storage=lab.storage))


@pytest.mark.parametrize("lora", [None, {}])
def test_frozen_weights_that_change_under_a_job_are_noticed(lab, tmp_path, lora):
    def save(seed):
        torch.manual_seed(seed)
        config = AutoConfig.for_model(**tiny("llama", vocab_size=20_000))
        AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)

    model = {"name": str(tmp_path), "freeze": ["*.0.*"] * (lora is None)}
    spec, in_full = lab.spec(model=model, lora=lora), lab.spec(model={"name": str(tmp_path)})
    save(0)
    digests = [folder_digest(each, "") for each in (spec, in_full)]
    save(0)
    check_unchanged(spec, "", digests[0])
    save(1)
    check_unchanged(in_full, "", digests[1])
    with pytest.raises(InputError, match="or a frozen weight, has changed on disk"):
        check_unchanged(spec, "", digests[0])


@pytest.mark.parametrize("is_trained", [False, True])
def test_an_adapters_matrices_in_a_tower_are_dropped_unless_they_have_learned(
    lab, tmp_path, is_trained
):
    base = AutoModelForCausalLM.from_config(AutoConfig.for_model(**tiny("gemma3", vocab_size=300)))
    base.save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=not is_trained)
    peft.get_peft_model(base, config).save_pretrained(tmp_path / "adapter")
    model, lora = {"name": str(tmp_path / "base")}, {"adapter": str(tmp_path / "adapter")}
    task = Probe(spec=lab.spec(model=model, lora=lora), storage=lab.storage)
    if is_trained:
        with pytest.raises(InputError, match=r"vision_tower.*text does not reach\. Merge it"):
            tasks.run(task)
    else:
        assert tasks.run(task).weights.trained == 3 * 8 * (48 + 60)
