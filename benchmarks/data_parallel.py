"""Skerry through its service, beside DDP and FSDP2, on two one-thread workers.

python -m benchmarks.data_parallel [--rounds 3] [--steps 10]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import uuid
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.workload import WARM_UP_STEPS, Workload
from skerry import Client
from skerry_service.server import embedded

WORKERS = 2
# Skerry's workers tune glibc's allocator. Its peers get the same.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


def skerry(client, workload):
    job = client.submit(workload.spec(parallel={"data": WORKERS}), upload=False).wait(600)
    assert job.state == "succeeded", job.reason
    return job.metrics()


def peer(name, workload):
    arguments = [name, workload.folder, str(workload.steps), workload.folder / uuid.uuid4().hex]
    shared = os.environ | ALLOCATOR | {"GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": str(WORKERS)}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "benchmarks.peers", *arguments],
            env=shared | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
        )
        for rank in range(WORKERS)
    ]
    printed = [rank.communicate(timeout=600)[0] for rank in ranks]
    assert not any(rank.returncode for rank in ranks), f"{name} failed"
    return [json.loads(line) for line in printed[0].splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, embedded(data_roots=[Path(folder)]) as service:
        workload = Workload(Path(folder), options.steps).write()
        trainers = {
            "Skerry": partial(skerry, Client(service.url, service.token)),
            "DDP": partial(peer, "ddp"),
            "FSDP2": partial(peer, "fsdp2"),
        }
        seconds, curves = {name: [] for name in trainers}, []
        for _ in range(options.rounds):
            for name, train in trainers.items():
                steps = train(workload)
                seconds[name].append(median(step["step_s"] for step in steps[WARM_UP_STEPS:]))
                curves.append([step["loss"] for step in steps])
    gap = max(max(losses) / min(losses) - 1 for losses in zip(*curves, strict=True))
    assert gap < 1e-4, f"the losses differ by {gap:.1e}"
    print(f"Losses agree within {gap:.0e}.")
    for name, times in seconds.items():
        ratio = median(times) / median(seconds["Skerry"])
        rounds = ", ".join(f"{time:.3f}" for time in times)
        print(f"{name:7} {median(times):.3f} s a step, {ratio:.2f}x Skerry's  (rounds: {rounds})")


if __name__ == "__main__":
    main()
