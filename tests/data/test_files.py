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
    monkeypatch.setattr("skerry_worker.data.compression.BLOCK_BYTES", block_bytes)
    text, expected = CLEAN[name]
    assert tokens(write(name, SAVED[how](text))) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not JSON"),
        (b'{"text": "a",}', "Remove the last comma"),
        (b'{"text": "a"},', "Remove the last comma"),
        (b"[" * 100_000, "nesting"),
        (b'{"txet": "a"}', "found the columns ['txet']"),
        (b'"text"', "expected an object"),
        (b'{"text": ["a"]}', "must be a string"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        (b'{"text": "\xcf\xf0\xe8\xe2\xe5\xf2"}', "give its source an encoding"),
        (b'{"text": "a\0"}', "binary"),
        (b'{"input_ids": "1 2"}', "must be a list"),
        (b'{"input_ids": [1, true]}', "got True"),
        (b'{"input_ids": [1, -100]}', "got -100"),
        (b'{"input_ids": [1, 257]}', "257 is outside the model's vocabulary of 257"),
        (b'{"input_ids": [1, 2], "labels": [2, -100]}', "Do not shift"),
        (b'{"input_ids": [1, 0], "attention_mask": [1]}', "has 1 values for 2 ids"),
        (b'{"TEXT ": "b", "Text": "c"}', "one column"),
        (b'{"messages": [{"role": "robot", "content": "a"}]}', "has the role 'robot'"),
        (b'{"messages": ["hello"]}', "must have a role and a content"),
        (b'{"messages": [{"role": "assistant", "content": "a"}]}', "model.chat_template"),
        (b'{"role": "user", "content": "a"}', "this is one message"),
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
    monkeypatch.setattr("skerry_worker.data.compression.BLOCK_BYTES", 10_000)
    with pytest.raises(InputError, match="line 2: the line is longer than 100,000"):
        load(write("a.jsonl", [{"text": "a"}, {"text": "a" * 200_000}]))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.xlsx", b"PK", "Save the sheet as CSV"),
        ("a.tar.gz", b"", "archives are not read"),
        ("corpus", b"words", "Give its source a format"),
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary data"),
        ("a.txt", "Café\n".encode() + "Café\n".encode("cp1252"), "line 2: .* neither UTF-8 nor"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.txt.gz", gzip.compress(b"words" * 99)[:-9], "cut short"),
        ("a.parquet", b"PAR1 and no more", "not a whole Parquet file"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "line 2: the file ends before"),
        ("a.json", b'[{"text": "a"},\n\n{"text": b}]', "line 3: this is not JSON"),
        ("a.csv", b"prompt,completion\na,b\nc,d, and e\n", "line 3: the row has 3 cells"),
        ("a.csv", b'prompt,completion\na,"b\nc,d\n', "line 2: a quote in this row is not closed"),
        ("a.csv", b"question,answer\na,b\n", r"\['question', 'answer'\].*data\.columns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_says_why(load, write, name, content, cause):
    with pytest.raises(InputError, match=rf"^data\.train: .*{name}.*{cause}"):
        load(write(name, content))


def test_windows_1252_is_read_with_a_warning_and_others_once_named(load, tokens, write):
    western = write("a.txt", "Plain\n“Spaß” für 5 €\n".encode("cp1252"))
    assert tokens(western) == [*"Plain\n“Spaß” für 5 €\n".encode(), END]
    assert "a.txt, line 2: the file is not UTF-8" in load(western)[0]["warnings"][0]
    for encoding, text in {"cp1251": "Привет\n", "shift_jis": "日本語です\n"}.items():
        path = write("b.txt", text.encode(encoding))
        assert tokens({"path": path, "encoding": encoding}) == [*text.encode(), END]
        with pytest.raises(InputError, match="give its source an encoding"):
            load(path)


def test_accents_and_spaces_at_line_ends_are_normalized_unless_the_spec_says_not(tokens, write):
    source = write("a.txt", text := "Cafe\u0301  \nnoir\n")
    assert tokens(source) == [*"Café\nnoir\n".encode(), END]
    assert tokens(source, normalize=False) == [*text.encode(), END]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.txt", "a\nb\xa0c\n", "line 2: the text has a no-break space"),
        ("a.jsonl", [{"text": "b\xa0c"}] * 2, "no-break space.* the first of 2"),
        ("a.jsonl", [{"prompt": None, "completion": "yes"}], "line 1: .* empty prompt"),
    ],
)
def test_what_may_be_a_slip_is_kept_with_a_warning(load, write, name, content, said):
    dataset, _ = load(write(name, content))
    [warning] = dataset["warnings"]
    assert re.search(said, warning) and dataset["documents"] and not dataset["empty"]


def test_a_file_that_expands_too_far_is_refused_before_it_is_tokenized(load, write, monkeypatch):
    monkeypatch.delattr("skerry_worker.data.encoding.Encoder._tokenize_batch")
    with pytest.raises(InputError, match="expands to more than 500 times its size"):
        load(write("a.txt.gz", gzip.compress(b"a " * 2**20) * 1000))


def test_empty_documents_are_left_out_but_some_text_is_needed(load, tokens, write):
    empty = [write("a.txt", "\n"), write("b.jsonl", [{"text": ""}, {"input_ids": []}])]
    assert tokens([*empty, write("c.txt", "c")]) == [*b"c\n", END]
    with pytest.raises(
        InputError, match=r"data\.train: there is nothing to learn from in .*a\.txt"
    ):
        load(empty)
