"""Which rank runs which microbatch when. Pure, and the same on every rank."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from skerry_worker.runtime.ranges import share


class Action(NamedTuple):
    backward: bool
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{'backward' if self.backward else 'forward'} {self.microbatch}, stage {self.stage}"


Tick = list[Action | None]
"""What each rank does at one moment. What it made is sent at the tick's end."""


@dataclass(frozen=True)
class Shape:
    ranks: int
    stages: int
    """A multiple of `ranks`: stage i runs on rank i mod `ranks`."""
    slow_edges: frozenset[int] = frozenset()
    """The ranks whose next rank lies in another block."""

    def delay(self, edge: int) -> int:
        """The ticks of other work that a rank has, while a message from `edge` is on its way.

        Two, a forward and a backward pass, hide as much as the link can carry in that time. Each
        costs the ranks before the edge one more microbatch's activations.
        """
        return 2 if edge in self.slow_edges else int(self.stages > self.ranks)

    def consumer(self, action: Action) -> Action | None:
        """The action on another stage that needs this one's result."""
        stage = action.stage + (-1 if action.backward else 1)
        return action._replace(stage=stage) if 0 <= stage < self.stages else None

    def has_input(self, action: Action) -> bool:
        return action.stage != (self.stages - 1 if action.backward else 0)


@lru_cache(maxsize=16)
def timetable(shape: Shape, microbatches: int, training: bool) -> list[Tick]:
    """Both ends start a message at the end of the tick that made it, and ranks go by one order.

    So they cannot deadlock, even on a device that runs its kernels strictly one after another.
    """
    queues = [_order(shape, rank, microbatches, training)[::-1] for rank in range(shape.ranks)]
    due: dict[Action, int] = {}
    ticks: list[Tick] = []

    def is_ready(action: Action) -> bool:
        return not shape.has_input(action) or due.get(action, math.inf) <= len(ticks)

    while any(queues):
        tick = [queue.pop() if queue and is_ready(queue[-1]) else None for queue in queues]
        assert any(tick) or max(due.values()) > len(ticks), "the ranks wait for each other"
        ticks.append(tick)
        for action in filter(None, tick):
            if consumer := shape.consumer(action):
                edge = min(action.stage, consumer.stage) % shape.ranks
                due[consumer] = len(ticks) + shape.delay(edge)
    return ticks


def lead(shape: Shape, rank: int, microbatches: int) -> int:
    """The forward passes that a rank runs ahead, and so holds the activations of."""
    ahead = sum(1 + shape.delay(edge) for edge in range(rank, shape.ranks - 1))
    turns = shape.stages // shape.ranks
    ahead += (turns - 1) * max(map(len, _rounds(shape, microbatches)))
    return min(ahead, turns * microbatches)


def _rounds(shape: Shape, microbatches: int) -> list[range]:
    """A rank with several stages takes a round of microbatches through one before the next."""
    count = max(1, microbatches // (shape.ranks + len(shape.slow_edges)))
    return [range(microbatches)[share(microbatches, number, count)] for number in range(count)]


def _order(shape: Shape, rank: int, microbatches: int, training: bool) -> list[Action]:
    """Some forwards to fill the pipeline, then one forward and one backward in turn."""
    stages, rounds = range(rank, shape.stages, shape.ranks), _rounds(shape, microbatches)
    forwards = [Action(False, s, m) for batch in rounds for s in stages for m in batch]
    if not training:
        return forwards
    backwards = [Action(True, s, m) for batch in rounds for s in reversed(stages) for m in batch]
    ahead = lead(shape, rank, microbatches)
    steady = [action for pair in zip(forwards[ahead:], backwards, strict=False) for action in pair]
    return forwards[:ahead] + steady + backwards[len(forwards) - ahead :]
