"""The runtime without Ray: `torchrun --nproc-per-node N -m skerry_worker JOB.json`.

The file holds `spec`, `plan`, `storage`, `checkpoints` and `output`. Prints an event a line.
"""

import json
import os
import sys
from pathlib import Path

from skerry.events import Event
from skerry.messages.tasks import Train
from skerry.plan import Plan
from skerry.spec import JobSpec
from skerry_worker import tasks
from skerry_worker.runtime.checkpoint.folder import Folder


def main() -> None:
    if len(sys.argv) != 2 or "WORLD_SIZE" not in os.environ:
        sys.exit("Start it as: torchrun --nproc-per-node N -m skerry_worker JOB.json")
    job = json.loads(Path(sys.argv[1]).read_bytes())
    spec, plan = JobSpec.parse(job["spec"], admitted=True), Plan.model_validate(job["plan"])
    if (planned := len(plan.ranks)) != int(os.environ["WORLD_SIZE"]):
        sys.exit(f"The plan has {planned} ranks, but torchrun started {os.environ['WORLD_SIZE']}.")
    task = Train(
        spec=spec,
        plan=plan,
        storage=job["storage"],
        checkpoints=job["checkpoints"],
        output=job["output"],
        dataset=tasks.dataset_of(spec, job["storage"]),
        attempt=1 + max((f.attempt for f in Folder.all_in(job["checkpoints"])), default=0),
        rank=int(os.environ["RANK"]),
        rendezvous=f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}",
    )
    tasks.run(task, _print)


def _print(report: object) -> None:
    if isinstance(report, Event):
        print(json.dumps({"type": report.type} | report.model_dump(exclude_unset=True)), flush=True)


if __name__ == "__main__":
    main()
