"""What a template writes around the contents of a chat's messages.

Finding an answer takes two renderings. But most chats with the same roles in the same order get the
same words around their contents, so their answers need be found only once.
"""

import re
from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

Span = tuple[int, int]
BLANK = re.compile("\ue002\\d+\ue003")


def blank(number: int) -> str:
    """Stands for the content of a message, in characters that no template has."""
    return f"\ue002{number}\ue003"


class Frame(NamedTuple):
    words: list[str]
    """What stands before each content, and after the last."""
    edges: list[tuple[int, int]]
    """Each answer's start and stop: how many contents, and characters of `words`, lie before."""

    @classmethod
    def of(cls, text: str, answers: list[Span], messages: int) -> "Frame | None":
        """From a chat of blanks. None unless the template writes each once, and in order."""
        blanks = list(BLANK.finditer(text))
        if [found[0] for found in blanks] != list(map(blank, range(messages))):
            return None
        ends = [found.end() for found in blanks]
        filled = list(accumulate((len(found[0]) for found in blanks), initial=0))
        before = [(bisect_right(ends, at), at) for answer in answers for at in answer]
        return cls(BLANK.split(text), [(count, at - filled[count]) for count, at in before])

    def answers_in(self, text: str, contents: list[str]) -> list[Span] | None:
        """None unless `text` is exactly this frame around `contents`."""
        if text != "".join(map("".join, zip(self.words, [*contents, ""], strict=True))):
            return None
        filled = list(accumulate(map(len, contents), initial=0))
        edges = [at + filled[count] for count, at in self.edges]
        return list(zip(edges[::2], edges[1::2], strict=True))
