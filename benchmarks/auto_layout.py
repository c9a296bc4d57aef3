"""`parallel: auto` beside every layout of four workers, in the two-block rig. Needs root.

python -m benchmarks.auto_layout [--rates 50mbit 200mbit 10gbit] [--rounds 3]

Every layout is tried once. Those near the best then run again beside `auto`, interleaved.
"""

import argparse
import math
import tempfile
from itertools import product
from pathlib import Path
from statistics import median

from benchmarks.workload import LLAMA_4M, Workload
from skerry import Client
from skerry.spec.rules import DEGREES
from tests.rigs.blocks import two_blocks
from tests.service.process import ServerProcess

WORKERS = 4
LAYOUTS = [
    dict(zip(DEGREES, degrees, strict=True))
    for degrees in product([1, 2, 4], repeat=4)
    if math.prod(degrees) == WORKERS
]
CONTENDER, HOPELESS = 1.25, 2.0
"""Multiples of the best step time so far."""


def name(degrees):
    return " x ".join(f"{key} {value}" for key, value in dict(degrees).items() if value > 1)


def time_steps(client, workload, parallel, give_up_s=math.inf):
    """The median step after the first, and the job's plan."""
    spec = workload.spec(parallel=parallel, resources={"workers": WORKERS})
    job, seconds = client.submit(spec | {"checkpoint": {"every": None}}, upload=False), []
    for event in job.events():
        if event.type == "step":
            seconds.append(event.step_s)
            if min(seconds) > give_up_s:
                return min(seconds), job.cancel().plan
    assert job.wait().state == "succeeded", job.reason
    return median(seconds[1:]), job.plan


def compare(client, workload, rounds):
    first = {}
    best, chosen = time_steps(client, workload, "auto")
    for layout in LAYOUTS:
        seconds, plan = time_steps(client, workload, layout, HOPELESS * best)
        first[name(layout)], best = seconds, min(best, seconds)
        print(f"  {name(layout):24} {seconds:6.2f} s, estimated {plan.step_s:6.2f} s", flush=True)
    # The layout that `auto` chose is `auto`'s job again, so it need not run twice.
    rivals = {name(layout): layout for layout in LAYOUTS if first[name(layout)] < CONTENDER * best}
    rivals[name(chosen.parallel)] = "auto"
    times = {key: [] for key in rivals}
    for _, (key, parallel) in product(range(rounds if len(rivals) > 1 else 1), rivals.items()):
        times[key].append(time_steps(client, workload, parallel)[0])
    medians = {key: median(seconds) for key, seconds in times.items()}
    fastest, auto = min(medians, key=medians.get), name(chosen.parallel)
    print("  again:", ", ".join(f"{key} {seconds:.2f} s" for key, seconds in medians.items()))
    print(f"  auto chose {auto}: {medians[auto] / medians[fastest]:.2f}x the fastest, {fastest}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", nargs="+", default=["50mbit", "200mbit", "10gbit"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, two_blocks() as rig, rig.inside():
        workload = Workload(Path(scratch), steps=6, seq_len=128).write(LLAMA_4M)
        for rate in options.rates:
            print(f"Uplink {rate}", flush=True)
            rig.set_rate(rate)
            arguments = ["--ray-address", rig.address, "--data-root", scratch]
            with ServerProcess(Path(scratch, rate), *arguments) as server:  # which measures anew
                compare(Client(server.url, server.token), workload, options.rounds)


if __name__ == "__main__":
    main()
