"""A chat as examples: each answer as the model would write it, after the prompt that it would get.

Answers share an example for as long as each prompt goes on from the one before and its answer.
Where a template rewrites what is past, as those that strip reasoning do, a new example starts.
"""

import re
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import lru_cache, partial
from os.path import commonprefix

from skerry_worker.corpus.documents import reasoning
from skerry_worker.corpus.documents.kinds import RowError
from skerry_worker.corpus.documents.turns import Chat, ChatFormat, Example, Message, Written
from skerry_worker.corpus.templates.dialect import Dialect, Turn
from skerry_worker.corpus.templates.frames import Frame, Outline, outline_of
from skerry_worker.corpus.templates.sandbox import STAND_IN, Renderer, Timer
from skerry_worker.corpus.templates.stops import Stops

REMEMBERED_FRAMES = 256
MAX_CHAT_CHARACTERS = 2**26
"""Of all the examples of one chat, which may each repeat the earlier turns."""
TELLING_CHARACTERS = 24
"""A shorter text may stand in a prompt by chance."""
ATOM = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|\w+|.", re.DOTALL)
"""Two texts part between these, never inside a tag or a word."""
LEAVES_OUT = "the model's chat template leaves out"


class Template:
    def __init__(
        self, chat_format: ChatFormat, with_tools: bool, timer: Timer = nullcontext
    ) -> None:
        self._format, templates = chat_format, chat_format.templates
        name = "tool_use" if with_tools and "tool_use" in templates else "default"
        if name not in templates:
            raise RowError(
                f"the model has the chat templates {', '.join(sorted(templates))}, but no default. "
                "Set model.chat_template to the text of one."
            )
        self._render = Renderer(templates[name], chat_format.variables, timer)
        self._dialect = Dialect(self._render, with_tools)
        self._stops = Stops(self._dialect, chat_format)
        self._frame = lru_cache(REMEMBERED_FRAMES)(self._find_frame)

    def write(self, chat: Chat) -> Written:
        outline = outline_of(chat, self._render, self._format.stops)
        if outline and (frame := self._frame(outline)) and (written := frame.filled(chat)):
            return written
        return self.write_by_turn(chat)

    def write_by_turn(self, chat: Chat) -> Written:
        return _Writing(chat, self._render, self._dialect, self._stops).written()

    def _find_frame(self, outline: Outline) -> Frame | None:
        with suppress(RowError):  # the row's own contents may suit the template better
            return Frame(outline, self.write_by_turn, self._render)
        return None


class _Writing:
    """Of one chat, turn by turn."""

    def __init__(self, chat: Chat, render: Renderer, dialect: Dialect, stops: Stops) -> None:
        self._turns, variables = dialect.spell(chat)
        self._messages = [turn.message for turn in self._turns]
        self._render: Callable[..., str] = partial(render, **variables)
        self._has_tools = bool(chat.tools)
        self._dialect, self._stops = dialect, stops
        self._warnings: dict[str, str] = {}

    def written(self) -> Written:
        examples: list[Example] = []
        so_far, seen, size = "", 0, 0
        for at, turn in enumerate(self._turns):
            if not turn.is_answer or (prompt := self._prompt(at)) is None:
                continue
            self._check_prompt(prompt, seen, at)
            answer = self._answer(prompt, at)
            if not (examples and self._stops.ends_turn(so_far) and prompt.startswith(so_far)):
                examples.append([])
                so_far = ""
            examples[-1] += prompt[len(so_far) :], answer
            size += len(prompt) - len(so_far) + len(answer)
            so_far, seen = prompt + answer, at + 1
            if size > MAX_CHAT_CHARACTERS:
                raise RowError(
                    f"the chat's examples have over {MAX_CHAT_CHARACTERS:,} characters. Shorten it."
                )
        return Written(examples, self._warnings)

    def _prompt(self, at: int) -> str | None:
        """None for a greeting that the template would never ask the model for."""
        before = self._messages[:at]
        try:
            if before:
                return self._render(before, prompt=True)
            opening, found, _ = self._render([_plain(STAND_IN)]).partition(STAND_IN)
            if found and self._render(self._messages[:1]).startswith(opening):
                return opening
        except RowError:
            asked = [message["role"] == "user" for message in self._messages]
            if any(asked[:at]) or not any(asked):
                raise
        number = self._turns[at].number
        self._warnings["greeting"] = (
            f"message {number} is no target: the model's chat template has no prompt for an "
            "answer before the first question."
        )
        return None

    def _answer(self, prompt: str, at: int) -> str:
        turn, whole = self._turns[at], self._render(self._messages[: at + 1])
        answer = whole[len(prompt) :] if whole.startswith(prompt) else self._own_part(at)
        answer = self._with_reasoning(prompt, self._stops.cut(answer, turn), turn)
        self._check_answer(answer, turn)
        return answer

    def _own_part(self, at: int) -> str:
        """The answer's text, where the template writes its prompt otherwise once it is answered.

        Only what follows the last content is compared, since anything before it may have moved.
        """
        *earlier, last = self._messages[:at]
        marked = [*earlier, last | {"content": self._turns[at - 1].text + STAND_IN}]
        unasked, asked, answered = (
            text.rpartition(STAND_IN)[2]
            for text in (
                self._render(marked),
                self._render(marked, prompt=True),
                self._render([*marked, self._messages[at]]),
            )
        )
        bare = reasoning.without_last_tags(asked)
        header = _shared(unasked, bare)
        if bare[_shared(bare, answered) : header].strip():  # they part before the answer's header
            first = next((atom for atom in ATOM.finditer(bare, header) if atom[0].strip()), None)
            anchor = first[0] if first else ATOM.findall(bare.strip())[-1]
            if anchor not in answered:
                raise RowError(
                    f"the model's chat template writes message {self._turns[at].number} after "
                    "other words than it prompts with, so the answer's start is unknown."
                )
            asked = asked[first.start() if first else bare.rindex(anchor) :]
            answered = answered[answered.index(anchor) :]
        return answered[_shared(asked, answered) :]

    def _with_reasoning(self, prompt: str, answer: str, turn: Turn) -> str:
        if not (thought := turn.thought):
            return reasoning.following(prompt, answer)
        if not reasoning.is_closed(prompt):
            tags = self._dialect.tags
            if tags and tags.closing in answer:
                is_written = _holds(answer.rpartition(tags.closing)[0], thought.text)
            else:
                ways = self._dialect.ways_to_reason(bool(turn.calls))
                is_written = bool(ways) and _holds(answer, thought.text)
            if is_written:
                return answer
            if tags:
                return reasoning.restored(prompt, answer, thought, tags)
        raise RowError(
            f"{LEAVES_OUT} the reasoning of message {turn.number}. Remove it, write it in the "
            "content, or set a model.chat_template that has it."
        )

    def _check_answer(self, answer: str, turn: Turn) -> None:
        """A template passes over what it does not know, without a word."""
        which = f"message {turn.number}"
        for call in turn.calls:
            if not self._dialect.writes_calls or call["name"] not in answer:
                raise RowError(
                    f"{LEAVES_OUT} the tool calls of {which}. "
                    "Write them in its content, or set a model.chat_template that has them."
                )
            names = call["arguments"] if isinstance(call["arguments"], dict) else ()
            if not all(_holds(answer, str(name)) for name in names):
                self._warnings.setdefault("arguments", f"{LEAVES_OUT} the arguments of {which}.")
        if answer and _holds(answer, turn.text):
            return
        if not turn.calls or reasoning.thought_of(_plain(turn.text), None):
            raise RowError(f"{LEAVES_OUT} {which}, an answer, or a part of it.")
        self._warnings.setdefault("remark", f"{LEAVES_OUT} the text beside the call of {which}.")

    def _check_prompt(self, prompt: str, seen: int, at: int) -> None:
        """Only the messages since the last answer: a template may forget older ones by design."""
        before = self._messages[:at]
        if self._has_tools and at and not seen:
            with suppress(RowError):  # then it needs them
                if prompt == self._render(before, prompt=True, tools=None):
                    self._warnings["tools"] = f"{LEAVES_OUT} the row's tools."
        for index, turn in enumerate(self._turns[seen:at], seen):
            if (role := turn.message["role"]) == "assistant" or self._shows(prompt, index, at):
                continue
            lost = f"{LEAVES_OUT} message {turn.number}, whose role is {role}."
            if role not in ("system", "developer"):  # the model would learn to make answers up
                raise RowError(f"{lost} Set a model.chat_template that has it.")
            self._warnings.setdefault("message", lost)

    def _shows(self, prompt: str, index: int, at: int) -> bool:
        text = self._turns[index].text.strip()
        if not text or (len(text) >= TELLING_CHARACTERS and text in prompt):
            return True
        other = self._messages[:at]
        other[index] = other[index] | {"content": STAND_IN}
        with suppress(RowError):  # then it reads the content
            return self._render(other, prompt=True) != prompt
        return True


def _plain(content: str) -> Message:
    return {"role": "assistant", "content": content}


def _shared(one: str, other: str) -> int:
    """How many characters both start with."""
    same = len(commonprefix([one, other]))  # noqa: RUF071 - these are no paths
    for text in (one, other):
        atoms = (atom for atom in ATOM.finditer(text) if atom.end() > same)
        same = atom.start() if (atom := next(atoms, None)) else same
    return same


def _holds(written: str, text: str) -> bool:
    """Whether all of the text is there, if perhaps trimmed or escaped."""
    if text.strip() in written:
        return True
    at, written = 0, written.casefold()
    for word in re.findall(r"\w+", text.casefold()):
        if (at := written.find(word, at)) < 0:
            return False
        at += len(word)
    return True
