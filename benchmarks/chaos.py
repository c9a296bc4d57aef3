"""Four workers in the two-block rig, with a random process killed every minute. Needs root.

python -m benchmarks.chaos [--kills 10] [--period 60] [--seed 0]

The same job runs undisturbed for one period before the kills and one after. Only new steps count.
"""

import argparse
import random
import time

import psutil

from benchmarks.outages import service_on_blocks
from tests.service.process import eventually

FORK_SERVER = "skerry_worker.node.process.server"


def victims(rig, job):
    """By kind, the processes that the job depends on."""
    workers = [psutil.Process(worker.pid) for worker in job.refresh().workers]
    return {
        "worker": workers,
        "rank actor": rig.processes("ray::Rank"),
        "supervisor": rig.processes("ray::Supervisor"),
        "agent": rig.processes("ray::Agent"),
        "fork server": [worker.parent() for worker in workers],
    }


def steps_per_second(job, seconds, disturb=lambda: None):
    start, first = time.monotonic(), job.refresh().step
    disturb()
    time.sleep(max(0, start + seconds - time.monotonic()))
    assert not job.refresh().finished_at, job.reason
    return (job.step - first) / (time.monotonic() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--period", type=float, default=60, help="seconds")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    # In every ten kills, each kind of process gets its turn.
    kinds = [*["worker"] * 6, "rank actor", "supervisor", "agent", "fork server"]
    chance.shuffle(kinds)

    with service_on_blocks() as (rig, client, workload):
        job = client.submit(workload.spec(parallel={"data": 4}), upload=False)
        eventually(lambda: job.refresh().step >= 20, 180)
        calm, disturbed = [steps_per_second(job, options.period)], []
        for number in range(options.kills):
            kind = kinds[number % len(kinds)]

            def kill(kind=kind):
                time.sleep(chance.uniform(0, options.period / 2))
                chance.choice(victims(rig, job)[kind]).kill()

            disturbed.append(steps_per_second(job, options.period, kill))
            print(f"killed: {kind:12} {disturbed[-1]:.2f} steps/s", flush=True)
        calm.append(steps_per_second(job, options.period))
        steps = [event.step for event in job.cancel().metrics()]
        assert steps == list(range(1, len(steps) + 1)), "a step is missing or given twice"
        time.sleep(5)
        leaks = rig.leftovers()
        spare = [len(rig.processes(title)) - 4 for title in ("ray::Agent", FORK_SERVER)]

    share = (sum(disturbed) / len(disturbed)) / (sum(calm) / len(calm))
    print(f"Undisturbed: {calm[0]:.2f} steps/s before, {calm[1]:.2f} after.")
    print(f"With {options.kills} kills and {job.attempt} attempts: {share:.1%} of that.")
    assert not leaks and max(spare) <= 0, f"leaked: {leaks}; agents and fork servers: {spare}"
    print("No process, actor or placement group leaked.")


if __name__ == "__main__":
    main()
