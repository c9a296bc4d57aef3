"""What a model writes between tags such as `<think>`, before its answer."""

import re
from typing import NamedTuple

from skerry_worker.corpus.documents.turns import Message


class Tags(NamedTuple):
    opening: str
    closing: str


THINK = Tags("<think>", "</think>")
TAGS = (
    THINK,
    Tags("<seed:think>", "</seed:think>"),
    Tags("[THINK]", "[/THINK]"),
    Tags("<|channel>thought", "<channel|>"),
    Tags("<|START_THINKING|>", "<|END_THINKING|>"),
    Tags("◁think▷", "◁/think▷"),
)
CLOSINGS = tuple(tags.closing for tags in TAGS)
EVERY_TAG = tuple(tag for tags in TAGS for tag in tags)


class Thought(NamedTuple):
    text: str
    rest: str
    """The content without it."""
    tags: Tags | None
    """Those around it in the content. None where it has a key of its own."""


def thought_of(message: Message, own: Tags | None) -> Thought | None:
    """Under a template's `own` tags the opening may be missing, since prompts often hold it."""
    content = message["content"]
    if text := message.get("reasoning_content"):
        return Thought(text, content, None)
    for tags in TAGS:
        before, closed, rest = content.partition(tags.closing)
        if closed and before.lstrip().startswith(tags.opening):
            return Thought(before.lstrip().removeprefix(tags.opening), rest, tags)
        if closed and tags == own and tags.opening not in before:
            return Thought(before, rest, tags)
    return None


def is_closed(prompt: str) -> bool:
    """Whether the prompt ends the reasoning before the model could write any."""
    return prompt.rstrip().endswith(CLOSINGS)


def without_last_tags(prompt: str) -> str:
    while tag := next(filter(prompt.rstrip().endswith, EVERY_TAG), None):
        prompt = prompt.rstrip().removesuffix(tag)
    return prompt


def following(prompt: str, answer: str) -> str:
    """The answer as it goes on from a prompt that opens, or closes, the reasoning for it."""
    end = prompt.rstrip()
    for tags in TAGS:
        if end.endswith(tags.opening) and tags.closing not in answer:
            return tags.closing + answer
        if end.endswith(tags.closing) and (empty := _empty(tags, answer)):
            return answer[empty.end() :].lstrip("\n")
    return answer


def restored(prompt: str, answer: str, thought: Thought, tags: Tags) -> str:
    """With the reasoning that the template strips, since it writes answers only as history."""
    is_open, text = prompt.rstrip().endswith(tags.opening), thought.text
    if empty := _empty(tags, answer):
        answer = answer[empty.end() :]
    if thought.tags != tags and (prompt.endswith("\n") or not is_open):
        text, answer = f"\n{text.strip()}\n", "\n\n" * (tags == THINK) + answer.lstrip("\n")
    if not is_open:
        return tags.opening + text + tags.closing + answer
    return (text.lstrip("\n") if prompt.endswith("\n") else text) + tags.closing + answer


def _empty(tags: Tags, answer: str) -> re.Match[str] | None:
    return re.match(rf"\s*+({re.escape(tags.opening)})?\s*+{re.escape(tags.closing)}", answer)
