"""However a row spells a chat, it is the same chat."""

import json

import pytest

from skerry_worker.corpus.files.data_file import Reading
from skerry_worker.corpus.formats.read import read_documents
from skerry_worker.errors import InputError
from tests.data.sources import files_of
from tests.data.templates import answer, call, result, user
from tests.data.test_formats import parquet

BARE = {"name": "f", "arguments": {"x": 1}}
QUOTED = BARE | {"arguments": '{"x":1}'}
TEXT = {"type": "text", "text": "a"}
EXCHANGES = {
    "OpenAI": [answer(None, tool_calls=[{"type": "function", "function": QUOTED}]), result()],
    "older OpenAI": [answer(None, function_call=QUOTED), result() | {"role": "function"}],
    "Responses": [
        {"type": "function_call", **QUOTED},
        {"type": "function_call_output", "output": "r"},
    ],
    "bare calls": [answer("", tool_calls=[BARE]), result([TEXT | {"text": "r"}])],
    "calls in a string": [answer("", tool_calls=json.dumps([BARE])), json.dumps(result())],
    "ShareGPT": [
        {"from": "function_call", "value": json.dumps(BARE)},
        {"from": "observation", "value": "r"},
    ],
    "ms-swift": [
        answer(""),
        {"role": "tool_call", "content": json.dumps(QUOTED)},
        {"role": "tool_response", "content": "r"},
    ],
    "Anthropic": [
        answer([{"type": "tool_use", "name": "f", "input": {"x": 1}}]),
        user([{"type": "tool_result", "content": "r"}]),
    ],
    "Gemini": [
        {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {"x": 1}}}]},
        {"role": "user", "parts": [{"functionResponse": {"response": "r"}}]},
    ],
    "Gemma": [call("f", tool_responses=[{"response": "r"}])],
}


@pytest.fixture
def read(write):
    def read(rows, name="a.jsonl"):
        [source] = files_of(write(name, parquet(rows) if "parquet" in name else rows))
        return [document for _, document in read_documents(Reading(source))]

    return read


@pytest.mark.parametrize("name", EXCHANGES)
def test_a_call_and_its_result_are_read_from_any_dialect(read, name):
    [chat] = read([{"messages": [user(), *EXCHANGES[name], answer()]}])
    assert chat.messages == [user(), call("f"), result(), answer()]


@pytest.mark.parametrize(
    "message",
    [
        answer(reasoning_content="hm"),
        answer(thinking="hm", reasoning=None),
        answer(reasoning="hm", tool_calls=[]),
        answer([{"type": "thinking", "thinking": "hm"}, TEXT]),
        answer([{"type": "reasoning", "text": "hm"}, {"type": "text", "value": "a"}]),
        answer([{"type": "thinking", "thinking": [TEXT | {"text": "hm"}]}, "a"]),
        {"role": "model", "parts": [{"text": "hm", "thought": True}, {"text": "a"}]},
    ],
)
def test_reasoning_is_read_from_any_dialect(read, message):
    [chat] = read([{"messages": [user(), message]}])
    assert chat.messages[1] == answer(reasoning_content="hm")


def test_what_a_tool_returns_is_json_and_an_answer_beside_it_comes_after(read):
    said = call("f", content="a", tool_responses=[{"name": "f", "response": {"é": [1]}}])
    [chat] = read([{"messages": [user(), said]}])
    assert chat.messages[1:] == [call("f"), result('{"é": [1]}', name="f"), answer()]


def test_tools_are_read_from_any_dialect(read):
    schema = {"type": "object"}
    spellings = [
        {"tools": [{"name": "f", "input_schema": schema}]},
        {"tools": json.dumps([{"name": "f", "parameters": json.dumps(schema)}])},
        {"functions": [json.dumps({"name": "f", "parameters": schema})]},
    ]
    chats = read([{"messages": [user(), answer()]} | each for each in spellings])
    assert [chat.tools for chat in chats] == [[{"name": "f", "parameters": schema}]] * 3


def test_parquet_gives_no_call_or_tool_the_keys_of_another_row(read):
    def row(arguments):
        calls = [{"type": "function", "function": BARE | {"arguments": arguments}}]
        tool = {"name": "f", "parameters": {key: {"type": "any"} for key in arguments}}
        return {"messages": [user(), answer(None, tool_calls=calls)], "tools": [tool]}

    rows = [row({"x": 1}), row({"to": {"y": [{"a": 1}, {"b": 2}]}}), row({"to": {"z": "é"}})]
    assert read(rows, "a.parquet") == read(rows)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (answer([{"type": "image", "text": "a.png"}]), "Only text can be trained on"),
        (result([{"type": "image_url", "image_url": "a.png"}]), "Only text can be trained on"),
        ({"from": "function_call", "value": "f(1)"}, "tool calls of message 2 .* must be a list"),
        (answer("", tool_calls=[{"arguments": {}}]), "call of message 2 .* must have a name"),
        (answer("", tool_calls=[BARE | {"arguments": '{"x": '}]), "arguments of f .* not JSON"),
        (call("f", role="user"), "tool calls, which only the assistant makes"),
    ],
)
def test_a_message_that_cannot_be_read_is_refused_by_line(read, message, cause):
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        read([{"messages": [user(), message]}])


def test_a_row_cannot_replace_the_messages_through_the_templates_variables(read):
    with pytest.raises(InputError, match="line 1: 'chat_template_kwargs' may not set 'messages'"):
        read([{"messages": [user(), answer()], "chat_template_kwargs": {"messages": []}}])


def calling(arguments, **schema):
    calls = [{"type": "function", "function": BARE | {"arguments": arguments}}]
    tools = json.dumps([{"name": "f", "parameters": schema}])
    return {"messages": [user(), answer(None, tool_calls=calls)], "tools": tools}


def test_parquet_keeps_the_nulls_and_whole_numbers_that_a_tool_calls_for(read):
    schema = {"properties": {"x": {"type": "integer"}, "y": {}}, "required": ["x", "y"]}
    rows = [calling({"x": 1, "y": None}, **schema), calling({"x": 0.5, "y": "b", "z": "a"})]
    assert repr(read(rows, "a.parquet")) == repr(read(rows))


@pytest.mark.parametrize(
    "rows",
    [
        [calling({"x": None, "y": 1})],
        [calling({"x": None}, properties={"x": {"type": ["string", "null"]}}), calling({"x": "a"})],
    ],
)
def test_a_null_in_parquet_that_may_be_the_rows_own_is_refused(read, rows):
    with pytest.raises(InputError, match="row 1: Parquet does not tell whether 'x' is null"):
        read(rows, "a.parquet")


@pytest.mark.parametrize(
    "turn",
    [
        [answer(thought="t")],
        [answer(reasoning_details=[{"type": "reasoning.text", "text": "t"}])],
        [answer(thinking_blocks=[{"type": "thinking", "thinking": "t"}])],
        [answer("t", channel="analysis"), answer(channel="final")],
        [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "t"}]}, answer()],
        [{"type": "reasoning", "summary": []}, answer(None, refusal="a", reasoning="t")],
    ],
)
def test_reasoning_that_stands_apart_belongs_to_its_answer(read, turn):
    usual = [user(), answer(reasoning_content="t")]
    assert read([{"messages": [user(), *turn]}]) == read([{"messages": usual}])


@pytest.mark.parametrize(
    "keys", [{"function_calls": "f(1)"}, {"recipient": "python"}, {"reasoning": {"text": "t"}}]
)
def test_a_key_that_holds_a_part_of_the_turn_is_not_passed_over(read, keys):
    with pytest.raises(InputError, match=f"line 1: message 2 .* has '{next(iter(keys))}'"):
        read([{"messages": [user(), answer(**keys)]}])


def test_calls_and_system_messages_as_other_tools_log_them(read):
    twice = BARE | {"arguments": json.dumps(json.dumps(BARE["arguments"]))}
    logged = {"system": [TEXT], "messages": [user(), answer("", toolCalls=[twice])]}
    assert read([logged]) == read([{"system": "a", "messages": [user(), call("f")]}])


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "system", "content": "one"}, user(), answer()], "system": "two"},
        {"messages": [user(), answer(), user()], "completion": "the last answer"},
        {"messages": [user(), answer()], "documents": [{"text": "the facts"}]},
        {"messages": [user(), answer()], "images": ["bay.png"]},
        {"instruction": "q", "output": "a", "reasoning": "because"},
        {"prompt": "q", "completion": "a", "tools": [{"name": "tide"}]},
    ],
)
def test_a_column_that_holds_a_part_of_the_example_is_not_passed_over(read, row):
    with pytest.raises(InputError, match=f"line 1: '{list(row)[-1]}' is not read in such a row"):
        read([row])


def test_a_column_that_only_repeats_the_chat_is_no_loss(read):
    row = {"messages": [user("Why so?"), answer("Tides.")]}
    assert read([row | {"input": "Why so?", "response": "Tides. ", "images": []}]) == read([row])
