"""The time of a Prometheus scrape with a full store, and of a long job's CSV and TensorBoard files.

python -m benchmarks.exports [--database URL]

The store holds 10,000 finished jobs with a million events, and one more with 100,000 steps. Those
are timed through a real server. Then 200 live jobs are added, and their scrape is timed in this
process, without HTTP and Ray: a server would find that they have no workers, and stop them.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.history import seed
from benchmarks.paced import step_event
from skerry.cluster import ClusterInfo
from skerry_service.exports.monitor import Monitor
from skerry_service.store import Store, open_database
from tests.exports.scrapes import tell
from tests.service.process import ServerProcess
from tests.service.records import SUCCEEDED, started

STEPS = 100_000
LIVE_JOBS = 200


def report(title, fetch, runs, between=lambda: None):
    seconds = []
    for _ in range(runs + 1):
        between()
        start = time.perf_counter()
        size = len(fetch())
        seconds.append(time.perf_counter() - start)
    print(f"{title:<32}{size / 1000:>10,.0f}{seconds[0]:>10.3f}{median(seconds[1:]):>10.3f}")


def time_the_server(home, url, job_id):
    with ServerProcess(home, "--database", url) as server:

        def getter(path):
            return lambda: server.api.get(server.url + path).raise_for_status().content

        print(f"{'':<32}{'kB':>10}{'first s':>10}{'median s':>10}")
        report("/metrics, no live job", getter("/metrics"), 20)
        for name in ("metrics.csv", "metrics.tfevents"):
            report(name, getter(f"/v1/jobs/{job_id}/{name}"), 3)


def time_live_jobs(store):
    live = [started(store) for _ in range(LIVE_JOBS)]

    def advance(steps=15):
        for job_id in live:
            done = store.get(job_id).step
            tell(store, job_id, *map(step_event, range(done + 1, done + steps + 1)))

    advance(200)
    monitor = Monitor(store, lambda: ClusterInfo(blocks=[], nodes=[]))
    report(f"scrape, {LIVE_JOBS} live jobs", monitor.scrape, 5, advance)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", help="an empty one; default: SQLite")
    url = parser.parse_args().database
    with tempfile.TemporaryDirectory() as folder:
        url = url or f"sqlite:///{folder}/skerry.db"
        seed(url, 10_000, 1_000_000)
        with open_database(url) as database:
            job_id = started(store := Store(database.engine))
            tell(store, job_id, *map(step_event, range(1, STEPS + 1)), SUCCEEDED)
            store.settle(job_id)
        time_the_server(Path(folder, "home"), url, job_id)
        with open_database(url) as database:
            time_live_jobs(Store(database.engine))


if __name__ == "__main__":
    main()
