"""The `skerry` command, whose workers run `tests.faults.tasks`."""

from functools import partial

from skerry.cli import main
from skerry_service.cluster import Cluster

if __name__ == "__main__":
    Cluster.join = partial(Cluster.join, tasks="tests.faults.tasks")
    main()
