"""`python -m tests.service.command TASKS ...` is `skerry ...`, with workers that run TASKS."""

import sys
from functools import partial

from skerry.cli import main
from skerry_service.cluster import Cluster

if __name__ == "__main__":
    tasks = sys.argv.pop(1)
    Cluster.join = partial(Cluster.join, tasks=tasks)
    Cluster.start = partial(Cluster.start, tasks=tasks)
    main()
