import gzip
import re
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skerry_worker.corpus.files.contents import compose
from skerry_worker.errors import InputError

END = 256
TEXT = "  Café  \n\t\n日本語 🙂\u2028last \n"
JSONL = '{"text": "Café\u2028🙂"}\n{"input_ids": [1, 2]}\n'
CLEAN = {
    "a.txt": (TEXT, [*TEXT.encode(), END]),
    "a.JSONL": (JSONL, [*"Café\u2028🙂".encode(), END, 1, 2, END]),
}
SAVED = {
    "clean": str.encode,
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16 with a mark": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian utf-16": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "two marks": lambda text: f"\ufeff{text}".encode("utf-8-sig"),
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
    monkeypatch.setattr("skerry_worker.corpus.files.contents.BLOCK_BYTES", block_bytes)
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
        (b'{"text": "\xcf\xf0\xe8\xe2\xe5\xf2"}', "give its source the encoding"),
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
    monkeypatch.setattr("skerry_worker.corpus.files.contents.MAX_LINE_CHARACTERS", 100_000)
    monkeypatch.setattr("skerry_worker.corpus.files.contents.BLOCK_BYTES", 10_000)
    with pytest.raises(InputError, match="line 2: the line is longer than 100,000"):
        load(write("a.jsonl", [{"text": "a"}, {"text": "a" * 200_000}]))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.xlsx", b"PK", "Save the sheet as CSV"),
        ("a.tar.gz", b"", "archives are not read"),
        ("corpus", b"words", "Give its source a format"),
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary data"),
        ("a.txt", "Café\n".encode() + "Café\n".encode("cp1252"), "line 2: .* not UTF-8 text"),
        ("a.txt", "a\nCafé\n".encode("utf-16-le"), "line 2: .* encoding: utf-16-le"),
        ("a.txt", "Café\n".encode("utf-32"), "line 1: .* Save the file as UTF-8"),
        ("a.txt", "a\r\nb\r\n🙂".encode("utf-16")[:-2], "line 3: .* not utf-16le text. Its byte"),
        ("a.txt", b"\xef\xbb\xbfa\nCaf\xe9\n", "line 2: .* Its byte-order mark"),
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


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "“Spaß” für 5 €"),
        ("iso8859-2", "Źdźbło żyta"),
        ("cp1250", "Příliš žluťoučký"),
        ("latin5", "Muğla"),
        ("cp1251", "Привет"),
        ("cp437", "Größe ½"),
        ("mac_roman", "déjà"),
        ("shift_jis", "日本語です"),
    ],
)
def test_another_encoding_is_refused_by_line_until_it_is_named(tokens, write, encoding, text):
    path = write("a.txt", f"Plain\r\n\r\n{text}\r\n".encode(encoding))
    with pytest.raises(InputError, match=r"a\.txt, line 3: .* not UTF-8 .* encoding: cp1252"):
        tokens(path)
    assert tokens({"path": path, "encoding": encoding}) == [*f"Plain\n\n{text}\n".encode(), END]


@pytest.mark.parametrize(
    ("saved", "named"),
    [
        ("utf-8-sig", "cp1251"),
        ("utf-16", "cp1251"),
        *((f"utf-{n}",) * 2 for n in ("16-be", "32-le")),
    ],
)
def test_a_mark_goes_before_the_encoding_which_serves_without_one(tokens, write, saved, named):
    source = {"path": write("a.txt", "Ёж\n".encode(saved)), "encoding": named}
    assert tokens(source) == [*"Ёж\n".encode(), END]


@pytest.mark.parametrize(("named", "line"), [("cp1252", 2), ("utf-16", 1)])
def test_bytes_that_the_named_encoding_lacks_are_refused(load, write, named, line):
    with pytest.raises(InputError, match=f"line {line}: the file is not {named} text"):
        load({"path": write("a.txt", b"a\n\x81\n"), "encoding": named})


def test_a_wrong_byte_in_a_later_part_has_its_line_in_the_whole_file(load, write, monkeypatch):
    monkeypatch.setattr("skerry_worker.corpus.formats.parts.PART_BYTES", 100)
    with pytest.raises(InputError, match="line 41: the file is not UTF-8"):
        load(write("a.jsonl", b'{"text": "fine"}\n' * 40 + b'{"text": "caf\xe9"}\n'))


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("a.md", "break  \n \n\tcode\t\n end ", "break  \n \n\tcode\t\n end \n"),
        ("a.csv", "id,text\n1,  both  \n", "  both  "),
        ("a.csv", 'id,text\n1," a \n b "\n', " a \n b "),
        ("a.tsv", "text\tid\n a \t1\n", " a "),
        ("a.jsonl", [{"text": " a  \n b "}], " a  \n b "),
    ],
)
def test_text_keeps_its_spaces(tokens, write, name, content, text):
    assert tokens(write(name, content)) == [*text.encode(), END]


@pytest.mark.parametrize("block_bytes", [5, 2**16])
def test_accents_are_composed_and_counted_unless_the_spec_says_not(
    load, tokens, write, monkeypatch, block_bytes
):
    monkeypatch.setattr("skerry_worker.corpus.files.contents.BLOCK_BYTES", block_bytes)
    text = "plain\n" * 200 + "Cafe\u0301 \ufa10 \u212b\n" * 9
    sources = [write("a.txt", text), write("b.jsonl", [{"text": "n\u0303"}, {"text": "\u2126"}])]
    composed = text.replace("e\u0301", "é")
    assert tokens(sources) == [*composed.encode(), END, *"ñ".encode(), END, *"\u2126".encode(), END]
    dataset, _ = load(sources)
    [warning] = dataset.warnings
    assert dataset.normalized == 2 and "a.txt, line 201: accents are composed" in warning
    assert tokens(sources[0], normalize=False) == [*text.encode(), END]
    assert load(sources, normalize=False)[0]["normalized"] == 0


@settings(derandomize=True, deadline=None)
@given(st.text("ae \u0301\u0323\u1100\u1161\ufa10\u212b\u2000\u0958", max_size=12))
def test_composing_keeps_the_meaning_and_replaces_no_character_that_stands_alone(text):
    composed = compose(text)
    assert unicodedata.normalize("NFD", composed) == unicodedata.normalize("NFD", text)
    assert all(composed.count(each) == text.count(each) for each in " \ufa10\u212b\u2000\u0958")
    assert "e\u0301" not in composed and "\u1100\u1161" not in composed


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
    [warning] = dataset.warnings
    assert re.search(said, warning) and dataset.documents and not dataset.empty


def test_a_file_that_expands_too_far_is_refused_before_it_is_tokenized(load, write, monkeypatch):
    monkeypatch.delattr("skerry_worker.corpus.tokens.encoder.Encoder._tokenize_batch")
    with pytest.raises(InputError, match="expands to more than 500 times its size"):
        load(write("a.txt.gz", gzip.compress(b"a " * 2**20) * 1000))


def test_empty_documents_are_left_out_but_some_text_is_needed(load, tokens, write):
    empty = [write("a.txt", "\n"), write("b.jsonl", [{"text": ""}, {"input_ids": []}])]
    assert tokens([*empty, write("c.txt", "c")]) == [*b"c\n", END]
    with pytest.raises(
        InputError, match=r"data\.train: there is nothing to learn from in .*a\.txt"
    ):
        load(empty)
