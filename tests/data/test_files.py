import gzip
import re

import pytest

from skerry_worker.errors import InputError

END = 256
TEXT = "  Café\n\n日本語 🙂\u2028last\n"
JSONL = '{"text": "Café\u2028🙂"}\n{"input_ids": [1, 2]}\n'
CLEAN = {
    "a.txt": (TEXT, [*TEXT.encode(), END]),
    "a.JSONL": (JSONL, [*"Café\u2028🙂".encode(), END, 1, 2, END]),
}
SAVED = {
    "clean": str.encode,
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16 with a mark": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n  \n\n".encode(),
    "no last newline": lambda text: text[:-1].encode(),
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("block_bytes", [5, 2**16])
def test_any_way_of_saving_gives_the_clean_tokens(
    tokens, write, monkeypatch, name, how, block_bytes
):
    monkeypatch.setattr("skerry_worker.data.decoding.BLOCK_BYTES", block_bytes)
    text, expected = CLEAN[name]
    assert tokens(write(name, SAVED[how](text))) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not JSON"),
        (b"[" * 100_000, "nesting"),
        (b'{"txet": "a"}', "got the keys ['txet']"),
        (b'"text"', "expected an object"),
        (b'{"text": null}', "must be a string"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "a\0"}', "binary"),
        (b'{"input_ids": "1 2"}', "must be a list"),
        (b'{"input_ids": [1, true]}', "got True"),
        (b'{"input_ids": [1, -100]}', "got -100"),
        (b'{"input_ids": [1, 257]}', "257 is outside the model's vocabulary of 257"),
        (b'{"input_ids": [1, 2], "labels": [-100, 2]}', '"labels" masks'),
        (b'{"input_ids": [1, 0], "attention_mask": [1, 0]}', '"attention_mask" masks'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_line_is_refused_by_field_file_and_line(load, write, upload, line, cause):
    broken = upload(b'{"text": "fine"}\r\n' * 5000 + b"\r\n" + line + b"\r\n")
    with pytest.raises(
        InputError, match=rf"^data\.eval: b\.jsonl, line 5002: .*{re.escape(cause)}"
    ):
        load(write("a.txt", "fine"), eval=f"upload://{broken}/b.jsonl")


def test_a_line_past_the_limit_is_refused(load, write, monkeypatch):
    monkeypatch.setattr("skerry_worker.data.decoding.MAX_LINE_CHARACTERS", 100_000)
    with pytest.raises(InputError, match="line 2: the line is longer than 100,000"):
        load(write("a.jsonl", [{"text": "a"}, {"text": "a" * 200_000}]))


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.parquet", "a.jsonl.gz", "README"])
def test_other_formats_are_refused_by_name(load, write, name):
    with pytest.raises(InputError, match=rf"{name}: .* are not read"):
        load(write(name, "text\nplain enough\n"))


def test_binary_data_under_a_text_name_is_refused(load, write):
    with pytest.raises(InputError, match="line 1: this is not UTF-8"):
        load(write("a.txt", gzip.compress(b"words")))


def test_empty_documents_are_left_out_but_some_text_is_needed(load, tokens, write):
    empty = [write("a.txt", "\n"), write("b.jsonl", [{"text": ""}, {"input_ids": []}])]
    assert tokens([*empty, write("c.txt", "c")]) == [*b"c\n", END]
    with pytest.raises(InputError, match=r"data\.train: there is no text in .*a\.txt"):
        load(empty)
