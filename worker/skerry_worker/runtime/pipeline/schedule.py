"""Which rank runs which microbatch when. Pure, and the same on every rank."""

import math
from functools import lru_cache
from typing import NamedTuple

from skerry.rules.pipeline import PipelineShape
from skerry.rules.ranges import share


class Action(NamedTuple):
    backward: bool
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{'backward' if self.backward else 'forward'} {self.microbatch}, stage {self.stage}"

    def consumer(self, stages: int) -> "Action | None":
        """The action on another stage that needs this one's result."""
        stage = self.stage + (-1 if self.backward else 1)
        return self._replace(stage=stage) if 0 <= stage < stages else None

    def has_input(self, stages: int) -> bool:
        return self.stage != (stages - 1 if self.backward else 0)


Tick = list[Action | None]
"""What each rank does at one moment. What it made is sent at the tick's end."""


@lru_cache(maxsize=16)
def schedule(shape: PipelineShape, microbatches: int, training: bool) -> list[Tick]:
    """Both ends start a message at the end of the tick that made it, and ranks go by one order.

    So they cannot deadlock, even on a device that runs its kernels strictly one after another.
    """
    queues = [_order(shape, rank, microbatches, training)[::-1] for rank in range(shape.ranks)]
    due: dict[Action, int] = {}
    ticks: list[Tick] = []

    def is_ready(action: Action) -> bool:
        return not action.has_input(shape.stages) or due.get(action, math.inf) <= len(ticks)

    while any(queues):
        tick = [queue.pop() if queue and is_ready(queue[-1]) else None for queue in queues]
        assert any(tick) or max(due.values()) > len(ticks), "the ranks wait for each other"
        ticks.append(tick)
        for action in filter(None, tick):
            if consumer := action.consumer(shape.stages):
                edge = min(action.stage, consumer.stage) % shape.ranks
                due[consumer] = len(ticks) + shape.delay(edge)
    return ticks


def _order(shape: PipelineShape, rank: int, microbatches: int, training: bool) -> list[Action]:
    """Some forwards to fill the pipeline, then one forward and one backward in turn."""
    stages, count = range(rank, shape.stages, shape.ranks), shape.rounds(microbatches)
    rounds = [range(microbatches)[share(microbatches, number, count)] for number in range(count)]
    forwards = [Action(False, s, m) for batch in rounds for s in stages for m in batch]
    if not training:
        return forwards
    backwards = [Action(True, s, m) for batch in rounds for s in reversed(stages) for m in batch]
    ahead = shape.leads(microbatches)[rank]
    steady = [action for pair in zip(forwards[ahead:], backwards, strict=False) for action in pair]
    return forwards[:ahead] + steady + backwards[len(forwards) - ahead :]
