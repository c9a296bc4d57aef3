"""The real tasks, but a step of a job's first attempt takes a second, so that few fill a wait."""

import time

from skerry_worker.runtime.training.loop import Loop
from tests.service import paced
from tests.service.paced import run

__all__ = ["preload", "run"]


def preload():
    paced.preload()

    def slowed(loop, number, step=Loop.step):
        time.sleep(1 if loop.task.attempt == 1 else 0)
        return step(loop, number)

    Loop.step = slowed
