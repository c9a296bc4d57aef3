"""The runtime without Ray: `torchrun --nproc-per-node N -m skerry_worker JOB.json`.

The file holds `spec`, `plan`, `storage`, `checkpoints` and `output`. Prints an event a line.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

from skerry_worker import tasks
from skerry_worker.runtime.checkpoint.folder import Folder


def main() -> None:
    def emit(event: dict[str, Any]) -> None:
        print(json.dumps(event), flush=True)

    if len(sys.argv) != 2 or "WORLD_SIZE" not in os.environ:
        sys.exit("Start it as: torchrun --nproc-per-node N -m skerry_worker JOB.json")
    job = json.loads(Path(sys.argv[1]).read_bytes())
    if (planned := len(job["plan"]["ranks"])) != int(os.environ["WORLD_SIZE"]):
        sys.exit(f"The plan has {planned} ranks, but torchrun started {os.environ['WORLD_SIZE']}.")
    job["dataset"] = tasks.prepare(job, emit)
    job["rank"], job["reported"] = int(os.environ["RANK"]), {"step": 0, "eval": -1}
    job["attempt"] = 1 + max((f.attempt for f in Folder.all_in(job["checkpoints"])), default=0)
    job["rendezvous"] = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    tasks.train(job, emit)


if __name__ == "__main__":
    main()
