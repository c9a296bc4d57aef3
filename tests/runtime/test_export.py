"""An export is its source with new weights. The source's files and transformers are the judges."""

import json
import shutil
from contextlib import nullcontext
from dataclasses import replace
from fnmatch import fnmatch
from hashlib import sha256
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from skerry import storage
from skerry.messages.tasks import Bounds
from skerry.sdk.local import folder_files
from skerry.spec.sections import ModelSpec
from skerry_worker import tasks
from skerry_worker.corpus.tokens.tokenizer import CHATML, load_tokenizer
from skerry_worker.runtime.export import folder as export_folder
from skerry_worker.runtime.export import shards, writing
from skerry_worker.runtime.export.config import exported_config
from skerry_worker.runtime.export.files import write_files
from skerry_worker.runtime.export.folder import export
from skerry_worker.runtime.models import tensor_files
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.reference import initial_model
from skerry_worker.runtime.training.loop import start
from tests.runtime.lab import RankError, run_ranks
from tests.runtime.models import SIZES, tiny
from tests.runtime.pool import patch, tidy
from tests.runtime.small import ONE_PASS
from tests.runtime.test_models import saved
from tests.runtime.tracing import settle

STILL = {"train": {"steps": 1, "precision": "bf16", **ONE_PASS}, "optimizer": {"lr": 0}}
EXPERTS = {"moe_intermediate_size": 16, "n_routed_experts": 12, "num_experts_per_tok": 2}


def tensors(folder):
    return {k: v for file in Path(folder).glob("*.safetensors") for k, v in load_file(file).items()}


def rewrite(folder, change):
    changed = change({key: tensor.clone() for key, tensor in tensors(folder).items()})
    save_file(changed, folder / "model.safetensors", {"format": "pt"})
    return changed


def read(folder, name="config.json"):
    return json.loads(Path(folder, name).read_text())


def blueprint_of(name=None, **spec):
    return Blueprint.read(ModelSpec(name=name and str(name), **spec), "")


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_split_model_keeps_its_names_its_other_tensors_and_its_fp32_ones(lab, tmp_path):
    def older(stored):
        stored = {key.removeprefix("transformer."): value for key, value in stored.items()}
        return stored | {
            "lm_head.weight": stored["wte.weight"].clone(),
            "h.0.attn.bias": torch.ones(1, 1, 3, 3, dtype=torch.bool).tril(),
            "h.1.mlp.c_fc.weight": torch.randn(40, 50),
            "ln_f.bias": torch.randn(40),
            "value_head.weight": torch.randn(3, dtype=torch.float64),
        }

    model = saved(tmp_path, tiny("gpt2"), torch.bfloat16)
    source = rewrite(tmp_path, older)
    run = lab.train(model=model, parallel={"tensor": 2, "pipeline": 2, "data": 2}, **STILL)
    assert_same(tensors(run.job.output), source)
    assert read(run.job.output) == read(tmp_path)


def test_a_multimodal_model_keeps_its_tower_and_its_experts_layout(lab, tmp_path):
    text = {**SIZES, "vocab_size": 257, "head_dim": 32, "num_experts": 11, "num_experts_per_tok": 2}
    text |= {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    text |= {"layer_types": ["full_attention"] * 3, "router_aux_loss_coef": 0.0}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
    config = AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    source = rewrite(tmp_path, lambda stored: stored | {"mtp.norm.weight": torch.randn(5).half()})
    run = lab.train(
        model={"name": str(tmp_path), "tokenizer": "bytes"}, train={"steps": 3, **ONE_PASS}
    )
    exported = tensors(run.job.output)
    assert {k: v.shape for k, v in exported.items()} == {k: v.shape for k, v in source.items()}
    same = {key for key in source if torch.equal(source[key], exported[key])}
    assert {key for key in source if "visual" in key or "mtp" in key} <= same
    assert not any("self_attn" in key for key in same)
    assert read(run.job.output) == read(tmp_path)
    trained = AutoModelForImageTextToText.from_pretrained(run.job.output)
    expected = lab.reference(run.job).model.model.state_dict()
    found = trained.model.language_model.state_dict()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_router_stays_fp32_and_exact_in_a_bf16_job(lab, tmp_path):
    config = {"model_type": "glm4_moe", **SIZES, **EXPERTS, "head_dim": 8}
    model, source = saved(tmp_path, config), tensors(tmp_path)
    run = lab.train(
        model=model, parallel={"data": 3}, blocks=[2, 1], distopt={"shard": "all"}, **STILL
    )
    expected = {k: v if ".mlp.gate." in k else v.bfloat16() for k, v in source.items()}
    assert_same(tensors(run.job.output), expected)
    assert read(run.job.output) == read(tmp_path) | {"dtype": "bfloat16"}


def test_a_new_models_frozen_weights_and_buffers_are_exported_as_drawn(lab):
    frozen = ["*.1.mlp.experts.down_proj", "*.2.self_attn.*", "lm_head.*"]
    model = {"config": tiny("glm4_moe"), "freeze": frozen}
    layout = {
        "parallel": {"pipeline": 2, "data": 2, "expert": 2},
        "distopt": {"shard_params": True},
    }
    run = lab.train(model=model, train={"steps": 2}, **layout)
    lab.assert_reference(run)
    first, found = initial_model(run.job.spec, lab.storage).state_dict(), run.model().state_dict()
    same = {name for name in first if torch.equal(first[name], found[name])}
    assert same == {n for n in first if any(fnmatch(n, p) for p in (*frozen, "*_correction_bias"))}


@tidy
def _in_small_files(request, emit):
    patch(writing, "LARGEST_FILE", 20_000)
    patch(tensor_files, "CHUNK_BYTES", 7)
    patch(shards, "REPORT_S", 0)
    return tasks.run(request, emit)


def test_layers_that_are_cut_off_and_an_earlier_export_are_left_out(lab, tmp_path):
    model = saved(tmp_path, tiny("llama"), torch.bfloat16) | {"config": {"num_hidden_layers": 2}}
    source = rewrite(tmp_path, lambda stored: stored | {"mtp.weight": torch.randn(9).bfloat16()})
    job = lab.job(model=model, parallel={"data": 2}, **STILL)
    output = Path(job.output)
    stale = ["chat_template.jinja", "model.safetensors", "vocab.json", ".draft-x/new"]
    for name in [*stale, "profile/step-1.json.gz"]:
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        (output / name).write_text("earlier")
    run_ranks(job, _in_small_files, pool=lab.pool)
    assert_same(tensors(output), {k: v for k, v in source.items() if ".2." not in k})
    assert (
        read(output, "model.safetensors.index.json")["weight_map"].keys() == tensors(output).keys()
    )
    assert not any((output / name).exists() for name in stale)
    assert (output / "profile/step-1.json.gz").exists()

    with pytest.raises(RankError, match="the export would overwrite it"):
        run_ranks(replace(job, output=str(tmp_path)), tasks.run)
    assert_same(tensors(tmp_path), source)


@tidy
def _with_a_full_disk_at_first(request, emit):
    loop = start(request, emit)
    loop.step(1)
    full = mock.patch.object(storage, "publish", lambda _: nullcontext(Path("/dev/full")))
    is_a_writer = loop.mesh.pipeline.index == 1
    with full if is_a_writer else nullcontext(), pytest.raises(OSError, match="No space left"):
        export(loop.trainer, loop.blueprint, request.output)
    unsaved = Exception("No space left on device (os error 28)")  # a tokenizer's temporary file
    full = mock.patch.object(export_folder, "write_files", side_effect=unsaved)
    with full, pytest.raises(storage.StorageError, match="No space left"):
        export(loop.trainer, loop.blueprint, request.output)
    assert not Path(request.output, "config.json").exists()
    export(loop.trainer, loop.blueprint, request.output)
    settle(loop)


def test_a_full_disk_fails_every_rank_alike_and_they_can_export_again(lab, tmp_path):
    model = saved(tmp_path, tiny("qwen2", intermediate_size=500), torch.bfloat16)
    layout = {"tensor": 2, "pipeline": 2}
    run = lab.train(_with_a_full_disk_at_first, model=model, parallel=layout, **STILL)
    assert_same(tensors(run.job.output), tensors(tmp_path))


LINEAR = {"rope_type": "linear", "factor": 4.0}


@pytest.mark.parametrize(
    ("overrides", "changes"),
    [
        (None, {}),
        ({"use_cache": True, "rms_norm_eps": 0.5}, {"use_cache": True, "rms_norm_eps": 0.5}),
        ({"rope_theta": 7.0}, {"rope_theta": 7.0, "rope_scaling": None}),
        ({"rope_scaling": LINEAR}, {"rope_scaling": LINEAR}),
    ],
)
def test_a_config_is_as_its_source_wrote_it_plus_the_overrides(tmp_path, overrides, changes):
    source = tiny("llama", rope_theta=123.0, architectures=["Mine"], note={"a": [1]})
    source |= {"torch_dtype": "float16", "transformers_version": "4.40.0"}
    (tmp_path / "config.json").write_text(json.dumps(source))
    found = exported_config(blueprint_of(tmp_path, config=overrides), "Stock", torch.bfloat16)
    if changes:
        found.pop("rope_parameters", None)
    assert found == source | changes | {"torch_dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("llama", {"rope_theta": 5e5, "rope_scaling": LINEAR}),
        ("phi", {"rope_theta": 77.0, "partial_rotary_factor": 0.25}),
        ("gpt_neox", {"rotary_emb_base": 77.0, "rotary_pct": 0.5}),
        ("gemma3_text", {"rope_theta": 77.0, "rope_local_base_freq": 55.0, "rope_scaling": LINEAR}),
    ],
)
def test_a_new_config_also_has_the_names_that_transformers_4_reads(family, rope):
    blueprint = blueprint_of(config=tiny(family, **rope))
    found = exported_config(blueprint, "Stock", torch.float32)
    assert rope.items() <= found.items()
    assert (found["torch_dtype"], found["architectures"]) == ("float32", ["Stock"])
    assert AutoConfig.for_model(**found).rope_parameters == blueprint.config.rope_parameters


@pytest.fixture
def source(tmp_path):
    """A model's folder without real weights, with a tokenizer that has a few special tokens."""
    folder = tmp_path / "source"
    tokenizer = load_tokenizer(ModelSpec(tokenizer="bytes"), "")
    tokenizer.add_tokens(["<|im_end|>", "<|user|>", "<|tool|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(tiny("llama", vocab_size=260, eos_token_id=256)))
    (folder / "model.safetensors").touch()
    return folder


def files_of(source, *args, **spec):
    shutil.rmtree(output := source.with_name("output"), ignore_errors=True)
    output.mkdir()
    write_files(blueprint_of(*args, **spec), output)
    return output


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_other_files_are_copied_but_no_weights_code_or_links_out(source, tmp_path):
    kept = ["LICENSE", "README.md", "NOTICE.txt", "preprocessor_config.json"]
    left = ["pytorch_model.bin", "pytorch_model.bin.index.json", "model.gguf", "modeling.py"]
    left += ["consolidated.safetensors", "training_args.bin", "trainer_state.json", ".token.json"]
    for name in kept + left:
        (source / name).write_text('{"as":  "written"}')
    (source / "generation_config.json").write_text('{"eos_token_id":256,"top_k":3}')
    (tmp_path / "private").write_text("private")
    (source / "notes.txt").symlink_to(tmp_path / "private")
    kept += ["generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    assert contents(files_of(source, source)) == {n: (source / n).read_bytes() for n in kept}

    for name in ("tokenizer.json", "generation_config.json"):
        (source / name).symlink_to((source / name).rename(tmp_path / name))
    output = files_of(source, source)
    assert AutoTokenizer.from_pretrained(output).encode("a<|user|>") == [97, 258]
    assert read(output, "generation_config.json") == {"eos_token_id": 256, "top_k": 3}


def test_links_that_stay_inside_the_data_roots_are_followed(source, tmp_path, monkeypatch):
    (tmp_path / "terms").write_text("terms")
    (source / "LICENSE").symlink_to(tmp_path / "terms")
    monkeypatch.setattr("skerry_worker.corpus.files.roots._bounds", Bounds([str(tmp_path)], []))
    assert contents(files_of(source, source))["LICENSE"] == b"terms"


def test_an_upload_gives_the_same_files_as_its_folder(source, tmp_path, monkeypatch):
    def store(content):
        (tmp_path / "files" / (name := sha256(content).hexdigest())).write_bytes(content)
        return name

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "files").mkdir()
    for name in ("LICENCE", "COPYING", "NOTICE", "USE_POLICY.md", "a.tiktoken", "a.model.v3"):
        (source / name).write_text(name)
    sent = {f.name: store(f.read_bytes()) for f in folder_files("model.name", source, weights=True)}
    spec = ModelSpec(name=f"upload://{store(json.dumps(sent).encode())}/")
    (output := tmp_path / "from-upload").mkdir()
    write_files(Blueprint.read(spec, str(tmp_path)), output)
    assert contents(output) == contents(files_of(source, source))
    assert contents(source).keys() - contents(output).keys() == {"config.json", "model.safetensors"}


def test_the_jobs_template_replaces_every_copy_of_the_sources(source):
    settings = read(source, "tokenizer_config.json") | {"chat_template": "old", "auto_map": {}}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    (source / "chat_template.json").write_text('{"chat_template": "old"}')
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text("old")
    output = files_of(source, source, chat_template="chatml")
    assert AutoTokenizer.from_pretrained(output).chat_template == CHATML
    del settings["auto_map"]
    assert read(output, "tokenizer_config.json") == settings | {"chat_template": CHATML}
    assert read(output, "chat_template.json") == {"chat_template": CHATML}


NEXT_ROLE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@pytest.mark.parametrize(
    ("template", "ends"),
    [("chatml", [256, 257]), (NEXT_ROLE, [256, 258, 259])],
    ids=["end", "role"],
)
def test_a_model_stops_where_its_chats_end(source, template, ends):
    output = files_of(source, source, chat_template=template)
    assert read(output, "generation_config.json")["eos_token_id"] == ends


def test_a_tokenizer_from_elsewhere_names_a_class_that_transformers_4_has(source):
    new = {"config": tiny("gpt2")}
    output = files_of(source, **new)
    assert read(output, "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
    output = files_of(source, **new, tokenizer="distilbert/distilgpt2")
    assert read(output, "tokenizer_config.json")["tokenizer_class"] == "GPT2Tokenizer"
    assert {"vocab.json", "merges.txt"} < contents(output).keys()
