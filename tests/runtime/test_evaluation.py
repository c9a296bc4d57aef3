"""Named held-out losses, and samples, judged by stock transformers on the exported model."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from skerry import SpecError
from skerry_worker import tasks
from skerry_worker.corpus.samples.prompts import encode_prompts
from skerry_worker.corpus.samples.reader import Samples
from skerry_worker.corpus.tokens.tokenizer import load_tokenizer
from skerry_worker.errors import InputError
from skerry_worker.runtime import reference
from tests.runtime.models import FAMILIES, SIZES, tiny
from tests.runtime.small import shallow
from tests.runtime.test_checkpoints import assert_same_bits, pause
from tests.runtime.test_rare import rare

PROMPTS = ["t", "gull and the", "the north isle of é", "rock rock"]
SAMPLING = {"steps": 3, "sample_prompts": PROMPTS, "sample_tokens": 7}
exhaustive = pytest.mark.exhaustive


def lively(family):
    """Its weights are so large that a continuation does not just repeat one token."""
    config = tiny(family) if family in FAMILIES else {"model_type": family, **SIZES}
    return {"config": config | {"initializer_range": 0.3}}


def assert_stock_samples(run):
    spec, model = run.job.spec, run.model().eval()
    tokenizer, expected = AutoTokenizer.from_pretrained(run.job.output), []
    for prompt in spec.train.sample_prompts:
        ids = torch.tensor([tokenizer.encode(prompt)])
        most = min(spec.train.sample_tokens, spec.data.seq_len - ids.shape[1])
        mask = torch.ones_like(ids)
        whole = model.generate(ids, attention_mask=mask, max_new_tokens=most, do_sample=False)[0]
        expected.append((prompt, tokenizer.decode(whole[ids.shape[1] :], skip_special_tokens=True)))
    found = [(e.prompt, e.text) for e in run.of("sample") if e.step == run.job.dataset.steps]
    assert found == expected
    return [text for _, text in found]


@pytest.mark.parametrize(
    ("family", "sections"),
    [
        ("llama", {"parallel": {"tensor": 2, "pipeline": 2}, "lora": {"r": 3}}),
        (
            "qwen3_moe",
            {
                "parallel": {"data": 2, "sequence": 2, "expert": 2},
                "distopt": {"shard_params": True},
                "train": {"global_batch_size": 4, "device_microbatch_size": 0.5},
            },
        ),
        pytest.param("llama", rare([2, 1], distopt={"cross_block_warmup": 0}), marks=exhaustive),
        pytest.param(
            "gemma2",
            {"parallel": {"pipeline": 2}, "train": {"pipeline_schedule": "interleaved"}},
            marks=exhaustive,
        ),
        pytest.param(
            "qwen3_5_text",
            {"parallel": {"tensor": 2, "sequence": 2}, "train": {"device_microbatch_size": 0.5}},
            marks=exhaustive,
        ),
        pytest.param(
            "gpt2", {"parallel": {"data": 3}, "distopt": {"shard_params": True}}, marks=exhaustive
        ),
        pytest.param(
            "starcoder2",
            {"parallel": {"data": 2}, "distopt": {"shard_params": True}},
            marks=exhaustive,
        ),
        pytest.param("llama", {"train": {"compile": True}}, marks=exhaustive),
    ],
    ids=["tensor-pipeline-lora", "sequence-experts-sharded", *["other"] * 6],
)
def test_samples_are_stock_greedy_generation_in_any_layout(lab, family, sections):
    sections = sections | {"train": sections.get("train", {}) | SAMPLING, "model": lively(family)}
    texts = assert_stock_samples(lab.train(**sections))
    assert len(set(texts)) > 1


def test_samples_end_at_the_stop_need_no_held_out_data_change_nothing_and_come_once(lab):
    rows = [{"text": text} for text in ("ab.", "cde.")] * 40
    job = {
        "model": {"config": tiny("gpt2", resid_pdrop=0.1)},
        "data": {"train": lab.write_rows("short.jsonl", rows), "eval": None},
        "optimizer": {"lr": 1e-2},
    }
    train = {"steps": 16, "device_microbatch_size": 8}
    sampling = train | {"sample_prompts": ["a", "c"], "eval_every": 8}
    paused = pause(lab, after=9, train=sampling, checkpoint={"every": 8}, **job)
    [*_, last] = sorted(Path(paused.job.checkpoints).glob("attempt-*"))
    shutil.rmtree(last)  # so that it goes on from a step that it has sampled
    paused.events.remove(paused.of("checkpoint")[-1])
    run = lab.resume(paused, train=sampling, **job)
    assert run.from_step == 8 and not run.of("eval")
    assert [event.step for event in run.of("sample")] == [0, 0, 8, 8, 16, 16]
    assert assert_stock_samples(run) == ["b.", "de."]
    assert_same_bits(run, lab.train(train=train, **job))


def test_each_named_source_has_the_loss_that_it_would_have_alone(lab):
    def source(name, words, count):
        rows = [{"text": f"{words} {number}"} for number in range(count)]
        return lab.write_rows(f"{name}.jsonl", rows)

    sources = [
        {"path": source("code", "x = f(y) +", 19), "name": "code"},
        source("rest", "the sea and", 5),
        {"path": source("one", "gull", 1), "name": "one"},
    ]
    run = lab.train(
        model=shallow(1), parallel={"data": 2}, train={"steps": 3}, data={"eval": sources}
    )
    lab.assert_reference(run)
    dataset, model, expected = run.job.dataset, run.model().eval(), {}
    for name, part in dataset.eval_runs.items():
        with torch.no_grad():
            samples = Samples(dataset, lab.storage).eval(part.start, part.stop)
            expected[name] = float(reference.mean_losses(model, samples)["loss"])
    assert list(expected) == ["code", "one"]
    assert run.of("eval")[-1].sources == pytest.approx(expected, rel=1e-5)


ASKED = [{"role": "user", "content": "Where?"}]
CHAT = {"messages": [*ASKED, {"role": "assistant", "content": "North."}]}
CHATML = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"
LONGER = [{"role": "system", "content": "Be brief."}, *CHAT["messages"], *ASKED]


def written(lab, row, prompt, template=None, seq_len=256):
    model = {"config": tiny("llama"), "chat_template": template}
    data = {"train": lab.write_rows("taught.jsonl", [row] * 3), "eval": None, "seq_len": seq_len}
    spec = lab.spec(model=model, data=data, train={"sample_prompts": [prompt]})
    tokenizer = load_tokenizer(spec.model, lab.storage)
    samples = Samples(tasks.dataset_of(spec, lab.storage), lab.storage)
    [found] = encode_prompts(spec, tokenizer, 257, samples)
    return tokenizer.decode(found.ids), tokenizer


@pytest.mark.parametrize(
    ("row", "template", "prompt", "expected"),
    [
        (CHAT, "chatml", "Why?", CHATML),
        (CHAT, "chatml", CHATML, CHATML),
        ({"text": "A skerry."}, "chatml", "Why?", "Why?"),
        ({"prompt": "Q: Where?", "completion": " North."}, None, "Q: Why?", "Q: Why?"),
        (
            {"instruction": "Where?", "output": "North."},
            None,
            "Why?",
            "### Instruction:\nWhy?\n\n### Response:\n",
        ),
    ],
    ids=["chats", "templated already", "texts", "completions", "instructions"],
)
def test_a_text_is_asked_the_way_that_the_data_asks(lab, row, template, prompt, expected):
    assert written(lab, row, prompt, template)[0] == expected


def test_messages_go_through_the_template_and_a_prompt_that_cannot_be_asked_is_named(lab):
    text, tokenizer = written(lab, {"text": "A skerry."}, LONGER, "chatml")
    assert text == tokenizer.apply_chat_template(LONGER, tokenize=False, add_generation_prompt=True)
    with pytest.raises(InputError, match=r"prompt 1: .* no chat template"):
        written(lab, {"text": "A skerry."}, ASKED)
    with pytest.raises(InputError, match=r"prompt 1 has 8 tokens, and data\.seq_len allows 1 to 7"):
        written(lab, {"text": "A skerry."}, "8 bytes.", seq_len=8)
    with pytest.raises(SpecError, match=r"train\.sample_prompts: expected .* ends with"):
        lab.spec(train={"sample_prompts": [CHAT["messages"]]})
