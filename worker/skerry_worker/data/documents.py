"""What a row means, whichever format it came in."""

import reprlib
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

from skerry_worker.data.cells import Cells, as_list, is_missing
from skerry_worker.data.columns import MASKS, Columns, RowError, find_columns, unknown_columns
from skerry_worker.data.messages import Message, is_answer, maybe_messages, read_messages
from skerry_worker.data.reading import Reading
from skerry_worker.data.words import IGNORED_LABEL

REMEMBERED_HEADERS = 1024


class Text(NamedTuple):
    text: str
    more: Iterable[str] = ()
    """The rest of the text, in blocks, so that a large file streams."""


class Completion(NamedTuple):
    prompt: str
    completion: str


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None
    needs_template: bool = True
    """False for an instruction, which gets headings where the model has no chat template."""


class Tokens(NamedTuple):
    ids: list[int]
    given: int
    """How many ids the row had, padding included."""
    targets: list[bool] | None = None
    """None where the row masks nothing."""


Document = Text | Completion | Chat | Tokens
Values = dict[str, tuple[Any, str]]
"""For each column of a shape, its value and the row's own name for it."""


class Rows:
    def __init__(self, reading: Reading) -> None:
        self._given = reading.source.columns
        self._cells = Cells(reading)
        self._in_table = reading.source.format in ("csv", "tsv")
        self._find = lru_cache(REMEMBERED_HEADERS)(self._find_anew)
        self._readers: dict[str, Callable[[Values], Document | None]] = {
            "tokens": self._tokens,
            "chat": self._chat,
            "completion": self._completion,
            "instruction": self._instruction,
        }

    def document(self, row: Any, line: int) -> Document | None:
        """None for a row that holds nothing to learn. Raises `RowError`."""
        if not isinstance(row, dict):
            raise RowError(f'expected an object, such as {{"text": ...}}, got {reprlib.repr(row)}.')
        (shape, names), passed_over = self._columns(row)
        self._cells.line = line
        for name in passed_over:
            if row[name] and not is_missing(row[name]):
                advice = "If the answer depends on it, make it part of the prompt."
                self._cells.note("passed over", f"{name!r} is not read in such a row. {advice}")
                break
        if shape == "text":
            text = self._cells.text(row[names["text"]], names["text"])
            return Text(text) if _says(text) else None
        values = {column: (row[name], name) for column, name in names.items()}
        return self._readers[shape](values)

    def _columns(self, row: dict[str, Any]) -> tuple[Columns, list[str]]:
        """A table of several shapes has every column in every row, so the filled ones decide.

        A row that only lacks its answer keeps its shape, or a `text` that was made from its
        prompt would be learned.
        """
        if (first := self._find(tuple(row))) is None:
            raise RowError(unknown_columns(list(row), self._given))
        present = {name for name in first[0].needed if not is_missing(row[name])}
        if len(present) == len(first[0].needed) or first[0].shape == "tokens":
            return first
        other = self._find(tuple(name for name, value in row.items() if not is_missing(value)))
        return other if other and present <= set(other[0].names.values()) else first

    def _find_anew(self, names: tuple[str, ...]) -> tuple[Columns, list[str]] | None:
        columns = find_columns(names, self._given)
        return (columns, columns.passed_over(names)) if columns else None

    def _text(self, values: Values, column: str) -> str:
        return self._cells.text(*values[column]) if column in values else ""

    def _system(self, values: Values) -> list[Message]:
        system = self._text(values, "system")
        return [{"role": "system", "content": system}] if _says(system) else []

    def _chat(self, values: Values) -> Chat | None:
        messages = read_messages(*values["messages"], self._cells)
        if messages and messages[0]["role"] != "system":
            messages = self._system(values) + messages
        return self._chat_of(messages, values)

    def _chat_of(self, messages: list[Message], values: Values) -> Chat | None:
        if not any(map(is_answer, messages)):
            return None
        if any(each["role"] == "user" and not _says(each["content"]) for each in messages):
            self._cells.note_kept("unasked", "the row has an empty prompt")
        tools = as_list(*values["tools"]) if "tools" in values else None
        return Chat(messages, tools or None)

    def _completion(self, values: Values) -> Document | None:
        if self._in_table:
            values = {key: (maybe_messages(*cell), cell[1]) for key, cell in values.items()}
        if not any(isinstance(values[column][0], list) for column in ("prompt", "completion")):
            prompt, completion = self._text(values, "prompt"), self._text(values, "completion")
            if not _says(completion):
                return None
            if not _says(prompt):
                self._cells.note_kept("unasked", "the row has an empty prompt")
            return Completion(prompt, completion)

        def turns(column: str, role: str) -> list[Message]:
            if isinstance(values[column][0], list):
                return read_messages(*values[column], self._cells)
            return [{"role": role, "content": self._text(values, column)}]

        asked = [message | {"weight": 0} for message in turns("prompt", "user")]
        return self._chat_of(asked + turns("completion", "assistant"), values)

    def _instruction(self, values: Values) -> Chat | None:
        asked = [self._text(values, column) for column in ("instruction", "input")]
        question, answer = "\n\n".join(filter(_says, asked)), self._text(values, "output")
        if not (question and _says(answer)):
            return None
        history, name = values.get("history", (None, ""))
        messages = self._system(values)
        for pair in as_list(history, name):
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                problem = f"must list pairs of a question and its answer, got {reprlib.repr(pair)}"
                raise RowError(f"{name!r} {problem}.")
            messages += _exchange(*(self._cells.text(text, name) for text in pair))
        return Chat(messages + _exchange(question, answer), needs_template=False)

    def _tokens(self, values: Values) -> Tokens | None:
        ids = _whole_numbers(*values["input_ids"])
        if min(ids, default=0) < 0:
            raise RowError(f"{values['input_ids'][1]!r} must be from 0, got {min(ids)}.")
        masks = {
            column: _mask(column, *values[column], ids)
            for column in ("labels", *MASKS)
            if column in values and not is_missing(values[column][0])
        }
        if all(map(all, masks.values())):
            return Tokens(ids, len(ids)) if ids else None
        present = masks.get("attention_mask", [True] * len(ids))
        targets = list(compress(map(all, zip(*masks.values(), strict=True)), present))
        return Tokens(list(compress(ids, present)), len(ids), targets) if targets else None


def _says(text: str) -> bool:
    return bool(text) and not text.isspace()


def _exchange(question: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _whole_numbers(value: Any, name: str, kinds: frozenset[type] = frozenset({int})) -> list[int]:
    numbers = as_list(value, name)
    if set(map(type, numbers)) - kinds:
        wrong = next(number for number in numbers if type(number) not in kinds)
        raise RowError(f"{name!r} must be whole numbers, got {reprlib.repr(wrong)}.")
    return numbers


def _mask(column: str, value: Any, name: str, ids: list[int]) -> list[bool]:
    """Which of the ids this column leaves in."""
    numbers = _whole_numbers(value, name, frozenset({int, bool}))
    if len(numbers) != len(ids):
        raise RowError(f"{name!r} has {len(numbers)} values for {len(ids)} ids.")
    if column != "labels":
        if wrong := set(numbers) - {0, 1}:
            raise RowError(f"{name!r} must be 0 or 1, got {min(wrong)}.")
        return list(map(bool, numbers))
    if any(label not in (own, IGNORED_LABEL) for label, own in zip(numbers, ids, strict=True)):
        raise RowError(f"each of {name!r} must be its own id or -100. Do not shift them.")
    return [label != IGNORED_LABEL for label in numbers]
