"""How a template wants tools, calls, results and reasoning spelt. Trial chats tell."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from skerry_worker.corpus.documents.kinds import RowError
from skerry_worker.corpus.documents.reasoning import (
    TAGS,
    Thought,
    is_closed,
    thought_of,
    without_last_tags,
)
from skerry_worker.corpus.documents.turns import (
    REASONING_KEYS,
    Call,
    Chat,
    Message,
    Tool,
    Variables,
    is_answer,
)
from skerry_worker.corpus.templates.call_style import (
    CALL_TAG,
    CallStyle,
    results_of,
    spell_calls,
    with_calls_read,
)
from skerry_worker.corpus.templates.sandbox import STAND_IN, Renderer

THINKING_ON = {"enable_thinking": True, "thinking": True}
OTHER_ROLES = {"developer": "system", "ipython": "tool"}

QUESTION = {"role": "user", "content": "Why?"}
ANSWER = {"role": "assistant", "content": "So."}
ARGUMENTS = {"trial_key": "trial_value"}
TOOL = {
    "name": "trial_tool",
    "description": "Tries.",
    "parameters": {
        "type": "object",
        "properties": {"what": {"type": "string", "description": "What to try."}},
        "required": ["what"],
    },
}


class Turn(NamedTuple):
    number: int
    """Of the message that it came from."""
    message: Message
    """As the template takes it."""
    is_answer: bool
    text: str
    thought: Thought | None
    calls: list[Call]
    """Each with its `name` and `arguments`."""


class Dialect:
    def __init__(self, render: Renderer, with_tools: bool) -> None:
        self._render = render
        self._tools = [_nested(TOOL)] if with_tools else None
        self.tags = next((tags for tags in TAGS if tags.closing in render.source), None)
        self._ways_found: dict[bool, list[str]] = {}
        self._opening = [QUESTION]
        if not self.trial(prompt=True):  # it may insist on a system message
            self._opening = [{"role": "system", "content": "Be brief."}, QUESTION]

    def trial(self, *messages: Message, **variables: Any) -> str:
        """A question and then these, as the template writes them. Empty if it refuses."""
        variables.setdefault("tools", self._tools)
        with suppress(RowError):
            return self._render([*self._opening, *messages], **variables)
        return ""

    def spell(self, chat: Chat) -> tuple[list[Turn], Variables]:
        """The chat's turns, and the variables to render them with."""
        messages = chat.messages
        uses_tools = chat.tools or any(message["role"] == "tool" for message in messages)
        if uses_tools and any(CALL_TAG in each["content"] for each in messages) and self._calls:
            messages = with_calls_read(messages)
        numbered = list(self._in_sequence(list(enumerate(messages, 1))))
        spelt = [message for _, message in numbered]
        if any("tool_calls" in message for message in spelt):
            spelt = spell_calls(spelt, self._calls or CallStyle())
        turns = [self._turn(*given, own) for given, own in zip(numbered, spelt, strict=True)]
        reasons = chat.reasons or any(turn.is_answer and turn.thought for turn in turns)
        variables = (self._thinking_on if reasons else {}) | (chat.options or {})
        return turns, variables | {"tools": chat.tools and list(map(self._tool, chat.tools))}

    def trial_call(self) -> list[Message]:
        """A call and its result."""
        return spell_calls(_exchange(1), self._calls or CallStyle())

    @property
    def writes_calls(self) -> bool:
        return self._calls is not None

    def ways_to_reason(self, with_calls: bool) -> list[str]:
        """In which of a `key`, a `part` and `tags` the template takes reasoning, the best first."""
        if with_calls not in self._ways_found:
            self._ways_found[with_calls] = self._ways(with_calls, **self._thinking_on)
        return self._ways_found[with_calls]

    def _turn(self, number: int, given: Message, message: Message) -> Turn:
        message = {key: value for key, value in message.items() if key != "weight"}
        if message["role"] in self._unknown_roles:
            message["role"] = OTHER_ROLES[message["role"]]
        thought = thought_of(message, self.tags) if message["role"] == "assistant" else None
        calls = [call["function"] for call in given.get("tool_calls", ())]
        ways = self.ways_to_reason(bool(calls)) if thought else []
        if thought and thought.tags and not (self.tags or ways):
            thought = None  # to this template the tags are text like any other
        reads_tags = self.tags and ("tags" in ways or not ways)
        if thought and not (reads_tags and thought.tags == self.tags):
            message = self._with_thought(message, thought, next(iter(ways), "key"))
        text = thought.rest if thought else given["content"]
        thought = thought if thought and thought.text.strip() else None
        return Turn(number, message, is_answer(given), text, thought, calls)

    @cached_property
    def _unknown_roles(self) -> list[str]:
        return [
            role
            for role, other in OTHER_ROLES.items()
            if role not in self._render.source
            and re.search(f"['\"]{other}['\"]", self._render.source)
        ]

    def _tool(self, tool: Tool) -> Tool:
        is_bare = "name" in tool and "function" not in tool
        return _nested(tool) if is_bare and not self._takes_bare_tools else tool

    @cached_property
    def _takes_bare_tools(self) -> bool:
        return "trial_tool" in self.trial(tools=[TOOL], prompt=True)

    def _with_thought(self, message: Message, thought: Thought, way: str) -> Message:
        message = {key: value for key, value in message.items() if key != "reasoning_content"}
        text = thought.text.strip() if thought.tags else thought.text
        rest = thought.rest.lstrip() if thought.tags else thought.rest
        if not text:
            return message | {"content": rest}
        if way == "part":
            parts = [{"type": "thinking", "thinking": text}, {"type": "text", "text": rest}]
            return message | {"content": parts}
        if way == "tags" and self.tags:
            return message | {"content": f"\n{text}\n".join(self.tags) + f"\n\n{rest}"}
        keys = [key for key in REASONING_KEYS if key in self._render.source]
        return message | dict.fromkeys(keys, text) | {"content": rest}

    def _ways(self, with_calls: bool, **variables: bool) -> list[str]:
        turn: Message = self.trial_call()[0] if with_calls else ANSWER

        def shows(way: str) -> bool:
            message = self._with_thought(turn, Thought(STAND_IN, turn["content"], None), way)
            text = self.trial(message, **variables)
            before, found, _ = text.partition(STAND_IN)
            if found and way == "tags" and self.tags:  # not after a pair, or a mark, of its own
                header = without_last_tags(self.trial(prompt=True, **variables)).rstrip()
                before = before.rstrip().removesuffix(self.tags.opening).rstrip()
                return before.endswith(header[-len(STAND_IN) :])
            return bool(found) and not before.endswith(("'", '"'))  # as in a printed list

        return list(filter(shows, ["key", "part", *["tags"] * bool(self.tags)]))

    @cached_property
    def _thinking_on(self) -> dict[str, bool]:
        """Nothing, unless the model could not reason by default."""
        is_off = is_closed(self.trial(prompt=True))
        return (
            THINKING_ON
            if is_off or (not self._ways(False) and self._ways(False, **THINKING_ON))
            else {}
        )

    @cached_property
    def _calls(self) -> CallStyle | None:
        """The first style of which the template writes most. None if it writes no call."""
        styles = product((True, False), ("any", "short", "named"), (False, True), (False, True))
        best = max((CallStyle(*style) for style in styles), key=self._merit)
        if not self._merit(best)[0]:
            return None
        # Unseen ids tie results to their calls. One that is shown is added only if it must be.
        bare = best._replace(adds_ids=False)
        texts = [self.trial(*spell_calls(_exchange(1, ids=False), each)) for each in (bare, best)]
        return bare if "trial_call0" in texts[0] and texts[0] != texts[1] else best

    def _merit(self, style: CallStyle) -> tuple[bool, ...]:
        call, result = spell_calls(_exchange(1), style)
        text = self.trial(call)
        is_json = repr(ARGUMENTS) not in text and '\\"trial_key' not in text
        takes_result = bool(self.trial(call, result, prompt=True))
        return "trial_call0" in text, takes_result, "trial_key" in text, is_json

    @cached_property
    def _calls_at_once(self) -> bool:
        call, *_ = spell_calls(_exchange(2), self._calls or CallStyle())
        return not self._calls or all(f"trial_call{n}" in self.trial(call) for n in range(2))

    def _in_sequence(self, numbered: list[tuple[int, Message]]) -> Iterator[tuple[int, Message]]:
        """For a template of one call a turn, several become a call, its result, the next call."""
        messages, moved = [message for _, message in numbered], set()
        for at, (number, message) in enumerate(numbered):
            calls = message.get("tool_calls", ())
            if len(calls) < 2 or self._calls_at_once:
                yield from [] if at in moved else [(number, message)]
                continue
            if len(results := results_of(messages, at)) < len(calls):
                raise RowError(
                    f"the model's chat template takes one tool call a turn, and message {number} "
                    f"has {len(calls)}. Give each call its result, or a message of its own."
                )
            for index, call in enumerate(calls):
                later = {"role": "assistant", "content": "", "weight": message.get("weight", 1)}
                yield number, (later if index else message) | {"tool_calls": [call]}
                yield numbered[results[index]]
            moved |= set(results.values())


def _nested(tool: Tool) -> Tool:
    return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}


def _exchange(count: int, ids: bool = True) -> list[Message]:
    calls = [
        {"type": "function", "function": {"name": f"trial_call{n}", "arguments": ARGUMENTS}}
        | ({"id": f"call_0123456789_{n}"} if ids else {})
        for n in range(count)
    ]
    results = [{"role": "tool", "content": "Done."}] * count
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]
