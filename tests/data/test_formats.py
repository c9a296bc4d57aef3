import csv
import gzip
import io
import json
import sys

import pyarrow
import pyarrow.parquet
import pytest

from skerry_worker.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ROWS = [
    {"id": 1, "prompt": 'Say "café", twice:', "completion": " café; café"},
    {"id": 2, "prompt": "Two\nlines\tand a tab", "completion": "007"},
]
CLEAN = ['Say "café", twice:[ café; café$]', "Two\nlines\tand a tab[007$]"]
CHATML = {"config": {"model_type": "llama"}, "chat_template": "chatml"}


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def table(rows, names=None, **dialect):
    writer = csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect)
    writer.writerows([names or rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def parquet(rows, **options):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO(), **options)
    return file.getvalue()


FILES = {
    "a.jsonl": jsonl(ROWS),
    "array.json": json.dumps(ROWS, indent=2),
    "lines.json": jsonl(ROWS),
    "array.jsonl": json.dumps(ROWS),
    "a.csv": table(ROWS),
    "a.tsv": table(ROWS, delimiter="\t"),
    "a.parquet": parquet(ROWS),
    "a.jsonl.gz": gzip.compress(jsonl(ROWS[:1])) + gzip.compress(jsonl(ROWS[1:])),
    "a.csv.zst": zstd.compress(table(ROWS).encode()),
    "compressed.jsonl": gzip.compress(jsonl(ROWS)),
    "semicolons.csv": table(ROWS, delimiter=";"),
    "excel.csv": ("sep=;\n" + table(ROWS, delimiter=";")).replace("\n", "\r\n").encode(),
    "unicode.csv": table(ROWS, delimiter="\t").encode("utf-16"),
    "marked.csv": table(ROWS, quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "titled.csv": "Questions, second round\n,,\n" + table(ROWS) + "\n,,\n",
    "shouting.CSV": table(ROWS, ["ID", " Prompt", "COMPLETION "]).rstrip(),
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("block_bytes", [7, 2**20])
def test_every_format_gives_the_same_documents(marked, write, monkeypatch, name, block_bytes):
    monkeypatch.setattr("skerry_worker.corpus.files.contents.BLOCK_BYTES", block_bytes)
    monkeypatch.setattr("skerry_worker.corpus.files.contents.HEAD_BYTES", 16)
    assert marked(write(name, FILES[name])) == CLEAN


def test_a_title_that_is_left_out_is_warned_of(load, write):
    [warning] = load(write("a.csv", FILES["titled.csv"]), seq_len=64)[0]["warnings"]
    assert "a.csv, line 1: what stands above the header, which is on line 3" in warning


def test_a_single_column_keeps_its_commas_and_bare_tabs_keep_their_quotes(marked, write):
    assert marked(write("a.csv", 'text\none, two\n"three, four"\n')) == [
        "o[ne, two$]",
        "t[hree, four$]",
    ]
    assert marked(write("a.tsv", 'prompt\tcompletion\n"Hi" means\thello\n')) == [
        '"Hi" means[hello$]'
    ]


def test_a_source_may_say_its_format(marked, write):
    assert marked({"path": write("rows.dat", jsonl(ROWS)), "format": "jsonl"}) == CLEAN


@pytest.mark.parametrize("write_rows", [table, parquet, jsonl])
def test_a_chat_and_rows_of_ids_come_through_any_format(marked, tokens, write, write_rows):
    suffix = {table: "csv"}.get(write_rows, write_rows.__name__)
    turns = [{"role": "user", "content": "It's?"}, {"role": "assistant", "content": "Yes"}]
    chat = write(f"chat.{suffix}", write_rows([{"messages": turns}]))
    assert marked(chat, model=CHATML) == [
        "<|im_start|>user\nIt's?<|im_end|>\n<|im_start|>assistant\n[Yes<|im_end|>\n$]"
    ]
    assert tokens(write(f"ids.{suffix}", write_rows([{"input_ids": [3, 4]}]))) == [3, 4, 256]


@pytest.mark.parametrize(
    ("name", "source", "data"),
    [
        ("a.txt", {"columns": {"text": "body"}}, {}),
        ("a.txt", {}, {"columns": {"text": "body"}}),
        ("a.parquet", {"encoding": "cp1251"}, {}),
    ],
)
def test_a_setting_that_no_file_would_use_is_refused(load, write, name, source, data):
    with pytest.raises(InputError, match="Remove the s"):
        load({"path": write(name, "words"), **source}, **data)


EACH_FORMAT = pytest.mark.parametrize(
    ("name", "write_rows"), [("a.csv", table), ("a.parquet", parquet), ("a.jsonl", jsonl)]
)


@EACH_FORMAT
def test_filled_cells_decide_a_rows_shape_but_a_prompt_never_becomes_text(
    marked, write, name, write_rows
):
    blank = dict.fromkeys(["prompt", "instruction", "response", "text"])
    rows = [
        {"prompt": "q", "response": "a"},
        {"text": "words"},
        {"instruction": "i", "response": "b"},
        {"prompt": "unanswered", "response": "", "text": "unanswered"},
    ]
    found = marked(write(name, write_rows([blank | row for row in rows])))
    assert found == ["q[a$]", "### Instruction:\ni\n\n### Response:\n[b$]", "w[ords$]"]


@EACH_FORMAT
def test_a_prompt_and_completion_of_messages_are_a_chat(marked, write, name, write_rows):
    row = {
        "prompt": [{"role": "user", "content": "q"}],
        "completion": [{"role": "assistant", "content": "a"}],
    }
    [found] = marked(write(name, write_rows([row])), model=CHATML)
    assert found.endswith("q<|im_end|>\n<|im_start|>assistant\n[a<|im_end|>\n$]")


def test_other_json_in_a_cell_is_text(marked, write):
    row = {"prompt": "q", "completion": '[{"value": 3}]'}
    assert marked(write("a.csv", table([row]))) == ['q[[{"value": 3}]$]']


@EACH_FORMAT
def test_a_part_of_the_prompt_is_passed_over_only_if_the_spec_says_so(
    load, write, name, write_rows
):
    rows = [{"System": system, "prompt": "q", "completion": "a"} for system in ("", "Be brief.")]
    source = write(name, write_rows(rows))
    with pytest.raises(InputError, match="'System' is not read in such a row"):
        load(source)
    [warning] = load(source, columns={"prompt": "prompt"})[0]["warnings"]
    assert "'System' is not read" in warning and "first of" not in warning
