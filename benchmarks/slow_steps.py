"""The `skerry` command, whose ranks sleep for $STEP_S seconds in each step."""

import os
import time
from functools import partial


def __getattr__(name):
    """The other tasks are the real ones. Only a worker may import them, and torch."""
    if name not in ("preload", "prepare", "probe"):
        raise AttributeError(name)
    from skerry_worker import tasks

    return getattr(tasks, name)


def train(request, emit, orders):
    from skerry_worker import tasks

    loop = tasks.start(request, emit, orders)
    compute = loop.trainer.compute_gradients

    def slowly(*arguments):
        time.sleep(float(os.environ["STEP_S"]))
        return compute(*arguments)

    loop.trainer.compute_gradients = slowly
    return loop.run()


if __name__ == "__main__":
    from skerry.cli import main
    from skerry_service.cluster import Cluster

    Cluster.start = partial(Cluster.start, tasks="benchmarks.slow_steps")
    main()
