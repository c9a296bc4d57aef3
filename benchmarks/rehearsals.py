"""What can be known of large jobs without a GPU: their memory, and how well transfers hide.

python -m benchmarks.rehearsals
"""

import tempfile
import time
from pathlib import Path

from skerry import JobSpec
from skerry.cli.layout import summary
from skerry.messages.tasks import Probe, Rehearse
from skerry_service import planning
from skerry_service.planning.gpus import SUSTAINED, peak_flops
from skerry_service.planning.hardware import DEFAULTS
from skerry_worker import tasks
from skerry_worker.runtime.rehearsal.device import MetaGpu, gpu_kernels
from tests.runtime.replay import record_all, replay

LARGE = Path(__file__).parents[1] / "examples" / "large"
SPLIT = "parallel={tensor: 4, pipeline: 2, data: 2}"
JOBS = [
    ("llama-8b", "8xH100", []),
    ("llama-8b", "2x8xH100", [SPLIT]),
    ("llama-70b", "2x32xH100", []),
    ("gemma-2-9b", "8xH100", []),
    ("llama-8b-lora", "1xL4", []),
    *(
        (name, cluster, overrides)
        for name, cluster in (
            ("llama-70b-lora", "4xH100"),
            ("qwen3-32b", "8xH100"),
            ("qwen3-30b-a3b", "8xH100"),
        )
        for overrides in ([], ["parallel=auto"])
    ),
    ("qwen3-30b-a3b", "8xH100", ["parallel.expert=8"]),
]


def planned(storage, name, cluster, overrides, link="10Gbit"):
    spec = JobSpec.from_file(LARGE / f"{name}.yaml", overrides)
    shape, nodes = tasks.run(Probe(spec=spec, storage=storage)), planning.imagined_nodes(cluster)
    plan = planning.imagined_plan(spec, shape, nodes, planning.link_speed(link))
    return Rehearse(spec=spec, storage=storage, plan=plan)


def memory(storage):
    for name, cluster, overrides in JOBS:
        started = time.perf_counter()
        job = planned(storage, name, cluster, overrides)
        rehearsed = tasks.run(job) + DEFAULTS["cuda"].runtime_bytes
        estimate = job.plan.memory_per_rank_bytes
        print(
            f"{name} on {cluster}, {summary(job.plan)}: {estimate / 1e9:.1f} GB planned, "
            f"{rehearsed / 1e9:.1f} GB rehearsed ({estimate / rehearsed - 1:+.1%}), "
            f"of {job.plan.gpu_memory_bytes / 1e9:.1f} GB, "
            f"in {time.perf_counter() - started:.0f} s",
            flush=True,
        )


def transfers(storage):
    """Matrix products take their time at the planner's rate for an H100, and nothing else does."""
    microbatches = ["train.device_microbatch_size=1", "train.global_batch_size=64"]
    job = planned(storage, "llama-8b", "2x8xH100", [SPLIT, *microbatches])
    with gpu_kernels(), MetaGpu():
        schedules = record_all(job, device="meta")
    flops = peak_flops("H100") * SUSTAINED * DEFAULTS["cuda"].efficiency
    ideal = replay(job.plan, schedules, flops)
    for link in ("100Gbit", "25Gbit", "10Gbit", "5Gbit"):
        seconds = replay(job.plan, schedules, flops, planning.link_speed(link))
        alone = job.plan.cross_block_bytes / 2 / planning.link_speed(link)
        print(
            f"{link}: {seconds / ideal:.3f} of the ideal {ideal:.2f} s, {alone:.2f} s on the link"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        memory(folder)
        transfers(folder)
