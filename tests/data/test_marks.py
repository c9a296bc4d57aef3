"""An answer that its row marks as bad, or as the worse of two, is never a target."""

import json
from dataclasses import replace

import pytest

from skerry_worker.corpus.documents.kinds import Bad, Completion, Text
from skerry_worker.corpus.documents.turns import is_answer
from skerry_worker.corpus.files.data_file import Reading
from skerry_worker.corpus.formats.read import read_documents
from skerry_worker.errors import InputError
from tests.data.sources import files_of
from tests.data.templates import answer, user
from tests.data.test_formats import jsonl, parquet, table

GOOD, WORSE = [user(), answer("good")], [user(), answer("worse")]
PAIR = {"prompt": "q", "chosen": "good", "rejected": "worse"}


@pytest.fixture
def trained(write):
    """The answers that some rows teach."""

    def trained(rows, **columns):
        source = replace(files_of(write("a.jsonl", rows))[0], columns=columns)
        found = []
        for _, document in read_documents(Reading(source)):
            if isinstance(document, Text | Completion):
                found.append(document.text if isinstance(document, Text) else document.completion)
            elif not isinstance(document, Bad):
                found += [message["content"] for message in filter(is_answer, document.messages)]
        return found

    return trained


@pytest.mark.parametrize(
    ("suffix", "save"), [("jsonl", jsonl), ("csv", table), ("parquet", parquet)]
)
def test_rows_marked_as_bad_are_left_out_and_counted_in_any_format(
    load, marked, write, suffix, save
):
    rows = [{"prompt": "q", "completion": text, "label": text == "a"} for text in "abc"]
    source = write(f"a.{suffix}", save(rows))
    assert marked(source) == ["q[a$]"]
    dataset, _ = load(source)
    [warning] = dataset.warnings
    assert dataset.empty == 2
    assert "marks the answer as bad. The row is left out. This is the first of 2." in warning


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("Label", "TRUE", "False"),
        ("label", "chosen", "rejected"),
        ("kto_tag", True, False),
        ("is_correct", 1, 0),
        ("rejected", False, True),
        ("feedback", "thumbs up", "thumbs down"),
        ("rating", 1, -1),
        ("reward", 0.5, 0.0),
        ("weight", None, 0),
    ],
)
def test_a_mark_is_read_in_its_usual_spellings_on_a_row_or_a_message(trained, name, good, bad):
    rows = [{"messages": GOOD, name: good}, {"instruction": "q", "output": "worse", name: bad}]
    turns = [user(), answer("worse", **{name: bad}), user(), answer("too", **{name: good})]
    assert trained([*rows, {"messages": turns}]) == ["good", "too"]


@pytest.mark.parametrize("mark", [{"train": False}, {"loss": False}, {"label": 0}, {"mask": True}])
def test_a_message_that_is_marked_as_untrained_is_only_context(trained, mark):
    assert trained([{"messages": [user(), answer("worse", **mark), *GOOD]}]) == ["good"]


def test_a_label_that_names_a_class_drops_no_row(trained):
    assert trained([{"text": "dull", "label": 0}, {"text": "no", "label": False}]) == ["dull", "no"]
    assert trained([{"prompt": "q", "label": 0}], completion="label") == ["0"]
    assert trained([{"prompt": "q", "completion": "negative", "label": "negative"}]) == ["negative"]
    with pytest.raises(InputError, match=r"line 1: 'label' is 0, which may .* or name a class"):
        trained([{"prompt": "q", "completion": "a", "label": 0}])


def test_a_score_of_an_unknown_scale_is_warned_of(load, write):
    source = write("a.jsonl", [{"prompt": "q", "completion": "a", "rating": 2}])
    [warning] = load(source)[0]["warnings"]
    assert "trained if 'rating' is above 0" in warning


@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        (PAIR, {"completion": "chosen"}, ["good"]),
        (PAIR, {"completion": "rejected"}, []),
        (PAIR | {"fix": "better"}, {"prompt": "rejected", "completion": "fix"}, ["better"]),
        ({"text": "not false", "rejected": "false"}, {}, ["not false"]),
        ({"text": "spam", "rejected": True}, {}, []),
        ({"input_ids": [1, 2], "labels": [-100, 2], "label": False}, {}, []),
        ({"chosen_ids": [1], "rejected_ids": [2]}, {"input_ids": "rejected_ids"}, []),
        (PAIR | {"response": "worse"}, {}, []),
        (PAIR | {"text": "q good worse"}, {}, []),
        (PAIR | {"text": "q good not", "rejected": "good not"}, {}, []),
        (PAIR | {"text": "q good", "rejected": "go"}, {}, ["q good"]),
        (PAIR | {"text": "q good"}, {}, ["q good"]),
        ({"prompt": "q", "response": "good", "rejected_response": "worse"}, {}, ["good"]),
        ({"messages": GOOD, "chosen": GOOD, "rejected": WORSE}, {}, ["good"]),
        ({"messages": WORSE, "chosen": GOOD, "rejected": WORSE}, {}, []),
        ({"chosen": GOOD, "rejected": WORSE}, {"messages": "chosen"}, ["good"]),
        ({"chosen": GOOD, "rejected": WORSE}, {"messages": "rejected"}, []),
        (
            {"conversations": [user()], "chosen": GOOD[1], "rejected": WORSE[1]},
            {"prompt": "conversations", "completion": "chosen"},
            ["good"],
        ),
    ],
)
def test_the_worse_of_two_answers_is_never_trained(trained, row, columns, expected):
    assert trained([row], **columns) == expected


def test_a_chosen_chat_that_repeats_its_prompt_asks_once(write):
    row = {"prompt": "q", "chosen": GOOD, "rejected": json.dumps(WORSE)}
    source = replace(files_of(write("a.jsonl", [row]))[0], columns={"completion": "chosen"})
    [(_, chat)] = read_documents(Reading(source))
    assert [message["content"] for message in chat.messages] == ["q", "good"]


@pytest.mark.parametrize(
    ("row", "columns", "cause"),
    [
        (PAIR, {}, "compares two answers.*completion: chosen"),
        (
            {"conversations": [*GOOD, user()], "chosen": GOOD[1], "rejected": WORSE[1]},
            {},
            "prompt: conversations, completion: chosen",
        ),
        (
            {"prompt": "q", "response_a": "worse", "response_b": "good", "winner": "b"},
            {"completion": "response_a"},
            "one of two answers, and 'winner' says which is better",
        ),
    ],
)
@pytest.mark.parametrize(("suffix", "save"), [("jsonl", jsonl), ("parquet", parquet)])
def test_a_comparison_that_names_no_good_answer_is_refused(
    load, write, suffix, save, row, columns, cause
):
    with pytest.raises(InputError, match=cause):
        load(write(f"a.{suffix}", save([row])), columns=columns or None)


@pytest.mark.parametrize(("suffix", "save"), [("jsonl", jsonl), ("parquet", parquet)])
@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("metadata", {"id": 1, "label": True}, {"id": 2, "label": False}),
        ("feedback", {"rating": "good"}, {"rating": "bad"}),
        ("labels", [True, True], [True, False]),
        ("thumbs", "up", "down"),
    ],
)
def test_a_mark_counts_inside_an_object_or_a_list(write, suffix, save, name, good, bad):
    rows = [{"messages": GOOD, name: good}, {"messages": WORSE, name: bad}]
    found = read_documents(Reading(*files_of(write(f"a.{suffix}", save(rows)))))
    assert [isinstance(document, Bad) for _, document in found] == [False, True]
