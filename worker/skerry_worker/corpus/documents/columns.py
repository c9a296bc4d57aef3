"""Which of a row's columns make its document."""

import re
import reprlib
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from skerry.spec import sources
from skerry_worker.corpus.documents.kinds import RowError
from skerry_worker.corpus.files.data_file import NEEDS_PAIRS

NEEDED = {
    "tokens": ("input_ids",),
    "chat": ("messages",),
    "completion": ("prompt", "completion"),
    "instruction": ("instruction", "output"),
    "text": ("text",),
    "pair of ids": ("prompt_ids", "chosen_ids", "rejected_ids"),
    "pair": ("chosen", "rejected"),
}
PAIRS = ("pair of ids", "pair")
SHAPES = {
    shape: (needed, tuple(column for column in columns if column not in needed))
    for shape, needed in NEEDED.items()
    for columns in sources.SHAPES
    if needed[0] == columns[0]
}
"""The columns that each shape needs, and those that it may have. The first that fits is taken,
since data sets often carry a `text` that was made from their other columns."""
OTHER_NAMES = {
    "messages": ("conversations", "conversation"),
    "completion": ("response",),
    "output": ("response",),
    "input": ("context",),
    "tools": ("functions",),
}
NAMES_IN_A_PAIR = OTHER_NAMES | {
    "chosen": ("chosen_response", "response_chosen", "chosen_messages", "preferred_output"),
    "rejected": (
        "rejected_response",
        "response_rejected",
        "rejected_messages",
        "non_preferred_output",
    ),
    "instruction": ("question", "query", "problem"),
}
PROMPTS = ("messages", "prompt", "instruction", "input")
"""The columns that may hold a pair's prompt, the first choice first."""
OPTIONS = "chat_template_kwargs"
ANSWERS = ("completion", "response", "output")
PART_OF_AN_EXAMPLE = (
    *("system", "system_prompt", "system_message", "system_instruction", "systeminstruction"),
    *("input", "context", "history", "documents", "tools", "images", "audios", "videos"),
    *("reasoning", "reasoning_content", "thinking", *ANSWERS),
)
"""These are no mere notes on a row, so none is passed over unless the spec names its columns."""
COMPARISON = (
    "The row compares two answers. To train on the chosen one, name it in data.columns, as in "
    "{prompt: prompt, completion: chosen} or {messages: chosen}. "
    "To learn from both, set objective: dpo."
)


class Columns(NamedTuple):
    shape: str
    names: dict[str, str]
    """The row's own name for each column that it has."""

    @property
    def needed(self) -> list[str]:
        return [self.names[column] for column in NEEDED[self.shape]]

    def passed_over(self, names: Iterable[str]) -> list[str]:
        """Those that look like part of the example, and may not be read."""
        if self.shape in ("text", "tokens", "pair of ids"):
            return []
        if self.shape == "pair":  # which of its prompts are read depends on the row
            parts = {*PART_OF_AN_EXAMPLE, *PROMPTS[1:], *NAMES_IN_A_PAIR["instruction"]}
            parts -= set(ANSWERS)
            unsure = [
                self.names.get(column) for column in (*PROMPTS[1:], "system", "history", "tools")
            ]
            read = [name for name in self.names.values() if name not in unsure]
            return [n for n in names if (fold(n) in parts or n in unsure) and n not in read]
        # A chat may have its own system message, and a plain completion has no place for tools.
        idle = {"chat": "system", "completion": "tools"}.get(self.shape)
        read = [name for column, name in self.names.items() if column != idle]
        return [name for name in names if fold(name) in PART_OF_AN_EXAMPLE and name not in read]


def find_columns(names: Iterable[str], given: dict[str, str], pairs: bool) -> Columns | None:
    """`given` is the spec's `columns`. Letter case and spaces around a name do not matter."""
    spellings: dict[str, list[str]] = {}
    others = NAMES_IN_A_PAIR if pairs else OTHER_NAMES
    for name in names:
        spellings.setdefault(fold(name), []).append(name)

    def find(column: str) -> list[str]:
        wanted = [given[column]] if column in given else [column, *others.get(column, ())]
        for name in wanted:
            found = spellings.get(fold(name), [])
            if found := [each for each in found if each == name] or found:
                taken = column not in given and fold(name) in map(fold, given.values())
                return [] if taken else found
        return []

    for shape, (needed, optional) in SHAPES.items():
        if (shape in PAIRS) != pairs:
            continue
        if given.keys() <= {*needed, *optional} and all(map(find, [*needed, *given])):
            found = {column: find(column) for column in (*needed, *optional)}
            for same in found.values():
                if len(same) > 1:
                    raise RowError(f"{same[0]!r} and {same[1]!r} name one column. Rename either.")
            return Columns(shape, {column: same[0] for column, same in found.items() if same})
    return None


def is_known(name: str, pairs: bool) -> bool:
    """Whether any shape would look at this column."""
    own = [chain(*SHAPES[shape]) for shape in SHAPES if (shape in PAIRS) == pairs]
    others = (NAMES_IN_A_PAIR if pairs else OTHER_NAMES).values()
    return fold(name) in chain(*own, *others, PART_OF_AN_EXAMPLE, [OPTIONS])


def fold(name: str) -> str:
    return re.sub(r"\s+", " ", name).strip().casefold()


def unknown_columns(names: list[str], given: dict[str, str], pairs: bool) -> str:
    shown = reprlib.Repr()
    shown.maxlist = 20
    found = f"found the columns {shown.repr(names)}"
    if given:
        fitting = [shape for shape in SHAPES if given.keys() <= set(chain(*SHAPES[shape]))]
        if not (own := [shape for shape in fitting if (shape in PAIRS) == pairs]):
            advice = f"but {NEEDS_PAIRS}" if pairs else "which only an objective such as dpo reads"
            return f"the spec's columns name {' and '.join(given)}, {advice}."
        needed = NEEDED[own[0]]
        wanted = dict.fromkeys([*(given.get(column, column) for column in needed), *given.values()])
        return f"{found}, but the spec's columns call for {' and '.join(map(repr, wanted))}."
    if pairs:
        return (
            f"{found}, but {NEEDS_PAIRS}. Say which is which, as in data.columns: "
            "{chosen: better, rejected: worse}, or train on these with objective: next_token."
        )
    if pair := find_columns(names, {}, pairs=True):
        advice = COMPARISON if pair.shape == "pair" else "To train on pairs, set objective: dpo."
        return f"{found}. {advice}"
    if {"role", "content"} <= set(map(fold, names)):
        return 'this is one message. Write each chat as a row: {"messages": [...]}.'
    return (
        f"{found}, but none of: text; prompt and completion; messages; instruction and output; "
        "input_ids. Say which is which, as in data.columns: {text: body}, or "
        "{instruction: question, output: answer}."
    )
