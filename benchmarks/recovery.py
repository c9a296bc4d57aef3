"""A killed worker under Skerry and under Ray Train, in the two-block rig. Needs root.

python -m benchmarks.recovery [--rounds 3]

Both train the same small model on two workers and save every 10 steps. Rank 1 is killed once
step 15 is reported. A new step is one that no worker had finished before the kill.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
import uuid
from functools import partial
from statistics import median
from typing import NamedTuple

from benchmarks.outages import service_on_blocks
from tests.service.process import eventually

EVERY, KILL_AFTER, STEPS = 10, 15, 22
LAYOUTS = {
    "data parallel over two blocks": ({"data": 2}, "spread"),
    "data parallel in one block": ({"data": 2}, "require_one_block"),
    "pipeline across blocks": ({"pipeline": 2}, "spread"),
}
TWINS, RAY_TRAIN = next(iter(LAYOUTS)), "Ray Train, over two blocks"


class Trial(NamedTuple):
    seconds: float
    redone: int
    """Finished steps. The step in flight is always done again."""
    losses: dict[int, float]


def measure(killed_at, before, after):
    """`before` and `after` hold (step, time, loss) of the two attempts."""
    furthest = max(step for step, _, _ in before)
    first_new = min(when for step, when, _ in after if step > furthest)
    redone = sum(step <= furthest for step, _, _ in after)
    return Trial(first_new - killed_at, redone, {step: loss for step, _, loss in before + after})


def disturbed(client, workload, layout, signal_number):
    """Yields each event of a job, with the time at which rank 1 got the signal, if it has."""
    parallel, placement = LAYOUTS[layout]
    sections = {"network": {"placement": placement}, "checkpoint": {"every": EVERY}}
    job = client.submit(workload.spec(parallel=parallel, **sections), upload=False)
    signalled = None
    try:
        for event in job.events():
            if not signalled and event.type == "step" and event.step >= KILL_AFTER:
                os.kill(job.refresh().workers[1].pid, signal_number)
                signalled = time.time()
            yield signalled, event
        raise RuntimeError(f"The job ended: {job.refresh().reason}")
    finally:
        job.cancel()


def skerry(client, workload, layout):
    attempts = {1: [], 2: []}
    for killed_at, event in disturbed(client, workload, layout, signal.SIGKILL):
        if event.type == "step":
            attempts[event.attempt].append((event.step, event.time.timestamp(), event.loss))
            if event.attempt == 2 and event.step > attempts[1][-1][0]:
                return measure(killed_at, *attempts.values())
    return None


def name_frozen_rank(client, workload):
    events = disturbed(client, workload, TWINS, signal.SIGSTOP)
    when, event = next((t, e) for t, e in events if e.type == "state" and e.state == "recovering")
    events.close()
    return event.time.timestamp() - when, event.reason


def ray_train(workload):
    name = uuid.uuid4().hex
    record, log = (workload.folder / f"{name}.{kind}" for kind in ("jsonl", "log"))
    record.touch()

    def steps():
        return [json.loads(line) for line in record.read_text().split("\n")[:-1]]

    arguments = map(str, (workload.folder, name, STEPS, EVERY))
    command = [sys.executable, "-m", "benchmarks.ray_train", *arguments]
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as driver:
        try:
            eventually(lambda: len(steps()) >= KILL_AFTER or driver.poll() is not None, 180)
            assert driver.poll() is None, log.read_text()
            first = steps()[0]["pids"]
            os.kill(first[1], signal.SIGKILL)
            killed_at = time.time()
            assert driver.wait(180) == 0, log.read_text()
        finally:
            driver.kill()
    attempts = [], []
    for line in steps():
        attempts[line["pids"] != first].append((line["step"], line["time"], line["loss"]))
    return measure(killed_at, *attempts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with service_on_blocks() as (_, client, workload):
        trainers = {layout: partial(skerry, client, workload, layout) for layout in LAYOUTS}
        trainers[RAY_TRAIN] = partial(ray_train, workload)
        trials = {name: [] for name in trainers}
        for _ in range(rounds):
            for name, run in trainers.items():
                trials[name].append(run())
        frozen_s, reason = name_frozen_rank(client, workload)

    curves = [trial.losses for runs in trials.values() for trial in runs]
    shared = set.intersection(*map(set, curves))
    gap = max(abs(curve[step] / curves[0][step] - 1) for curve in curves for step in shared)
    assert gap < 1e-4, f"the losses differ by {gap:.1e}"
    print(f"Losses agree within {gap:.0e}. From the kill to the next new step:")
    seconds = {name: median(trial.seconds for trial in runs) for name, runs in trials.items()}
    for name, runs in trials.items():
        each = ", ".join(f"{trial.seconds:.2f} s and {trial.redone}" for trial in runs)
        redone = median(trial.redone for trial in runs)
        print(f"  {name:30} {seconds[name]:6.2f} s, {redone:g} finished steps redone  ({each})")
    print(f"Over two blocks, Skerry is back {seconds[RAY_TRAIN] / seconds[TWINS]:.1f}x sooner.")
    print(f"A frozen rank was named in {frozen_s:.1f} s: {reason}")


if __name__ == "__main__":
    main()
