"""A chat's tool calls and their results, respelt for a template."""

import hashlib
import json
import re
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from skerry_worker.corpus.documents.turns import Call, Message

SHORT_ID = re.compile("[A-Za-z0-9]{9}")
CALL_TAG = "<tool_call>"
WRAPPED_RESULT = re.compile(r"\s*<tool_response>(.*)</tool_response>\s*", re.DOTALL)


class CallStyle(NamedTuple):
    nested: bool = True
    """Whether a call's name and arguments stand under `function`."""
    ids: str = "any"
    """Or `short`, Mistral's nine characters; or `named`, as Kimi's `functions.add:0`."""
    names_results: bool = False
    as_json: bool = False
    """Whether the arguments are a string."""
    adds_ids: bool = True


def with_calls_read(messages: list[Message]) -> list[Message]:
    """Calls that end a content in Hermes's tags, as calls. Not if the prompt asks for the tags."""
    if any(CALL_TAG in each["content"] for each in messages if each["role"] != "assistant"):
        return messages
    read = list(messages)
    for at, message in enumerate(messages):
        text, *blocks = message["content"].split(CALL_TAG)
        calls = list(map(_tagged_call, blocks))
        if calls and all(calls) and "tool_calls" not in message:
            read[at] = message | {"content": text.rstrip(), "tool_calls": calls}
            for place in results_of(read, at).values():
                wrapped = WRAPPED_RESULT.fullmatch(read[place]["content"])
                if wrapped and "</tool_response>" not in wrapped[1]:
                    read[place] = read[place] | {"content": wrapped[1].strip()}
    return read


def _tagged_call(block: str) -> Call | None:
    body, closed, after = block.rpartition("</tool_call>")
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        call = json.loads(body)
        function = {"name": call["name"], "arguments": call["arguments"]}
        if closed and not after.strip() and list(map(type, function.values())) == [str, dict]:
            return {"type": "function", "function": function}
    return None


def results_of(messages: list[Message], at: int) -> dict[int, int]:
    """For each call of a message, where its result is: by id, else by name, else in order."""
    calls, found = messages[at]["tool_calls"], dict[int, int]()
    later = range(at + 1, len(messages))
    waiting = list(takewhile(lambda each: messages[each]["role"] in ("tool", "ipython"), later))
    ids, names = [call.get("id") for call in calls], [call["function"]["name"] for call in calls]
    for key, values in (("tool_call_id", ids), ("name", names), ("", [None] * len(calls))):
        for index, value in enumerate(values):
            fits = (each for each in waiting if messages[each].get(key) == value)
            if index not in found and (value or not key) and (place := next(fits, None)):
                found[index] = place
                waiting.remove(place)
    return found


def spell_calls(messages: list[Message], style: CallStyle) -> list[Message]:
    spelt, count = list(messages), 0
    for at, message in enumerate(messages):
        if "tool_calls" not in message:
            continue
        results, calls = results_of(messages, at), []
        for index, call in enumerate(message["tool_calls"]):
            function, call_id = call["function"], _id(call, count + index, style)
            if style.as_json and not isinstance(function["arguments"], str):
                function = function | {"arguments": _json(function["arguments"])}
            call = call | {"function": function} if style.nested else function
            calls.append(call | {"id": call_id} if call_id else call)
            if place := results.get(index):
                name = {"name": function["name"]} if style.names_results else {}
                spelt[place] = name | spelt[place] | ({"tool_call_id": call_id} if call_id else {})
        spelt[at], count = message | {"tool_calls": calls}, count + len(calls)
    return spelt


def _id(call: Call, number: int, style: CallStyle) -> Any:
    given, name = call.get("id"), call["function"]["name"]
    if style.ids == "named":
        return given if f".{name}:" in str(given) else f"functions.{name}:{number}"
    if given and (style.ids == "any" or SHORT_ID.fullmatch(str(given))):
        return given
    if not (given or style.adds_ids):
        return None
    return hashlib.sha256(ascii([number, call["function"]]).encode()).hexdigest()[:9]


def _json(arguments: Any) -> str:
    return json.dumps(arguments, ensure_ascii=False, default=str)
