"""Rows of preference data, in each dialect and each format."""

import csv
import io
import json
from types import SimpleNamespace

import pyarrow.parquet
import pytest

from skerry.spec.sections import ModelSpec
from skerry_worker.corpus.tokens.tokenizer import load_tokenizer
from skerry_worker.errors import InputError
from tests.data.templates import CALLS, QUIRKS, answer, call, result, template, user
from tests.data.test_pairs import sides
from tests.data.test_shapes import INSTRUCT, PLAIN, chat, templated

SYSTEM = {"role": "system", "content": "s"}
TEXTS = {"chosen": "yes", "rejected": "no"}
ANSWERS = {"chosen": [answer("yes")], "rejected": [answer("no")]}
WHOLE = {"chosen": chat("q", "yes"), "rejected": chat("q", "no")}
LATER = {"chosen": chat("p", "a", "q", "yes"), "rejected": chat("p", "a", "q", "no")}
HUMAN = [{"from": "human", "value": "q"}]
GPT = {key: {"from": "gpt", "value": text} for key, text in TEXTS.items()}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
HH = "\n\nHuman: p\n\nAssistant: a\n\nHuman: q\n\nAssistant:"
ASKED, EARLIER = "<user>q;<assistant>", "<user>p;<assistant>a;"


def turns(prompt):
    return [f"{prompt}[yes;$]", f"{prompt}[no;$]"]


DIALECTS = {
    "texts": ({"prompt": "q ", **TEXTS}, ["q [yes$]", "q [no$]"]),
    "messages": ({"prompt": [user()], **ANSWERS}, turns(ASKED)),
    "text answers": ({"prompt": chat("p", "a", "q"), **TEXTS}, turns(EARLIER + ASKED)),
    "text prompt": ({"prompt": "q", **ANSWERS}, turns(ASKED)),
    "whole chats": (LATER, turns(EARLIER + ASKED)),
    "UltraFeedback": ({"prompt": "q\n", **WHOLE, "messages": WHOLE["chosen"]}, turns(ASKED)),
    "first question beside": ({"prompt": "p", **LATER}, turns(EARLIER + ASKED)),
    "last question beside": ({"prompt": "q", **LATER}, turns(EARLIER + ASKED)),
    "prompt repeated": ({"prompt": [SYSTEM, user()], **WHOLE}, turns("<system>s;" + ASKED)),
    "last turn repeated": ({"prompt": chat("p", "a", "q"), **WHOLE}, turns(EARLIER + ASKED)),
    "history beside": ({"messages": chat("p", "a"), **WHOLE}, turns(EARLIER + ASKED)),
    "Capybara": ({"conversation": [{"input": "q"}], "input": "q", **WHOLE}, turns(ASKED)),
    "hh-rlhf": (
        {"chosen": f"{HH} I do", "rejected": f"{HH} I don't"},
        [f"{HH}[ I do$]", f"{HH}[ I don't$]"],
    ),
    "whole texts": (
        {"chosen": "It is blue", "rejected": "It is black", "source": "sky"},
        ["It is[ blue$]", "It is[ black$]"],
    ),
    "texts that repeat the prompt": (
        {"prompt": "It is", "chosen": "It is blue", "rejected": "It is red"},
        ["It is[ blue$]", "It is[ red$]"],
    ),
    "Orca": ({"system": "s", "question": "q", **TEXTS}, turns("<system>s;" + ASKED)),
    "no system message": ({"system": "", "prompt": "q", **TEXTS}, turns(ASKED)),
    "templated": ({"system": "s", "prompt": "<s>s q", **TEXTS}, ["<s>s q[yes$]", "<s>s q[no$]"]),
    "Alpaca": (
        {"instruction": "q", "input": "i", "history": [["p", "a"]], **TEXTS},
        turns(f"{EARLIER}<user>q\n\ni;<assistant>"),
    ),
    "ShareGPT": ({"conversations": HUMAN, "system": "s", **GPT}, turns("<system>s;" + ASKED)),
    "ShareGPT with texts": ({"conversations": HUMAN, **TEXTS}, turns(ASKED)),
    "the chosen chat beside": ({"messages": WHOLE["chosen"], **TEXTS}, turns(ASKED)),
    "one whole chat": ({"chosen": LATER["chosen"], "rejected": "no"}, turns(EARLIER + ASKED)),
    "OpenAI": (
        {
            "input": {"messages": [user()], "tools": TOOLS, "parallel_tool_calls": True},
            "preferred_output": [answer("yes")],
            "non_preferred_output": [call("f")],
        },
        [f"f;{ASKED}[yes;$]", f'f;{ASKED}[<call>f {{"x": 1}}</call>;$]'],
    ),
    "Argilla": (
        {"instruction": "q", "chosen_response": "yes", "rejected_response": "no"},
        turns(ASKED),
    ),
    "Argilla's Orca": (
        {"system": "s", "input": "q", **TEXTS, "original_chosen": "no", "rating": [1, 9]},
        turns("<system>s;" + ASKED),
    ),
    "a rejected answer with its mark": (
        {"prompt": [user()], "chosen": [answer("yes")], "rejected": [answer("no", rating=-1)]},
        turns(ASKED),
    ),
    "JSON as text": (
        {"instruction": "q", "input": '{"messages": 1}', "chosen": '{"from": 1}', "rejected": "no"},
        [f'<user>q\n\n{{"messages": 1}};<assistant>[{own};$]' for own in ('{"from": 1}', "no")],
    ),
    "ids": (
        {
            "prompt": "unread",
            **TEXTS,
            "prompt_ids": [113],
            "chosen_ids": [97],
            "rejected_ids": [98],
        },
        ["q[a]", "q[b]"],
    ),
}
MODEL = templated(template(end=";"))


@pytest.fixture
def shown(load):
    """Each side as text with its targets in brackets, and the warnings."""

    def shown(source, model=MODEL, **settings):
        dataset, samples = load(source, objective="dpo", model=model, seq_len=128, **settings)
        texts = []
        for ids, _, labels in samples.train(0, dataset.samples).reshape(3, -1, 128).swapaxes(0, 1):
            text, within = "", False
            stop = (labels != -100).nonzero()[0][-1] + 2
            for token, target in zip(ids[:stop], [False, *(labels != -100)], strict=False):
                text += "]["[int(target)] * int(target != within) + chr(min(token, 255))
                within = target
            texts.append(text.replace("\xff", "$") + "]")
        return texts, dataset.warnings

    return shown


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "parquet"])
def test_each_dialect_gives_its_prompt_and_two_answers(shown, write, tmp_path, kind):
    for number, (row, _) in enumerate(DIALECTS.values()):
        path = write(f"rows/{number:02}.{kind}", json.dumps([row]) if kind == "json" else [row])
        if kind == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path)
        elif kind == "csv":
            cells = [
                value if isinstance(value, str) else json.dumps(value) for value in row.values()
            ]
            csv.writer(table := io.StringIO()).writerows([row, cells])
            write(path, table.getvalue())
    texts, (warning,) = shown(str(tmp_path / "rows"))
    found = {name: texts[2 * at : 2 * at + 2] for at, name in enumerate(DIALECTS)}
    assert found == {name: expected for name, (_, expected) in DIALECTS.items()}
    assert "without the model's chat template" in warning and warning.endswith("first of 5.")


def test_columns_name_the_sides_and_say_whether_the_prompt_is_templated(shown, write):
    source = write("a.jsonl", [{"ask": "q", "prompt": "other", "a": "yes", "b": "no"}])
    names = {"chosen": "a", "rejected": "b"}
    assert shown(source, columns=names | {"prompt": "ask"})[0] == ["q[yes$]", "q[no$]"]
    texts, (warning,) = shown(source, columns=names | {"instruction": "ask"})
    assert texts == turns(ASKED) and "'prompt' is not read" in warning
    texts, _ = shown(source, model=None, columns=names | {"instruction": "ask"})
    assert texts[1] == "### Instruction:\nq\n\n### Response:\n[no$]"


def test_all_answers_from_the_first_that_differs_are_targets_and_no_result_is(shown, write):
    before = [user("p"), call("f"), result(), answer(), user()]
    row = {"chosen": [*before, call("g"), result(), answer("yes")], "rejected": [*before, answer()]}
    model = templated(template("{{ m.content }}" + CALLS.replace("tojson", "length"), end=";"))
    prompt = f"<user>p;<assistant><call>f 1</call>;<tool>r;<assistant>a;{ASKED}"
    assert shown(write("a.jsonl", [row]), model)[0] == [
        f"{prompt}[<call>g 1</call>;]<tool>r;<assistant>[yes;$]",
        f"{prompt}[a;$]",
    ]


def test_both_sides_are_prompted_to_reason_if_one_reasons(shown, write):
    thinks = answer("yes", reasoning_content="hm")
    rows = [
        {"prompt": [user()], "chosen": [thinks], "rejected": [answer("no")]},
        {"prompt": [user()], **ANSWERS},
        {"prompt": [user()], "chosen": [thinks, user(), answer()], "rejected": [answer("no")]},
    ]
    model = templated(QUIRKS["reasons only when told to"].replace("<end> ", ";"))
    texts, (warning,) = shown(write("a.jsonl", rows), model)
    reasoned = [f"{ASKED}[<think>hm</think>yes;$]", f"{ASKED}[no;$]"]
    assert texts == reasoned + turns(f"{ASKED}<think></think>")
    assert "line 3: the model's chat template does not write each side as one text" in warning


def test_a_row_that_makes_no_pair_is_left_out_with_its_cause(shown, write):
    rows = {
        "are the same": [
            {"prompt": "q", "chosen": "a", "rejected": "a"},
            {"chosen": chat("q", "a"), "rejected": chat("q", "a")},
            {"question": "q", "chosen": "a ", "rejected": "a"},  # once the template has trimmed
        ],
        "is empty": [
            {"prompt": "q", "chosen": "a", "rejected": None},
            {"chosen": chat("q", " "), "rejected": chat("q", "a")},
            {"chosen": chat("q"), "rejected": chat("q", "a")},
            {"chosen": f"{HH} a", "rejected": HH},
            {"prompt": [user()], "chosen": [answer(weight=0)], "rejected": [answer("b")]},
        ],
        "no prompt": [TEXTS, ANSWERS, {"prompt": "", "chosen": "A b c", "rejected": "A b d"}],
        "do not answer the same prompt": [
            {"chosen": chat("p", "a"), "rejected": chat("q", "b")},
            {"chosen": f"{HH} a", "rejected": f"{HH} a{HH} b"},
        ],
        "marks the answer as bad": [{"question": "q", **TEXTS, "valid": False}],
    }
    source = write("a.jsonl", [*(row for own in rows.values() for row in own), WHOLE])
    texts, warnings = shown(source, templated(PLAIN.replace("content", "content | trim")))
    assert texts == turns(ASKED) and len(warnings) == len(rows)
    line = 1
    for cause, own in rows.items():
        (warning,) = (each for each in warnings if cause in each)
        assert f"line {line}: " in warning
        assert warning.endswith(f"first of {len(own)}." if own[1:] else "left out.")
        line += len(own)


@pytest.mark.parametrize(
    ("row", "settings", "cause"),
    [
        ({"messages": chat("q", "a")}, {}, "needs rows with a chosen .* objective: next_token"),
        ({"prompt": "q", "chosen": "a"}, {}, "needs rows with a chosen and a rejected answer"),
        (WHOLE, {"columns": {"completion": "chosen"}}, "columns name completion, but the job's"),
        ({"task": "a b?", "chosen": "A b", "rejected": "A c"}, {}, "{instruction: task}"),
        ({"prompt": "another question", **WHOLE}, {}, "'prompt' is not read"),
        ({"prompt": "q", "context": "needed", **TEXTS}, {}, "'context' is not read"),
        ({**WHOLE, "images": ["a.png"]}, {}, "'images' is not read"),
        ({"messages": chat("q", "third"), **TEXTS}, {}, "ends with an answer that is neither"),
        ({"prompt": "q", "chosen": True, "rejected": False}, {}, "'chosen' must be a string"),
        ({"prompt_ids": [1], "chosen_ids": [-1], "rejected_ids": [2]}, {}, "must be from 0"),
        ({"prompt_ids": [1], "chosen_ids": [1], "rejected_ids": [257]}, {}, "outside the model's"),
        ({"prompt": "q", **TEXTS}, {"objective": "next_token"}, "set objective: dpo"),
        (DIALECTS["OpenAI"][0], {"objective": "next_token"}, "set objective: dpo"),
        (DIALECTS["ShareGPT"][0], {"objective": "next_token"}, "set objective: dpo"),
        (WHOLE, {"objective": "next_token", "columns": {"chosen": "chosen"}}, "such as dpo"),
    ],
)
def test_a_row_that_would_be_misread_is_refused_by_its_line(load, write, row, settings, cause):
    with pytest.raises(InputError, match=rf"a\.jsonl, line 1: .*{cause}"):
        load(write("a.jsonl", [row]), **{"objective": "dpo"} | settings)


def test_plain_text_is_refused_and_one_file_serves_both_objectives(load, write, marked, shown):
    with pytest.raises(InputError, match=r"a\.txt: this is plain text, but the job's objective"):
        load(write("a.txt", "words"), objective="dpo")
    source = write("a.jsonl", [DIALECTS["UltraFeedback"][0]])
    assert marked(source, model=MODEL, seq_len=128) == turns(ASKED)[:1]
    assert shown(source)[0] == turns(ASKED)


@pytest.mark.parametrize("kind", ["texts", "messages", "whole chats", "whole texts", "hh-rlhf"])
def test_clean_rows_have_the_tokens_that_trl_gives_them(load, write, monkeypatch, kind):
    from datasets import Dataset
    from trl import DPOTrainer

    # The name for its cache would be a hash of the whole tokenizer, which is slow.
    monkeypatch.setattr("datasets.arrow_dataset.update_fingerprint", lambda *_: "unused")
    asked = [SYSTEM, *chat("Hi there.", "Hello!", "What's 2 + 2, 日本?")]
    good, bad = "Four, of course.\n\nAnything else?", "I'd say 5."
    row = {
        "texts": {"prompt": "2 + 2 is", "chosen": f" {good}", "rejected": f" {bad}"},
        "messages": {"prompt": asked, "chosen": [answer(good)], "rejected": [answer(bad)]},
        "whole chats": {"chosen": [*asked, answer(good)], "rejected": [*asked, answer(bad)]},
        "whole texts": {"chosen": f"2 + 2 is {good}", "rejected": f"2 + 2 is {bad}"},
        "hh-rlhf": {"chosen": f"{HH} {good}", "rejected": f"{HH} {bad}"},
    }[kind]
    tokenizer = load_tokenizer(ModelSpec(**INSTRUCT), "")
    (theirs,) = DPOTrainer._prepare_dataset(
        SimpleNamespace(_tokenizer=tokenizer),
        Dataset.from_list([row]),
        tokenizer,
        SimpleNamespace(dataset_num_proc=None, max_length=None),
        "train",
    )
    prompt, *answers = (theirs[f"{key}_ids"] for key in ("prompt", "chosen", "rejected"))
    # trl also counts the line end that the template writes after the stop token.
    answers = [ids[: ids.index(tokenizer.eos_token_id) + 1] for ids in answers]
    settings = {"model": INSTRUCT, "vocab_size": len(tokenizer), "seq_len": 128}
    _, samples = load(write("a.jsonl", [row]), objective="dpo", **settings)
    assert sides(samples.train(0, 1)) == [(prompt, *answers)]
