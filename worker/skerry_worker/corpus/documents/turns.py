"""A chat in the one spelling that every row is read into, and the examples that it becomes."""

from typing import Any, NamedTuple

Message = dict[str, Any]
"""A `role` and a text `content`. An answer may have `reasoning_content`, `tool_calls` and a
`weight` of 0, and a tool's result a `tool_call_id`. Any other key is the template's to read."""
Tool = dict[str, Any]
"""A tool's description, as the row gives it."""
Call = dict[str, Any]
"""A tool call as OpenAI spells it, with any other keys of the row's; or just its `function`."""
Variables = dict[str, Any]
"""What a template may read beside the messages."""
Example = list[str]
"""A context, an answer, a context, and so on. The answers are the targets, and one comes last."""

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
"""Under which rows hold a message's reasoning, and templates look for it."""


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Tool] | None = None
    needs_template: bool = True
    """False for an instruction, which gets headings where the model has no chat template."""
    options: Variables | None = None
    """Such as `enable_thinking`."""
    reasons: bool = False
    """Whether to prompt for reasoning even if no answer has any, as the other of a pair does."""

    @property
    def characters(self) -> int:
        return sum(len(message["content"]) for message in self.messages)


class Written(NamedTuple):
    examples: list[Example]
    warnings: dict[str, str]
    """By kind."""


class ChatFormat(NamedTuple):
    """All that writing a chat takes from the model."""

    templates: dict[str, str]
    """By name: `default`, and perhaps `tool_use`."""
    variables: Variables
    """Such as `bos_token`."""
    markers: tuple[str, ...] = ()
    """The tokens that were added to the vocabulary, such as `<|im_start|>`."""
    stops: tuple[str, ...] = ()
    """The tokens at which generation stops."""


def is_answer(message: Message) -> bool:
    """Whether the loss counts it."""
    if message["role"] != "assistant" or message.get("weight") == 0:
        return False
    return bool(
        message["content"].strip() or message.get("tool_calls") or message.get("reasoning_content")
    )
