"""Tools and their calls in OpenAI's spelling, from whichever a row has."""

import json
import reprlib
from contextlib import suppress
from typing import Any

from skerry_worker.corpus.documents.cells import as_list, is_missing
from skerry_worker.corpus.documents.kinds import Nested, RowError
from skerry_worker.corpus.documents.turns import Call, Tool

ARGUMENTS = ("arguments", "parameters", "args", "input")


def read_tools(value: Any, name: str) -> list[Tool]:
    tools = []
    for given in map(parsed, _listed(value, name)):
        if not isinstance(given, dict):
            raise RowError(f"each of {name!r} must be an object, got {reprlib.repr(given)}.")
        tool = _function(without_nulls(given))
        if isinstance(tool.get("function"), dict):
            tool["function"] = _function(tool["function"])
        tools.append(tool)
    return tools


def read_calls(value: Any, which: str) -> list[Call]:
    return [_call(call, which) for call in _listed(value, f"the tool calls of {which}")]


def parsed(value: Any) -> Any:
    """The object in a string of JSON or of Python. Anything else stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            [found] = as_list(f"[{value}]", "")
        except (RowError, ValueError):
            return value
        return found if isinstance(found, dict) else value
    return value


def without_nulls(given: Nested) -> Nested:
    """In a table every object has every key, and templates ask which keys there are."""
    return {key: value for key, value in given.items() if value is not None}


def result_text(result: Any) -> Any:
    """A tool may return any JSON, and a template wants text."""
    if result is None or isinstance(result, str | bytes):
        return result
    return json.dumps(result, ensure_ascii=False, default=str)


def _listed(value: Any, name: str) -> list[Any]:
    value = parsed(value)
    return [value] if isinstance(value, dict) else as_list(value, name)


def _function(tool: Tool) -> Tool:
    """Anthropic calls the parameters `input_schema`, and a table holds them as a string."""
    renamed = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
    return {key: parsed(value) if key == "parameters" else value for key, value in renamed.items()}


def _call(given: Any, which: str) -> Call:
    call = parsed(given)
    call = without_nulls(call) if isinstance(call, dict) else {}
    function = parsed(call.get("function", call))
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise RowError(f"a tool call of {which} must have a name, got {reprlib.repr(given)}.")
    found = (function[key] for key in ARGUMENTS if not is_missing(function.get(key)))
    arguments: Any = next(found, {})
    if isinstance(arguments, str) and arguments.startswith(('"{', "null")):  # dumped once too often
        with suppress(ValueError):
            arguments = json.loads(arguments) or {}
    arguments = parsed(arguments)
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
        raise RowError(f"the arguments of {name} in {which} are not JSON: {arguments!r:.80}.")
    spelt = {"type": "function", "function": {"name": name, "arguments": arguments}}
    if "function" in call:  # its order of keys shows where a template prints it whole
        spelt = call | {"type": call.get("type", "function"), "function": spelt["function"]}
    call_id = call.get("call_id") or call.get("id")
    return spelt | {"id": call_id} if call_id else spelt
