from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from skerry_worker.data import formats
from skerry_worker.data.samples import Samples
from skerry_worker.errors import InputError
from skerry_worker.storage import remove
from tests.data.test_tokenizers import llama_style


def stored(storage):
    return sorted(path.name for path in Path(storage).glob("tokens/*/*"))


def test_the_same_content_is_tokenized_once_under_any_name(load, write, upload, monkeypatch):
    first, _ = load(write("a.txt", "the same words"))
    monkeypatch.delattr("skerry_worker.data.prepare.load_tokenizer")
    again, _ = load(f"upload://{upload(b'the same words')}/b.txt")
    assert again == first


def test_an_edited_file_gives_fresh_tokens(tokens, write):
    assert tokens(write("a.txt", "one")) == [*b"one\n", 256]
    assert tokens(write("a.txt", "two")) == [*b"two\n", 256]


def test_another_tokenizer_even_in_the_same_folder_gives_fresh_tokens(tokens, write, tmp_path):
    source, folder = write("a.txt", "the class"), tmp_path / "tokenizer"
    results = [tokens(source)]
    for template in ["<s> $A", "$A"]:
        llama_style(template).save_pretrained(folder)
        results.append(tokens(source, model={"name": str(folder)}))
    assert results[0] != results[1] == [1, *results[2]]


def test_other_settings_are_not_served_from_the_cache(load, write):
    source = write("a.jsonl", [{"input_ids": [300] * 8}])
    assert load(source, vocab_size=301)[0]["samples"] == 1
    assert load(source, vocab_size=301, seq_len=4)[0]["samples"] == 3
    with pytest.raises(InputError, match="token id 300"):
        load(source, vocab_size=300)


def test_a_failed_build_leaves_nothing(load, write, storage):
    with pytest.raises(InputError):
        load(write("a.jsonl", '{"text": "a"}\n{'))
    assert stored(storage) == []


def test_a_file_edited_while_it_is_read_is_not_cached(load, write, storage, monkeypatch):
    def edit_then_read(source):
        write("a.txt", "new")
        return formats.READERS[".md"](source)

    monkeypatch.setitem(formats.READERS, ".txt", edit_then_read)
    with pytest.raises(InputError, match="changed while it was read"):
        load(write("a.txt", "old"))
    assert stored(storage) == []


def test_jobs_that_build_at_once_agree(tokens, write, storage):
    text = "many words\n" * 3000
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(tokens, [write("a.txt", text)] * 4))
    assert results == [[*text.encode(), 256]] * 4
    assert stored(storage) == ["index.json", "samples.bin"]


def test_a_damaged_entry_is_reported_and_rebuilt_once_removed(load, tokens, write, storage):
    dataset, _ = load(source := write("a.txt", "words"))
    samples = Path(storage, "tokens", dataset["train_key"], "samples.bin")
    samples.write_bytes(b"cut")
    with pytest.raises(ValueError, match="is damaged"):
        Samples(dataset, storage)
    samples.unlink()
    assert tokens(source) == [*b"words\n", 256]


def test_the_cache_works_in_remote_storage(tokens, write):
    assert tokens(write("a.txt", "far"), storage="memory://cache") == [*b"far\n", 256]
    remove("memory://cache")
