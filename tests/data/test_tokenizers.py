import json
from dataclasses import replace
from pydoc_data.topics import topics

import numpy as np
import pytest
import tokenizers
import transformers

from skerry.spec.sections import ModelSpec
from skerry_worker.corpus.files.data_file import Reading
from skerry_worker.corpus.tokens.encoder import Encoder
from skerry_worker.corpus.tokens.tokenizer import load_tokenizer
from skerry_worker.corpus.tokens.words import ID_MASK, NO_TARGET, STARTS
from skerry_worker.errors import InputError
from tests.data.sources import files_of

SMOL = {"name": "HuggingFaceTB/SmolLM2-135M", "tokenizer": None}
PROSE = topics["specialnames"]


def llama_style(template="<s> $A"):
    """Marks the start of a text with a space, and has tokens that span words."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    backend.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=250, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
    )
    backend.train_from_iterator(PROSE[:5000].splitlines(keepends=True), trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    backend.enable_truncation(16)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>"
    )


def test_the_byte_tokenizer_is_utf8_and_survives_an_export(tmp_path):
    load_tokenizer(ModelSpec(), "").save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    text = "".join(map(chr, range(0x900))) + " . 日本 🙂"
    assert tokenizer.encode(text) == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text
    assert (len(tokenizer), tokenizer.eos_token_id) == (257, 256)


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize("text", ["the class", "<s>the class</s>"])
def test_a_document_gets_one_start_and_one_end_which_is_learned_though_it_pads(
    load, write, tmp_path, template, text
):
    tokenizer = llama_style(template)
    tokenizer.save_pretrained(tmp_path / "model")
    body = tokenizer.encode("the class", add_special_tokens=False)
    model = {"name": str(tmp_path / "model")}
    dataset, samples = load(write("a.jsonl", [{"text": text}]), model=model, seq_len=16)
    ids, _, labels = samples.train(0, 1)[:, 0].tolist()
    assert ids[: dataset.tokens] == [1, *body, 2]
    assert [label for label in labels if label != -100] == [*body, 2]


@pytest.mark.parametrize("make", [llama_style, lambda: load_tokenizer(ModelSpec(**SMOL), "")])
def test_a_long_text_streams_in_pieces_yet_gives_the_tokens_of_the_whole(make, write, monkeypatch):
    monkeypatch.setattr("skerry_worker.corpus.tokens.cuts.PIECE_CHARACTERS", 500)
    monkeypatch.setattr("skerry_worker.corpus.files.contents.BLOCK_BYTES", 1700)
    monkeypatch.setattr("skerry_worker.corpus.tokens.encoder.BATCH_CHARACTERS", 4000)
    tokenizer = make()
    text = PROSE[:20_000] + "1" * 3000 + " " * 2000 + "日本語。\n" * 500 + PROSE[20_000:30_000]
    text = text.strip() + "\n"
    whole = [*tokenizer.encode(text, verbose=False), tokenizer.eos_token_id]
    reading = Reading(replace(files_of(write("a.txt", text))[0], normalize=False))
    blocks = Encoder(tokenizer, len(tokenizer)).encode([reading])
    first = next(blocks)
    assert reading.done < len(text) / 2, "the text was read before any of it was encoded"
    words = np.concatenate([block.words for block in [first, *blocks]])
    assert np.flatnonzero(words & STARTS).tolist() == [0]
    assert (words & ID_MASK).tolist() == whole


def test_a_model_without_a_tokenizer_takes_whole_samples_and_nothing_else(load, write, tmp_path):
    write("model/config.json", '{"model_type": "llama"}')
    model = {"name": str(tmp_path / "model")}
    dataset, _ = load(write("a.jsonl", [{"input_ids": [1] * 8}]), model=model, vocab_size=2)
    assert dataset.samples == 1
    for row in [{"text": "a"}, {"input_ids": [1]}]:
        with pytest.raises(InputError, match=r"line 1: .*Set model\.tokenizer"):
            load(write("a.jsonl", [row]), model=model)


def test_an_end_of_text_token_outside_the_vocabulary_is_refused(load, write):
    with pytest.raises(InputError, match=r"end-of-text token, 256, is outside .* of 256"):
        load(write("a.txt", "a"), vocab_size=256)


@pytest.mark.parametrize(
    ("file", "cause"), [("notes.txt", "holds no tokenizer"), ("tokenizer.json", "does not load")]
)
def test_a_bad_tokenizer_folder_names_its_field(write, tmp_path, file, cause):
    write(f"folder/{file}", "{")
    with pytest.raises(InputError, match=f"^model.tokenizer: .*{cause}"):
        load_tokenizer(ModelSpec(tokenizer=str(tmp_path / "folder")), "")


@pytest.mark.parametrize("make", [llama_style, lambda: load_tokenizer(ModelSpec(**SMOL), "")])
def test_wherever_a_prompt_ends_it_has_the_tokens_that_it_gets_at_inference(make, write):
    tokenizer, text = make(), "the class of an object\n\n  is the special method"
    rows = [{"prompt": text[:at], "completion": text[at:]} for at in range(1, len(text))]
    prompts = [tokenizer.encode(row["prompt"]) for row in rows]
    whole = tokenizer.encode(text)
    [block] = Encoder(tokenizer, len(tokenizer)).encode(
        [Reading(*files_of(write("a.jsonl", rows)))]
    )
    examples = np.split(block.words, np.flatnonzero(block.words & STARTS)[1:])
    for prompt, words in zip(prompts, examples, strict=True):
        ids = (words & ID_MASK).tolist()
        assert (words[words & NO_TARGET != 0] & ID_MASK).tolist() == prompt
        spelt = "".join(tokenizer.convert_ids_to_tokens(ids[:-1]))
        assert spelt == "".join(tokenizer.convert_ids_to_tokens(whole))
        assert ids[:-1] == whole or whole[: len(prompt)] != prompt


@pytest.mark.parametrize("named", [False, True], ids=["new", "named"])
def test_a_tokenizer_that_the_export_would_load_otherwise_is_refused(load, write, tmp_path, named):
    llama_style().save_pretrained(tmp_path / "tokenizer")

    def beside(model_type):
        config = {"model_type": model_type}
        write("model/config.json", json.dumps(config))
        model = {"name": str(tmp_path / "model")} if named else {"config": config}
        model["tokenizer"] = str(tmp_path / "tokenizer")
        return load(write("a.txt", "the class"), model=model)[0]

    assert beside("llama").documents == 1
    with pytest.raises(InputError, match=r"^model\.tokenizer: beside a qwen2 model"):
        beside("qwen2")


def test_bytes_suit_a_family_that_composes_accents_only_if_the_job_does_too(load, tokens, write):
    source, model = write("a.txt", "cafe\u0301"), {"config": {"model_type": "qwen2"}}
    assert tokens(source, model=model) == [*"caf\xe9\n".encode(), 256]
    with pytest.raises(InputError, match=r"^model\.tokenizer: beside a qwen2 model"):
        load(source, model=model, normalize=False)
