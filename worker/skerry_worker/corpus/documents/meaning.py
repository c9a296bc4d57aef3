"""What a row means, whichever format it came in."""

import reprlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple
from unicodedata import normalize

from skerry_worker.corpus.documents import marks
from skerry_worker.corpus.documents.cells import Cells, as_list, is_missing, says
from skerry_worker.corpus.documents.columns import (
    OPTIONS,
    Columns,
    find_columns,
    fold,
    unknown_columns,
)
from skerry_worker.corpus.documents.kinds import (
    Completion,
    Document,
    Pair,
    Row,
    RowError,
    Text,
    Tokens,
)
from skerry_worker.corpus.documents.messages import maybe_messages, read_messages
from skerry_worker.corpus.documents.tool_calls import parsed, read_tools, without_nulls
from skerry_worker.corpus.documents.turns import Chat, Message, Variables, is_answer
from skerry_worker.corpus.documents.verdicts import if_condemned, if_rejected
from skerry_worker.corpus.files.data_file import Reading

REMEMBERED_MEANINGS = 1024
MASKED = -100
"""In a row's `labels`, as transformers writes them."""
SET_BY_SKERRY = frozenset({"messages", "tools", "prompt", "add_generation_prompt", "self"})


class Meaning(NamedTuple):
    """What a row's names mean."""

    columns: Columns
    passed_over: list[str]
    marks: list[str]
    options: str | None


Values = dict[str, tuple[Any, str]]
"""For each column of a shape, its value and the row's own name for it."""


class Rows:
    def __init__(self, reading: Reading) -> None:
        self._given, self._pairs = reading.file.columns, reading.file.pairs
        self._cells = Cells(reading)
        self._in_table = reading.file.format in ("csv", "tsv")
        self._find = lru_cache(REMEMBERED_MEANINGS)(self._find_anew)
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
        self._cells.line = line
        return self._document(row, self._meaning(row))

    def _document(self, row: Row, meaning: Meaning) -> Document | None:
        columns, passed_over, marked, options = meaning
        shape, names = columns
        document: Document | None
        if shape == "text":
            text = self._cells.text(row[names["text"]], names["text"])
            document = Text(text) if says(text) else None
        else:
            document = self._readers[shape]({key: (row[name], name) for key, name in names.items()})
        if options and isinstance(document, Chat):
            document = document._replace(options=read_options(row[options], options))
        if passed_over and isinstance(document, Chat | Completion):
            self._check_unread(document, {name: row[name] for name in passed_over})
        if not marked:
            return document
        values = {name: row[name] for name in marked}
        return (
            if_rejected(document, values, columns, self._cells)
            or if_condemned(document, values, columns, self._cells)
            or document
        )

    def _check_unread(self, document: Chat | Completion | Pair, values: Row) -> None:
        """Many data sets repeat a part of the example in a column of its own, which is no loss."""
        held = normalize("NFC", "\n".join(_texts(document)))
        for name, value in values.items():
            is_read = fold(name) == "tools" and isinstance(document, Chat) and document.tools
            if is_read or value in ("[]", "{}"):
                continue
            if all(normalize("NFC", text.strip()) in held for text in _texts(value)):
                continue
            problem = f"{name!r} is not read in such a row."
            if not self._given:
                example = "{chosen: chosen}" if self._pairs else "{messages: messages}"
                raise RowError(
                    f"{problem} Make it part of the prompt or the answer. To train without it, "
                    f"name the columns to read in data.columns, as in {example}."
                )
            self._cells.note("passed over", f"{problem} The spec's columns leave it out.")

    def _meaning(self, row: Row) -> Meaning:
        """A table of several shapes has every column in every row, so the filled ones decide.

        A row that only lacks its answer keeps its shape, or a `text` that was made from its
        prompt would be learned.
        """
        if (first := self._find(tuple(row))) is None:
            raise RowError(unknown_columns(list(row), self._given, self._pairs))
        needed = first.columns.needed
        present = {name for name in needed if not is_missing(row[name])}
        if len(present) == len(needed) or first.columns.shape == "tokens":
            return first
        other = self._find(tuple(name for name, value in row.items() if not is_missing(value)))
        return other if other and present <= set(other.columns.names.values()) else first

    def _find_anew(self, names: tuple[str, ...]) -> Meaning | None:
        if not (columns := find_columns(names, self._given, self._pairs)):
            return None
        marks.check_not_one_of_two(columns.needed[-1], list(names))
        options = next((name for name in names if fold(name) == OPTIONS), None)
        holders = () if columns.shape == "text" else marks.HOLDERS
        marked = [name for name in names if marks.is_mark(name) or fold(name) in holders]
        return Meaning(columns, columns.passed_over(names), marked, options)

    def _text(self, values: Values, column: str) -> str:
        return self._cells.text(*values[column]) if column in values else ""

    def _system(self, values: Values) -> list[Message]:
        given, name = values.get("system", (None, ""))
        if isinstance(given, list):  # Anthropic's parts
            message = {"role": "system", "content": given}
            return read_messages([message], name, self._cells)[: len(given)]
        system = self._text(values, "system")
        return [{"role": "system", "content": system}] if says(system) else []

    def _chat(self, values: Values) -> Chat | None:
        messages = read_messages(*values["messages"], self._cells)
        if messages and messages[0]["role"] != "system":
            messages = self._system(values) + messages
        return self._chat_of(messages, values)

    def _chat_of(self, messages: list[Message], values: Values) -> Chat | None:
        if not any(map(is_answer, messages)):
            return None
        if any(each["role"] == "user" and not says(each["content"]) for each in messages):
            self._cells.note_kept("unasked", "the row has an empty prompt")
        tools = read_tools(*values["tools"]) if "tools" in values else None
        return Chat(messages, tools or None)

    def _completion(self, values: Values) -> Document | None:
        if self._in_table:
            values = {key: (maybe_messages(*cell), cell[1]) for key, cell in values.items()}
        if not any(lists_messages(values[column][0]) for column in ("prompt", "completion")):
            prompt, completion = self._text(values, "prompt"), self._text(values, "completion")
            if not says(completion):
                return None
            if not says(prompt):
                self._cells.note_kept("unasked", "the row has an empty prompt")
            return Completion(prompt, completion)

        asked = self._turns(values, "prompt", "user")
        answered = self._turns(values, "completion", "assistant")
        if asked and asked[-1]["role"] == "user" and asked[-1] in answered:
            # The completion is the whole chat, as `chosen` often is.
            whole = answered[: len(asked)] == asked
            stop = len(asked) if whole else answered.index(asked[-1]) + 1
            if whole or not any(map(is_answer, answered[:stop])):
                asked, answered = answered[:stop] if stop >= len(asked) else asked, answered[stop:]
        return self._chat_of([message | {"weight": 0} for message in asked] + answered, values)

    def _turns(self, values: Values, column: str, role: str) -> list[Message]:
        if lists_messages(values[column][0]):
            return read_messages(*values[column], self._cells)
        return [{"role": role, "content": self._text(values, column)}]

    def _instruction(self, values: Values) -> Chat | None:
        question, answer = self._question(values), self._text(values, "output")
        if not (question and says(answer)):
            return None
        messages = self._system(values) + self._history(values) + _exchange(question, answer)
        return Chat(messages, needs_template=False)

    def _question(self, values: Values) -> str:
        asked = [self._text(values, column) for column in ("instruction", "input")]
        return "\n\n".join(filter(says, asked))

    def _history(self, values: Values) -> list[Message]:
        history, name = values.get("history", (None, ""))
        messages = []
        for pair in as_list(history, name):
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                problem = f"must list pairs of a question and its answer, got {reprlib.repr(pair)}"
                raise RowError(f"{name!r} {problem}.")
            messages += _exchange(*(self._cells.text(text, name) for text in pair))
        return messages

    def _tokens(self, values: Values) -> Tokens | None:
        ids = read_ids(*values["input_ids"])
        masks = {
            column: _mask(column, value, name, ids)
            for column, (value, name) in values.items()
            if column != "input_ids" and not is_missing(value)
        }
        if all(map(all, masks.values())):
            return Tokens(ids, len(ids)) if ids else None
        present = masks.get("attention_mask", [True] * len(ids))
        targets = list(compress(map(all, zip(*masks.values(), strict=True)), present))
        return Tokens(list(compress(ids, present)), len(ids), targets) if targets else None


def _texts(value: Any) -> Iterator[str]:
    """Every string in it, at any depth."""
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), str):
            yield value
        elif isinstance(value, dict):
            pending += (held for key, held in value.items() if key != "type")
        elif isinstance(value, list | tuple):
            pending += value


def lists_messages(value: Any) -> bool:
    return isinstance(value, list) or (
        isinstance(value, dict) and bool({"role", "from"} & {*value})
    )


def read_options(value: Any, name: str) -> Variables | None:
    if is_missing(value):
        return None
    if not isinstance(options := parsed(value), dict) or not all(type(k) is str for k in options):
        raise RowError(f"{name!r} must be an object, got {reprlib.repr(value)}.")
    if taken := sorted(SET_BY_SKERRY & options.keys()):
        raise RowError(f"{name!r} may not set {taken[0]!r}.")
    return without_nulls(options)


def _exchange(question: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def read_ids(value: Any, name: str) -> list[int]:
    if min(ids := _whole_numbers(value, name), default=0) < 0:
        raise RowError(f"{name!r} must be from 0, got {min(ids)}.")
    return ids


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
    if any(label not in (own, MASKED) for label, own in zip(numbers, ids, strict=True)):
        raise RowError(f"each of {name!r} must be its own id or -100. Do not shift them.")
    return [label != MASKED for label in numbers]
