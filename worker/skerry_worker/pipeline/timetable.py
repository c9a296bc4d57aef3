"""Which rank runs which microbatch when. Pure, and the same on every rank."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from skerry_worker.ranges import share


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
    slow_link: bool = False

    def consumer(self, action: Action) -> Action | None:
        """The action on another stage that needs this one's result."""
        stage = action.stage + (-1 if action.backward else 1)
        return action._replace(stage=stage) if 0 <= stage < self.stages else None

    def has_input(self, action: Action) -> bool:
        return action.stage != (self.stages - 1 if action.backward else 0)


@lru_cache(maxsize=16)
def timetable(shape: Shape, microbatches: int, training: bool) -> list[Tick]:
    """Every rank starts its messages in this one order, so they cannot deadlock on any backend."""
    queues = [_order(shape, rank, microbatches, training)[::-1] for rank in range(shape.ranks)]
    arrived: set[Action | None] = set()
    ticks = []
    while any(queues):
        tick = [
            queue.pop()
            if queue and (queue[-1] in arrived or not shape.has_input(queue[-1]))
            else None
            for queue in queues
        ]
        assert any(tick), "the ranks wait for each other"
        arrived.update(shape.consumer(action) for action in tick if action)
        ticks.append(tick)
    return ticks


def _order(shape: Shape, rank: int, microbatches: int, training: bool) -> list[Action]:
    """Some forwards to fill the pipeline, then one forward and one backward in turn."""
    stages = range(rank, shape.stages, shape.ranks)
    # A rank with several stages takes a round of microbatches through one before the next.
    count = max(1, microbatches // shape.ranks)
    rounds = [range(microbatches)[share(microbatches, number, count)] for number in range(count)]
    forwards = [Action(False, s, m) for batch in rounds for s in stages for m in batch]
    if not training:
        return forwards
    backwards = [Action(True, s, m) for batch in rounds for s in reversed(stages) for m in batch]
    # With twice the lead, a rank has other work while a message is on the wire.
    lead = (shape.ranks - 1 - rank) * (2 if shape.slow_link or len(stages) > 1 else 1)
    lead = min(len(forwards), lead + (len(stages) - 1) * max(map(len, rounds)))
    steady = [action for pair in zip(forwards[lead:], backwards, strict=False) for action in pair]
    return forwards[:lead] + steady + backwards[len(forwards) - lead :]
