"""A chat as its model's template writes it, and where in that text the answers are.

Few templates mark their answers, so they are found by comparing what the template writes with and
without each.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from os.path import commonprefix
from typing import Any

from skerry_worker.data.cells import check_whole_characters
from skerry_worker.data.columns import RowError
from skerry_worker.data.documents import Chat, Completion
from skerry_worker.data.frames import Frame, Span, blank
from skerry_worker.data.messages import Message, is_answer

Warn = Callable[[str, str], None]
"""Takes a kind of note, and its message."""

REMEMBERED_FRAMES = 256
STAND_IN = "\ue000answer\ue001"
HEADINGS = {"system": "", "user": "### Instruction:\n", "assistant": "### Response:\n"}
UNTEMPLATED = (
    "the prompt and its completion are joined as they stand, without the model's chat template. "
    "To use it, name them as in data.columns: {instruction: prompt, output: completion}."
)


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = [token for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = tuple({*map(str, added), *tokenizer.all_special_tokens})
        choices = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True)))
        self._closing = re.compile(rf"(\s*({choices}))?" if choices else "")
        self._frame = lru_cache(REMEMBERED_FRAMES)(self._find_frame)

    def write(self, chat: Chat, warn: Warn) -> tuple[str, list[Span]]:
        """Each span runs from what the model would write first to the token that ends its turn."""
        if not self._tokenizer.chat_template:
            if chat.needs_template:
                raise RowError(
                    "this is a chat, and the model has no chat template. Take an instruction-tuned "
                    "model, or set model.chat_template, for example to chatml."
                )
            return _with_headings(chat.messages)
        text = self._render(chat, chat.messages)
        check_whole_characters(text, "the chat")
        if spans := self._framed(chat, text):
            return text, spans
        self._check_nothing_is_lost(chat, text, warn)
        return text, self._answers(chat, text)

    def join(self, parts: Completion, warn: Warn) -> tuple[str, list[Span]]:
        """As they stand. A prompt with a special token has been through a template already."""
        if self._tokenizer.chat_template and not any(t in parts.prompt for t in self._special):
            warn("untemplated", UNTEMPLATED)
        text = "".join(parts)
        return text, [(len(parts.prompt), len(text))]

    def _framed(self, chat: Chat, text: str) -> list[Span] | None:
        """The quick way, for a chat that has nothing but contents for a template to lose."""
        if chat.tools or any(message.get("tool_calls") for message in chat.messages):
            return None
        frame = self._frame(tuple((each["role"], is_answer(each)) for each in chat.messages))
        return frame and frame.answers_in(text, [each["content"] for each in chat.messages])

    def _find_frame(self, turns: tuple[tuple[str, bool], ...]) -> Frame | None:
        messages = [
            {"role": role, "content": blank(at), "weight": int(counts)}
            for at, (role, counts) in enumerate(turns)
        ]
        try:
            text = self._render(chat := Chat(messages), messages)
            return Frame.of(text, self._answers(chat, text), len(messages))
        except RowError:  # the row's own contents may suit the template better
            return None

    def _answers(self, chat: Chat, text: str) -> list[Span]:
        answers = [at for at, message in enumerate(chat.messages) if is_answer(message)]
        return [self._appended(chat, at, text) or self._replaced(chat, at, text) for at in answers]

    def _check_nothing_is_lost(self, chat: Chat, text: str, warn: Warn) -> None:
        """A template passes over what it does not know, without a word."""
        if chat.tools and text == self._render(chat._replace(tools=None), chat.messages):
            warn("tools", "the model's chat template leaves out the row's tools.")
        for at, message in enumerate(chat.messages):
            if message.get("tool_calls") and is_answer(message):
                bare = {key: value for key, value in message.items() if key != "tool_calls"}
                if text == self._render_with(chat, at, bare):
                    raise RowError(
                        f"the model's chat template leaves out the tool calls of message {at + 1}. "
                        "Write them in its content, or set a model.chat_template that has them."
                    )
            elif (
                message["role"] != "assistant"
                and message["content"].strip() not in text  # or it is only escaped
                and text == self._render_with(chat, at, message | {"content": STAND_IN})
            ):
                which = f"message {at + 1}, whose role is {message['role']}"
                warn("message", f"the model's chat template leaves out {which}.")

    def _appended(self, chat: Chat, at: int, text: str) -> Span | None:
        """What the answer adds to the prompt for it, if later turns leave both as they are."""
        if at == 0:
            return None
        prompt = self._render(chat, chat.messages[:at], add_generation_prompt=True)
        is_last = at == len(chat.messages) - 1
        answered = text if is_last else self._render(chat, chat.messages[: at + 1])
        if not (text.startswith(answered) and answered.startswith(prompt)):
            return None
        if answered.rstrip().endswith(self._special):  # the model stops there, before any newline
            answered = answered.rstrip()
        return (len(prompt), len(answered)) if len(answered) > len(prompt) else None

    def _replaced(self, chat: Chat, at: int, text: str) -> Span:
        """What changes if the answer is another. Qwen3, for one, writes a last turn its own way."""
        other = self._render_with(chat, at, {"role": "assistant", "content": STAND_IN})
        before, found, after = other.partition(STAND_IN)
        start = _shared(before, text)
        stop = len(text) - _shared(after[::-1], text[start:][::-1])
        if not found or stop == start:
            raise RowError(f"the model's chat template leaves out message {at + 1}, an answer.")
        closing = self._closing.match(text, stop)
        return start, closing.end() if closing else stop

    def _render_with(self, chat: Chat, at: int, message: Message) -> str:
        return self._render(chat, [*chat.messages[:at], message, *chat.messages[at + 1 :]])

    def _render(self, chat: Chat, messages: list[Message], **options: bool) -> str:
        try:
            render = self._tokenizer.apply_chat_template
            return str(render(messages, tools=chat.tools, tokenize=False, **options))
        except Exception as error:  # a template can raise whatever Python can
            raise RowError(f"the model's chat template refuses this chat: {error}") from None


def _shared(one: str, other: str) -> int:
    return len(commonprefix([one, other]))  # noqa: RUF071 - these are no paths


def _with_headings(messages: list[Message]) -> tuple[str, list[Span]]:
    text, spans = "", []
    for message in messages:
        text += "\n\n" * bool(text) + HEADINGS[message["role"]]
        if is_answer(message):
            spans.append((len(text), len(text) + len(message["content"])))
        text += message["content"]
    return text, spans
