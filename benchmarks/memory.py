"""Each rank's peak memory beside what its layout implies, while loading, training and exporting.

python -m benchmarks.memory

The batch is tiny, so nearly all memory is weights, gradients and optimizer state. The measure is
the kernel's high-water mark of resident memory, less the process's size before it had a model.
"""

import re
import tempfile
from pathlib import Path

import torch

from benchmarks.workload import Workload
from skerry_worker.runtime.export.folder import export
from skerry_worker.runtime.training.loop import start
from tests.runtime.lab import Lab

LLAMA_426M = {
    "vocab_size": 32000,
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
}
LAYOUTS = [
    ({"data": 2}, "fp32", True),
    ({"tensor": 2, "pipeline": 2}, "fp32", True),
    ({"data": 2, "tensor": 2}, "bf16", True),
    ({"tensor": 4}, "fp32", False),
]


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(request, emit):
    def peak():
        since_last_call = resident("VmHWM") - empty
        Path("/proc/self/clear_refs").write_text("5")
        return since_last_call

    empty = resident("VmRSS")
    loop = start(request, emit)
    peaks = [peak()]
    loop.step(1)
    loop.step(2)
    peaks.append(peak())
    export(loop.trainer, loop.blueprint, request.output)
    loop.mesh.world.barrier()
    return [*peaks, peak()]


def main():
    print(
        f"{'Layout':44} {'Implied':>8}  Peak over implied, on the worst rank: load, train, export"
    )
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(folder)
        workload = Workload(Path(folder), 2, batch=2, seq_len=8).write(LLAMA_426M, torch.bfloat16)
        for parallel, precision, pretrained in LAYOUTS:
            spec = workload.spec(
                data={"eval": None},
                train={"precision": precision, "device_microbatch_size": 1},
                distopt={"bucket_cap_mb": "auto"},
                parallel=parallel,
            )
            if not pretrained:
                spec["model"] = {"config": {"model_type": "llama", **LLAMA_426M}}
            run = lab.train(measure, **spec)
            implied = [rank.state_bytes for rank in run.job.plan.ranks]
            ratios = [
                [peak / implied[rank] for peak in peaks] for rank, peaks in run.results.items()
            ]
            worst = "  ".join(f"{max(phase):.2f}" for phase in zip(*ratios, strict=True))
            name = ", ".join([*(f"{k} {v}" for k, v in parallel.items()), precision])
            name += "" if pretrained else ", from scratch"
            print(f"{name:44} {max(implied) / 1e9:5.2f} GB  {worst}", flush=True)


if __name__ == "__main__":
    main()
