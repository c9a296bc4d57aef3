"""A server whose ranks report steps at a set pace and compute nothing.

All between a rank and a client is the real thing. The cores are left to the server.
"""

import random
import time

from skerry.events import StepEvent
from skerry.messages.reports import Ready
from skerry.messages.tasks import Prepare, Probe, Trained
from tests.cluster import samples
from tests.planning.cases import SMALL

STEPS_PER_S = 20
DATASET = samples.DATASET.model_copy(update={"documents": 10**5, "tokens": 2**30, "samples": 2**18})


def step_event(step):
    seconds = random.uniform(0.9, 1.1) / STEPS_PER_S
    return {
        "type": "step",
        "step": step,
        "attempt": 1,
        "loss": 2 + random.uniform(7, 8) / step**0.3,
        "grad_norm": random.uniform(0.5, 2),
        "lr": 3e-4 / step**0.5,
        "tokens": 2**20,
        "step_s": seconds,
        "tokens_per_s": 2**20 / seconds,
        "data_s": 0.01 * seconds,
        "compute_s": 0.8 * seconds,
        "comm_wait_s": 0.14 * seconds,
        "update_s": 0.05 * seconds,
        "in_block_bytes": 2**37,
        "cross_block_bytes": 2**34,
        "peak_memory_bytes": 2**36,
        "mfu": random.uniform(0.38, 0.42),
    }


def preload():
    """There is nothing to import."""


def run(task, emit, commands):
    if isinstance(task, Probe):
        return SMALL
    if isinstance(task, Prepare):
        return DATASET
    emit(Ready(from_step=0))
    for step in range(1, task.dataset.steps + 1):
        time.sleep(1 / STEPS_PER_S)
        if not commands.empty():
            return Trained(step - 1, paused=True)
        emit(StepEvent(**step_event(step)))
    return Trained(task.dataset.steps, paused=False)


if __name__ == "__main__":
    from functools import partial

    from skerry.cli import main
    from skerry_service.cluster import Cluster

    Cluster.start = partial(Cluster.start, tasks="benchmarks.paced")
    main()
