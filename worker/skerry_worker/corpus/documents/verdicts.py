"""Whether a row's marks forbid learning its answer."""

import re
from contextlib import suppress

from skerry_worker.corpus.documents import marks
from skerry_worker.corpus.documents.cells import Cells, says
from skerry_worker.corpus.documents.columns import COMPARISON, Columns
from skerry_worker.corpus.documents.kinds import (
    Bad,
    Completion,
    Document,
    Row,
    RowError,
    Text,
    Tokens,
)
from skerry_worker.corpus.documents.messages import maybe_messages, read_messages
from skerry_worker.corpus.documents.turns import Chat, Message, is_answer


def if_rejected(
    document: Document | None, marked: Row, columns: Columns, cells: Cells
) -> Bad | None:
    """Whether what would be trained is the rejected one of two answers."""
    trained = columns.needed[-1]
    if marks.REJECTED.fullmatch(marks.key_of(trained)):
        return Bad(f"the answer is the one in {trained!r}")
    rejected = _compared(marked, marks.REJECTED, cells)
    chosen = _compared(marked, marks.CHOSEN, cells)
    is_answered = isinstance(document, Chat) and is_answer(document.messages[-1])
    if chosen and rejected and columns.shape == "chat" and not (is_answered or trained in chosen):
        raise RowError(COMPARISON.replace("prompt: prompt", f"prompt: {trained}"))
    answer = _last_answer(document)
    for name, text in rejected.items():
        if not chosen and marks.is_verdict(text):  # a table's "false" is a mark, not an answer
            continue
        if isinstance(document, Text):  # it may hold both, and the better may hold the worse
            better = next((good for good in chosen.values() if text in good), "")
            is_worse = text in answer.replace(better, "")
        else:
            is_worse = text == answer and text not in chosen.values()
        if is_worse:
            return Bad(f"the answer is the one in {name!r}")
    return None


def if_condemned(
    document: Document | None, marked: Row, columns: Columns, cells: Cells
) -> Bad | None:
    answers = isinstance(document, Chat | Completion) or (
        isinstance(document, Tokens) and document.targets
    )
    for name, value in marked.items():
        if name in columns.names.values() or not (
            answers or marks.key_of(name) in marks.OF_ANY_ROW
        ):
            continue
        if marks.condemns(name, value, _last_answer(document)):
            return Bad(f"{name!r} marks the answer as bad")
        if marks.is_unread_score(name, value):
            advice = "Remove the rows that it grades too low."
            cells.note("score", f"an answer is trained if {name!r} is above 0. {advice}")
    return None


def _compared(marked: Row, pattern: re.Pattern[str], cells: Cells) -> dict[str, str]:
    """The last answer in each column of such a name."""
    answers = {}
    for name, value in marked.items():
        if pattern.fullmatch(marks.key_of(name)):
            with suppress(RowError):  # a list of something else
                value = maybe_messages(value, name) if isinstance(value, str) else value
                if isinstance(value, list | dict):
                    value = _last_answer(Chat(read_messages(value, name, cells)))
            if isinstance(value, str) and says(value):
                answers[name] = cells.text(value, name).strip()
    return answers


def _last_answer(document: Document | None) -> str:
    if isinstance(document, Chat):
        answers = filter(is_answer, reversed(document.messages))
        last: Message = next(answers, {"content": ""})
        calls = [call["function"] for call in last.get("tool_calls", ())]
        return f"{last['content'].strip()}{calls or ''}"
    if isinstance(document, Completion):
        return document.completion.strip()
    return document.text if isinstance(document, Text) else ""
