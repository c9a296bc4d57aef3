"""The `skerry` command, whose ranks sleep for $STEP_S seconds in each step."""

import os
import time
from functools import partial


def preload():
    """Only a worker may import the real tasks, and torch."""
    from skerry_worker import tasks
    from skerry_worker.runtime.training.trainer import Trainer

    compute = Trainer.compute_gradients

    def slowly(*arguments):
        time.sleep(float(os.environ["STEP_S"]))
        return compute(*arguments)

    Trainer.compute_gradients = slowly
    tasks.preload()


def run(*arguments):
    from skerry_worker import tasks

    return tasks.run(*arguments)


if __name__ == "__main__":
    from skerry.cli import main
    from skerry_service.cluster import Cluster

    Cluster.start = partial(Cluster.start, tasks="benchmarks.slow_steps")
    main()
