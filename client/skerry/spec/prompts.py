"""What `train.sample_prompts` holds."""

from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, Field

from skerry.described import Described
from skerry.spec.values import expects

_Content = Annotated[str, Field(min_length=1, max_length=2**14)]


class PromptMessage(Described):
    model_config = ConfigDict(extra="forbid")

    role: Literal["system", "user", "assistant"]
    """Who speaks."""
    content: _Content
    """What is said."""


def _asks(messages: list[PromptMessage]) -> list[PromptMessage]:
    if messages[-1].role != "user":
        raise ValueError("nothing is left to answer")
    return messages


Prompt = str | list[PromptMessage]
_Chat = Annotated[list[PromptMessage], Field(min_length=1, max_length=64), AfterValidator(_asks)]
Prompts = Annotated[
    list[_Content | _Chat],
    Field(max_length=16),
    expects(
        "a list of up to 16 prompts: each a text, or a list of messages that ends with one such "
        "as {role: user, content: Hello}"
    ),
]
