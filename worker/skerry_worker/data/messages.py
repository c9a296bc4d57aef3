"""A chat's messages as templates take them, from OpenAI's spelling or ShareGPT's."""

import json
import re
import reprlib
from contextlib import suppress
from typing import Any

from skerry_worker.data.cells import Cells, as_list
from skerry_worker.data.columns import RowError

Message = dict[str, Any]

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
    "human": "user",
}
KEYS = {"from": "role", "value": "content"}
LISTED = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from|value)\1\s*:""", re.IGNORECASE)


def read_messages(value: Any, name: str, cells: Cells) -> list[Message]:
    return [
        _message(message, f"message {number} of {name!r}", name, cells)
        for number, message in enumerate(as_list(value, name), 1)
    ]


def maybe_messages(cell: str, name: str) -> Any:
    """A table's cell as the messages that it lists, or else as the text that it is."""
    if not LISTED.match(cell):
        return cell
    listed = as_list(cell, name)
    return listed if {"role", "content"} <= _keys(listed[0]).keys() else cell


def is_answer(message: Message) -> bool:
    """Whether the loss counts it."""
    if message["role"] != "assistant" or message.get("weight") == 0:
        return False
    return bool(message["content"].strip() or message.get("tool_calls"))


def _keys(given: Any) -> Message:
    pairs = given.items() if isinstance(given, dict) else ()
    return {KEYS.get(key := str(spelt).strip().lower(), key): value for spelt, value in pairs}


def _message(given: Any, which: str, name: str, cells: Cells) -> Message:
    keys = _keys(given)
    if call := keys.pop("function_call", None):  # OpenAI's older spelling
        keys["tool_calls"] = [{"type": "function", "function": call}]
    if "role" not in keys or not keys.keys() & {"content", "tool_calls"}:
        raise RowError(f"{which} must have a role and a content, got {reprlib.repr(given)}.")
    if (role := ROLES.get(str(keys["role"]).strip().lower())) is None:
        raise RowError(
            f"{which} has the role {reprlib.repr(keys['role'])}. "
            "The roles are system, user (or human), assistant (or gpt) and tool."
        )
    if keys.get("weight") not in (None, 0, 1):
        raise RowError(f"{which} has the weight {reprlib.repr(keys['weight'])}. Write 0 or 1.")
    # In Parquet every message has every key, and templates ask which keys there are.
    message = {key: value for key, value in keys.items() if value is not None}
    if "tool_calls" in message:
        message["tool_calls"] = list(map(_call, as_list(message["tool_calls"], "tool_calls")))
    content = keys.get("content")
    if isinstance(content, list):
        content = "".join(_text_of(part, which) for part in content)
    return message | {"role": role, "content": cells.text(content, name)}


def _text_of(part: Any, which: str) -> str:
    if isinstance(part, dict) and isinstance(text := part.get("text"), str):
        return text
    raise RowError(f"{which} holds {reprlib.repr(part)}. Only text can be trained on.")


def _call(call: Any) -> Any:
    """OpenAI's arguments are JSON in a string, which a template would quote once more."""
    with suppress(LookupError, TypeError, ValueError, RecursionError):
        arguments = json.loads(call["function"]["arguments"])
        return call | {"function": call["function"] | {"arguments": arguments}}
    return call
