"""A chat's messages in one spelling, from OpenAI's, ShareGPT's, Anthropic's or Google's."""

import re
import reprlib
from collections.abc import Iterator
from typing import Any

from skerry_worker.corpus.documents.cells import Cells, as_list
from skerry_worker.corpus.documents.kinds import Nested, RowError
from skerry_worker.corpus.documents.marks import is_marked_bad
from skerry_worker.corpus.documents.reasoning import thought_of
from skerry_worker.corpus.documents.tool_calls import parsed, read_calls, result_text, without_nulls
from skerry_worker.corpus.documents.turns import REASONING_KEYS, Call, Message, is_answer

CALL = "call"
"""The role of a message whose content is a tool call, until it is read."""
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), CALL),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    "human": "user",
}
KEYS = {"from": "role", "value": "content", "parts": "content", "toolcalls": "tool_calls"}
REASONING_PARTS = ("reasoning_details", "thinking_blocks")
UNREAD = ("function_calls", "recipient", "images", "audio", *REASONING_KEYS)
"""Keys that hold a part of the turn, in a form that would not be trained as it is meant."""
SAYING = frozenset(
    {"content", "tool_calls", "function_call", "tool_responses", "refusal", *REASONING_KEYS}
)
TEXT_PARTS = (None, "text", "input_text", "output_text", "summary_text", "reasoning_text")
LISTED = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from|value)\1\s*:""", re.IGNORECASE)


def read_messages(value: Any, name: str, cells: Cells) -> list[Message]:
    messages: list[Message] = []
    for number, given in enumerate([value] if isinstance(value, dict) else as_list(value, name), 1):
        if _is_plain(given):  # most are, and this halves the time
            role, content = ROLES[given["role"]], cells.text(given["content"], name)
            _add({"role": role, "content": content}, messages)
            continue
        for message in _read(given, f"message {number} of {name!r}"):
            for key in ("content", "reasoning_content"):
                if key in message:
                    message[key] = cells.text(message[key], name)
            _add(message, messages)
    return messages


def maybe_messages(cell: str, name: str) -> Any:
    """A table's cell as the messages that it lists, or else as the text that it is."""
    if not LISTED.match(cell):
        return cell
    listed = as_list(cell, name)
    return listed if {"role", "content"} <= _keys(listed[0]).keys() else cell


def _is_plain(given: Any) -> bool:
    if type(given) is not dict or len(given) != 2 or type(given.get("content")) is not str:
        return False
    return given.get("role") in ("system", "user", "assistant")


def _keys(given: Any) -> Message:
    pairs = given.items() if isinstance(given, dict) else ()
    keys: Message = {}
    for spelt, value in pairs:
        key = KEYS.get(key := str(spelt).strip().lower(), key)
        keys[key] = keys.get(key) if value is None else value
    return keys


def _add(message: Message, messages: list[Message]) -> None:
    """A call that stands apart belongs to the turn before it, if that is the assistant's.

    Reasoning that stands apart belongs to the answer after it.
    """
    if message["role"] == CALL:
        message["role"], last = "assistant", messages[-1] if messages else {}
        joins = last.get("role") == "assistant" and last.get("weight") == message.get("weight")
        if joins and not (message["content"] or "reasoning_content" in message):
            last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
            return
    if messages and _only_thinks(messages[-1]) and message["role"] == "assistant":
        before = messages.pop()
        thoughts = before["reasoning_content"], message.get("reasoning_content")
        message = before | message | {"reasoning_content": "\n\n".join(filter(None, thoughts))}
    messages.append(message)


def _only_thinks(message: Message) -> bool:
    thinks = "reasoning_content" in message and message["role"] == "assistant"
    return thinks and is_answer(message) and not (message["content"] or "tool_calls" in message)


def _read(given: Any, which: str) -> Iterator[Message]:
    """A message that holds tools' results is several."""
    keys = _from_item(_keys(parsed(given)))
    if "role" not in keys or not keys.keys() & SAYING:
        raise RowError(f"{which} must have a role and a content, got {reprlib.repr(given)}.")
    if (role := ROLES.get(str(keys["role"]).strip().lower())) is None:
        raise RowError(
            f"{which} has the role {reprlib.repr(keys['role'])}. "
            "The roles are system, user (or human), assistant (or gpt) and tool."
        )
    if keys.get("weight") not in (None, 0, 1):
        raise RowError(f"{which} has the weight {reprlib.repr(keys['weight'])}. Write 0 or 1.")
    message: Message = without_nulls(keys) | {"role": role, "content": keys.get("content")}
    if role in ("assistant", CALL) and is_marked_bad(message):
        message["weight"] = 0
    if role == "assistant" and not message["content"]:
        message["content"] = message.pop("refusal", None)
    parts = _Content(which, _take_thought(message, which))
    for key in UNREAD:
        if message.get(key) and not isinstance(message[key], bool) and message[key] != "all":
            raise RowError(
                f"{which} has {key!r}, which is not read in this form. Give text as content, "
                "reasoning as a string in reasoning_content, and calls as tool_calls."
            )
    message.pop("reasoning_content", None)
    for key in ("tool_calls", "function_call"):
        parts.calls += read_calls(message.pop(key, None), which)
    results = [_result(each, which) for each in as_list(message.pop("tool_responses", None), which)]
    message["content"] = parts.read(message["content"], role)
    if parts.calls and role not in ("assistant", CALL):
        raise RowError(f"{which} has tool calls, which only the assistant makes.")
    if parts.calls:
        message["tool_calls"] = parts.calls
    if parts.thoughts:
        message["reasoning_content"] = "\n\n".join(parts.thoughts)
    results += parts.results
    if results and parts.calls:  # the content was written once the results were in
        yield message | {"content": ""}
        message = {key: message[key] for key in ("role", "content", "weight") if key in message}
    yield from results
    is_hidden = "reasoning_details" in keys and not (parts.thoughts or parts.calls)  # encrypted
    if message["content"] or not (results or is_hidden):
        yield message


def _take_thought(message: Message, which: str) -> list[str]:
    """Takes its reasoning out of a message. Several keys often hold the same."""
    thoughts = [message.pop(key) for key in REASONING_KEYS if isinstance(message.get(key), str)]
    for key in REASONING_PARTS:
        parts = [each for each in as_list(message.pop(key, None), which) if isinstance(each, dict)]
        texts = (each.get("text") or each.get("thinking") or each.get("summary") for each in parts)
        thoughts.append("\n\n".join(text for text in texts if isinstance(text, str)))
    if message["role"] == "assistant" and message.pop("channel", None) == "analysis":  # Harmony
        thoughts.append(str(_Content(which, []).read(message["content"], "assistant") or ""))
        message["content"] = ""
    return [text for text in thoughts if text.strip()][:1]


def _from_item(keys: Message) -> Message:
    """In OpenAI's Responses API, reasoning, a call and its result are items without a role."""
    if keys.get("role") is not None:
        return keys
    if keys.get("type") == "reasoning":
        parts = keys.get("content") or keys.get("summary")
        return {"role": "assistant", "content": "", "reasoning_details": parts}
    if keys.get("type") == "function_call":
        return {"role": "function_call", "content": keys}
    if keys.get("type") == "function_call_output":
        return {"role": "tool", "content": keys.get("output"), "tool_call_id": keys.get("call_id")}
    return keys


class _Content:
    """What a content holds beside its text."""

    def __init__(self, which: str, thoughts: list[str]) -> None:
        self._which, self.thoughts = which, thoughts
        self.calls: list[Call] = []
        self.results: list[Message] = []

    def read(self, content: Any, role: str) -> Any:
        if role == CALL:
            return self._call(content)
        if role in ("tool", "ipython"):
            return _result_content(content)
        if isinstance(content, list | dict):
            return "".join(map(self._part, content if isinstance(content, list) else [content]))
        return content

    def _call(self, content: Any) -> str:
        if isinstance(content, str) and (thought := thought_of({"content": content}, None)):
            self.thoughts += filter(None, [thought.text.strip()])
            content = thought.rest
        self.calls += read_calls(content, self._which)
        if not self.calls:
            raise RowError(f"{self._which} is a tool call, but holds none.")
        return ""

    def _part(self, given: Any) -> str:
        part = without_nulls(given) if isinstance(given, dict) else {"text": given}
        kind, text = part.get("type"), _text_of(part)
        if kind in ("thinking", "reasoning") or part.get("thought") is True:
            thought = part.get(str(kind), text)
            if isinstance(thought, list):  # Mistral's has parts of its own
                thought = "".join(map(self._part, thought))
            if isinstance(thought, str):
                self.thoughts += [thought] * bool(thought.strip())
                return ""
        elif kind == "refusal" and isinstance(part.get(kind), str):
            return str(part[kind])
        elif kind in TEXT_PARTS and text is not None:
            return text
        elif call := _inner(part, ("tool_use", "tool_call", "function_call", "functionCall")):
            self.calls += read_calls(call, self._which)
            return ""
        elif result := _inner(part, ("tool_result", "function_response", "functionResponse")):
            self.results.append(_result(result, self._which))
            return ""
        raise RowError(f"{self._which} holds {reprlib.repr(given)}. Only text can be trained on.")


def _inner(part: Nested, kinds: tuple[str, ...]) -> Any:
    """A part says its kind in `type`, or has it as a key."""
    held = next((part[kind] for kind in kinds if kind in part), None)
    return held or (part if part.get("type") in kinds else None)


def _text_of(part: Nested) -> str | None:
    keys = ("text", "value", "content") if "type" in part else ("text",)
    return next((part[key] for key in keys if isinstance(part.get(key), str)), None)


def _result(given: Any, which: str) -> Message:
    if not isinstance(given, dict):
        raise RowError(f"a tool's result in {which} must be an object, got {reprlib.repr(given)}.")
    ties = {"tool_call_id": given.get("tool_use_id") or given.get("id"), "name": given.get("name")}
    content = _result_content(given.get("response", given.get("content")))
    return {"role": "tool", "content": content, **without_nulls(ties)}


def _result_content(content: Any) -> Any:
    """A list is parts of text if it looks so, and otherwise what the tool returned."""
    parts = content if isinstance(content, list) else []
    kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
    if parts and all(kind and kind in TEXT_PARTS for kind in kinds):
        return "".join(_text_of(part) or "" for part in parts)
    if any(kind in ("image", "image_url", "input_image") for kind in kinds):
        raise RowError(f"a tool's result holds {reprlib.repr(parts)}. Only text can be trained on.")
    return result_text(content)
