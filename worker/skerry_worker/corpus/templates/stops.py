"""Where a model stops: the token that ends an answer, among all that a template writes after it."""

import re
from functools import cached_property

from skerry_worker.corpus.documents.turns import ChatFormat
from skerry_worker.corpus.templates.dialect import ANSWER, QUESTION, Dialect, Turn
from skerry_worker.corpus.templates.sandbox import STAND_IN


class Stops:
    def __init__(self, dialect: Dialect, chat_format: ChatFormat) -> None:
        self._dialect, self._stops = dialect, chat_format.stops
        self._markers = (*chat_format.markers, *self._stops)
        answer = ANSWER | {"content": STAND_IN}
        _, found, last = dialect.trial(answer).rpartition(STAND_IN)
        earlier = dialect.trial(answer, QUESTION, prompt=True).rpartition(STAND_IN)[2]
        closing = self._closing(last, earlier)
        self._surplus, self._is_bare = last[len(closing) :], bool(found and not closing)
        self._after_answer = self._next_role(closing, earlier)
        self._is_unmarked = not self._is_bare and not self._is_marked(closing)
        self._stop = re.compile("|".join(map(re.escape, self._stops)) or "(?!)")

    def ends_turn(self, text: str) -> bool:
        """Whether it ends in something that tells a model its answer is over."""
        return self._is_unmarked or text.endswith(self._markers)

    def cut(self, answer: str, turn: Turn) -> str:
        """From all that follows the prompt, what the model writes."""
        answer = answer.removesuffix(self._surplus)
        if end := self._first_stop(answer, turn):
            return answer[:end]
        if self._is_marked(answer):
            answer = answer.rstrip()
        if answer.endswith(self._stops):
            return answer
        if turn.calls and self._after_call:
            return answer.rstrip() + self._after_call
        return answer + self._after_answer if self._is_bare or not turn.calls else answer

    def _first_stop(self, answer: str, turn: Turn) -> int | None:
        """Its end. One that the row's own text holds, or that comes before a call, is passed."""
        own = len(self._stop.findall(f"{turn.thought} {turn.text} {turn.calls}"))
        start = 0
        for call in turn.calls:
            start = answer.find(call["name"], start) + 1 or start
        ends = [stop.end() for stop in self._stop.finditer(answer)][own:]
        return next((end for end in ends if end > start), None)

    def _closing(self, last: str, earlier: str) -> str:
        """Of what follows a chat's `last` answer, the part that ends the turn."""
        ends = [last.index(stop) + len(stop) for stop in self._stops if stop in last]
        closing = last[: min(ends, default=None)]
        for stop in self._stops:  # Phi-3 ends each turn with one token, and the chat with another
            turn = closing.removesuffix(stop).rstrip()
            if turn.endswith(self._markers) and not earlier.startswith(closing):
                return turn if earlier.startswith(turn) else closing
        return closing.rstrip() if closing.isspace() or self._is_marked(closing) else closing

    def _is_marked(self, text: str) -> bool:
        return text.rstrip().endswith(self._markers)

    @cached_property
    def _after_call(self) -> str:
        call, result = self._dialect.trial_call()
        called = self._dialect.trial(call).removesuffix(self._surplus).rstrip()
        return called and self._next_role(called, self._dialect.trial(call, result, prompt=True))

    def _next_role(self, ended: str, continued: str) -> str:
        """GLM, for one, ends a turn with nothing: the model stops by opening the next."""
        choices = sorted(self._markers if self._is_bare else self._stops, key=len, reverse=True)
        if not choices or not continued.startswith(ended):
            return ""
        found = re.match(rf"\s*({'|'.join(map(re.escape, choices))})", continued[len(ended) :])
        return found[0] if found else ""
