"""The real tasks, but a long job rests between steps. Else it takes a core while tests wait."""

import time

import tests.runtime.crowded  # noqa: F401
from skerry_worker import tasks
from skerry_worker.runtime.training.loop import Loop
from skerry_worker.tasks import run

__all__ = ["preload", "run"]


def preload():
    def paced(loop, number, step=Loop.step):
        time.sleep(0.1 * (number > 10))
        return step(loop, number)

    tasks.preload()
    Loop.step = paced
