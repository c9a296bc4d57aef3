"""The real tasks, but a job named `resting` takes half a second for each step, and little CPU."""

import time

from skerry.messages.tasks import Train
from skerry_worker import tasks
from skerry_worker.runtime.training.loop import Loop
from skerry_worker.tasks import preload

__all__ = ["preload", "run"]


def run(task, emit, commands):
    def rested(loop, number, step=Loop.step):
        time.sleep(0.5)
        return step(loop, number)

    if isinstance(task, Train) and task.spec.name == "resting":
        Loop.step = rested  # this process ends with its task
    return tasks.run(task, emit, commands)
