"""The CPU time that the service and its own Ray use, by process: idle, and beside a job.

python -m benchmarks.service_cpu [--seconds 30] [--step-s 3] [--dashboard] [--threads]

The figures are the kernel's counts, in percent of one core. The job's two ranks run the real
runtime on a tiny model, and sleep through most of each step. Their own time is not counted.
"""

import argparse
import json
import os
import re
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from tests.service.jobs import ENDLESS, Jobs
from tests.service.process import ServerProcess

SETTLE_S = 8
ROLES = {
    r"ray::Supervisor": "supervisor",
    r"ray::Rank": "rank actors",
    r"ray::Agent": "agent",
    r"cluster\.driver": "driver",
    r"cluster\.head_process": "head",
    r"process\.server": "fork server",
    r"^\S*gcs_server": "Ray's GCS",
    r"^\S*raylet": "Ray's raylet",
    r"DashboardAgent|dashboard/agent": "Ray's node agent",
    r"dashboard|multiprocessing": "Ray's dashboard",
    r" serve ": "server",
}


def role(process):
    command = " ".join(process.cmdline())
    return next((name for mark, name in ROLES.items() if re.search(mark, command)), "Ray's others")


def cpu_ns(processes, by_thread):
    """Exact, where /proc/PID/stat counts in ticks of 10 ms."""
    counts = Counter()
    for process, name in processes.items():
        with suppress(OSError):
            if not by_thread:  # the process's CPU clock, which includes threads that have ended
                counts[name] += time.clock_gettime_ns(~process.pid << 3 | 2)
                continue
            for thread in Path(f"/proc/{process.pid}/task").iterdir():
                title = "main" if thread.name == str(process.pid) else (thread / "comm").read_text()
                used = int((thread / "schedstat").read_text().split()[0])
                counts[f"{name}: {title.strip()}"] += used
    return counts


def measure(server, options, trainers=()):
    time.sleep(SETTLE_S)
    family = [psutil.Process(server.process.pid), *server.descendants()]
    processes = {process: role(process) for process in family if process.pid not in trainers}
    before, start = cpu_ns(processes, options.threads), time.monotonic_ns()
    time.sleep(options.seconds)
    used, elapsed = cpu_ns(processes, options.threads) - before, time.monotonic_ns() - start
    return Counter({name: 100 * ns / elapsed for name, ns in used.items()})


def open_dashboard(server):
    token = json.loads((server.home / "ray/head.json").read_text())["token"]
    url = server.api.get("/cluster").json()["dashboard_url"]
    headers = {"Authorization": f"Bearer {token}"}
    httpx.get(
        f"{url}/api/version", headers=headers, timeout=120, trust_env=False
    ).raise_for_status()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="of each measurement")
    parser.add_argument("--step-s", type=float, default=3)
    parser.add_argument("--dashboard", action="store_true", help="after a visit to it")
    parser.add_argument("--threads", action="store_true", help="by thread")
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    os.environ["STEP_S"] = str(options.step_s)
    with tempfile.TemporaryDirectory() as folder:
        server = ServerProcess(Path(folder, "home"), "--data-root", folder)
        server.command[:3] = sys.executable, "-m", "benchmarks.slow_steps"
        with server, Jobs(server, Path(folder)) as jobs:
            if options.dashboard:
                open_dashboard(server)
            job = jobs.training(jobs.submit(ENDLESS, workers=2))
            busy = measure(server, options, [worker["pid"] for worker in job["workers"]])
            assert jobs.cancel(job["id"])["step"] > job["step"]
            idle = measure(server, options)
    print(f"{'% of one core':44}{'idle':>6}{'job':>7}")
    for name, _ in (busy | idle).most_common():
        print(f"{name:44}{idle[name]:6.2f}{busy[name]:7.2f}")
    print(f"{'all':44}{idle.total():6.2f}{busy.total():7.2f}")


if __name__ == "__main__":
    main()
