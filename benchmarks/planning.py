"""Time the planner on large clusters with `parallel: auto`.

python -m benchmarks.planning [--repeats 7]
"""

import argparse
import statistics
import time

from skerry.cluster import Node
from skerry.spec import JobSpec
from skerry_service.planning import plan
from tests.planning.cases import LLAMA_70B

BLOCKS, NODES_PER_BLOCK, GPUS_PER_NODE = 32, 16, 8


def cluster(busy: bool) -> list[Node]:
    """If busy, every third node has some of its GPUs taken."""
    return [
        Node(
            id=f"{block}-{node}",
            address=f"10.0.{block}.{node + 1}",
            block=f"block-{block}",
            gpus=GPUS_PER_NODE,
            free_gpus=(block + node) % GPUS_PER_NODE if busy and node % 3 == 0 else GPUS_PER_NODE,
            gpu_memory_bytes=80 * 2**30,
        )
        for block in range(BLOCKS)
        for node in range(NODES_PER_BLOCK)
    ]


def measure(name: str, workers: int | None, nodes: list[Node], repeats: int) -> None:
    spec = JobSpec.parse(
        {
            "model": {"config": {"model_type": "llama"}},
            "data": {"train": "corpus.jsonl", "seq_len": 4096},
            "train": {"steps": 1, "global_batch_size": 4096},
            "parallel": "auto",
            "resources": {"workers": workers},
        }
    )
    wall, cpu = [], []
    for _ in range(repeats):
        started, used = time.perf_counter(), time.process_time()
        chosen = plan(spec, LLAMA_70B, nodes)
        wall.append(time.perf_counter() - started)
        cpu.append(time.process_time() - used)
    medians = "".join(f"{statistics.median(times):>8.3f}" for times in (wall, cpu))
    print(f"{name:<28}{medians}  {chosen.parallel}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the planner on 4,096 GPUs in 32 blocks.")
    parser.add_argument("--repeats", type=int, default=7)
    repeats = parser.parse_args().repeats
    print(f"{'Median seconds':<28}{'wall':>8}{'CPU':>8}  layout")
    measure("4,096 workers", 4096, cluster(busy=False), repeats)
    measure("2,048 workers, busy cluster", 2048, cluster(busy=True), repeats)
    measure("the fewest that fit", None, cluster(busy=False), repeats)


if __name__ == "__main__":
    main()
