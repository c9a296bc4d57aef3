"""A checkpoint, converted, is the job's model of that step. Stock transformers is the judge."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from skerry.messages.dataset import Dataset
from skerry.messages.tasks import Convert
from skerry_worker.corpus.samples.reader import Samples
from skerry_worker.errors import InputError
from skerry_worker.runtime import reference
from skerry_worker.runtime.checkpoint import reading
from skerry_worker.runtime.checkpoint.folder import Folder
from skerry_worker.runtime.export.conversion import convert
from tests.runtime.models import tiny
from tests.runtime.small import TWO_PASSES
from tests.runtime.test_export import assert_same, tensors
from tests.runtime.test_models import saved

pytestmark = pytest.mark.steps(4)
SAVING = {"checkpoint": {"every": 2}, "optimizer": {"lr": 1e-2}, "train": TWO_PASSES}
SPLIT = {"tensor": 2, "pipeline": 2}


def converted(job, step, output, checkpoints=None):
    [folder] = (f for f in Folder.all_in(checkpoints or job.checkpoints) if f.step == step)
    task = Convert(
        spec=job.spec,
        storage=job.storage,
        checkpoint=folder.uri(),
        output=str(output),
        merge=not job.spec.lora or job.spec.lora.merge,
        precision=job.plan.precision,
        model_digest=job.dataset.model_digest,
    )
    convert(task)
    return output


def loss_of(model, job, step):
    size = job.spec.train.global_batch_size
    samples = Samples(job.dataset, job.storage).train((step - 1) * size, step * size)
    with torch.no_grad():
        return reference.mean_losses(model.eval(), samples)["loss"]


def assert_is_the_export(folder, export):
    """A pipeline's export has more files for the same tensors."""

    def others(root):
        files = (f for f in Path(root).rglob("*") if f.is_file() and "safetensors" not in f.name)
        return {file.relative_to(root): file.read_bytes() for file in files}

    assert others(folder) == others(export)
    for inside in ("", "adapter", "base"):
        assert_same(tensors(folder / inside), tensors(Path(export, inside)))


def assert_steps_are_models(run, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(converted(run.job, 2, tmp_path / "2"))
    assert loss_of(model, run.job, 3) == pytest.approx(run.curve()[2], rel=1e-5)
    assert_is_the_export(converted(run.job, 4, tmp_path / "4"), run.job.output)


def test_a_step_of_a_new_model_gives_the_next_steps_loss(lab, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "CHUNK_BYTES", 1001)
    run = lab.train(**SAVING)
    assert_steps_are_models(run, tmp_path)

    file = next(Path(run.job.checkpoints).glob("*2/*.safetensors"))
    content = file.read_bytes()
    for damaged in (content[:-1] + bytes([content[-1] ^ 1]), content[:-9], content[:40], b"x" * 99):
        file.write_bytes(damaged)
        with pytest.raises(InputError, match=f"is damaged: {file.name}"):
            converted(run.job, 2, tmp_path / "damaged")
    assert not (tmp_path / "damaged/config.json").exists()


def test_so_does_one_of_a_split_model_with_a_tied_matrix(lab, tmp_path):
    model = saved(tmp_path / "source", tiny("gpt2"), torch.float32)
    (tmp_path / "source/LICENSE").write_text("Free")
    assert_steps_are_models(lab.train(model=model, parallel=SPLIT, **SAVING), tmp_path)
    assert (tmp_path / "2/LICENSE").read_text() == "Free"


def test_so_does_one_with_lora_and_new_tokens_merged_or_as_an_adapter(lab, tmp_path):
    model = saved(tmp_path / "source", tiny("llama"), torch.float32) | {"add_tokens": ["gull"]}
    run = lab.train(model=model, lora={"r": 2}, parallel={"tensor": 2}, **SAVING)
    assert_steps_are_models(run, tmp_path)

    run.job.spec.lora.merge = False
    adapter = converted(run.job, 2, tmp_path / "alone")
    assert not (adapter / "config.json").exists()
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "source")
    base.resize_token_embeddings(max(base.vocab_size, len(AutoTokenizer.from_pretrained(adapter))))
    loss = loss_of(PeftModel.from_pretrained(base, adapter), run.job, 3)
    assert loss == pytest.approx(run.curve()[2], rel=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "sections",
    [
        {"model": {"config": tiny("qwen3_moe")}, "parallel": {"data": 2, "expert": 2}},
        {"model": {"config": tiny("mixtral")}, "lora": {"r": 2}, "parallel": {"tensor": 2}},
        {"model": {"config": tiny("phi3")}, "parallel": {"tensor": 2, "sequence": 2}},
        {"model": {"config": tiny("llama"), "freeze": ["*.0.*"]}, "parallel": {"pipeline": 2}},
        {"parallel": {"data": 2}, "distopt": {"shard_params": True}},
        {
            "model": {"config": tiny("gemma2"), "add_tokens": ["gull"]},
            "lora": {},
            "parallel": SPLIT,
        },
        {"model": {"config": {"model_type": "bloom", "hidden_size": 16, "n_head": 2}}},
    ],
    ids=["experts", "lora-of-experts", "fused", "frozen", "sharded", "tied-rows", "unlisted"],
)
def test_so_do_other_layouts_and_models(lab, tmp_path, sections):
    assert_steps_are_models(lab.train(**sections, **SAVING), tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("lora", [None, {"merge": False}], ids=["whole", "adapter"])
def test_the_last_step_in_bf16_is_the_export(lab, tmp_path, lora):
    run = lab.train(lora=lora, parallel={"data": 2}, **SAVING | {"train": {"precision": "bf16"}})
    assert_is_the_export(converted(run.job, 4, tmp_path / "4"), run.job.output)


def test_a_checkpoint_of_format_1_is_a_model(lab, tmp_path):
    fixture = Path(__file__).parent / "checkpoint-format-1"
    expected = json.loads((fixture / "job.json").read_text())
    job = replace(
        lab.job(**expected["sections"]),
        dataset=Dataset.model_validate_json((fixture / "dataset.json").read_text()),
        storage=str(fixture / "storage"),
    )
    model = AutoModelForCausalLM.from_pretrained(converted(job, 4, tmp_path / "4", str(fixture)))
    assert loss_of(model, job, 5) == pytest.approx(expected["losses"][4], rel=1e-4)
