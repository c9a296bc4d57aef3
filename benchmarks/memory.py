"""Each rank's peak memory beside what its layout implies, while loading, training and exporting.

python -m benchmarks.memory [WORD]...    # only the layouts that have one of the words

The batch is tiny, so nearly all memory is weights, gradients and optimizer state. The measure is
the kernel's high-water mark of resident memory, less the process's size before it had a model.
"""

import re
import sys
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
MIXTURE_435M = {
    **LLAMA_426M,
    "hidden_size": 512,
    "num_hidden_layers": 16,
    "num_experts": 64,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
}
MODELS = {
    "llama": {"model_type": "llama", **LLAMA_426M},
    "mixture": {"model_type": "qwen3_moe", **MIXTURE_435M},
    "unlisted": {"model_type": "olmo", "eos_token_id": 2, **LLAMA_426M},
}
SHARDED = {"parallel": {"data": 4}, "distopt": {"shard_params": True}}
EXPERTS = {"parallel": {"data": 2, "expert": 2, "tensor": 2}}
BF16 = {"train": {"precision": "bf16"}}
LAYOUTS = {  # the model, whether it is pretrained, and the job's sections
    "data 2, fp32": ("llama", True, {"parallel": {"data": 2}}),
    "tensor 2, pipeline 2, fp32": ("llama", True, {"parallel": {"tensor": 2, "pipeline": 2}}),
    "data 2, tensor 2, bf16": ("llama", True, {"parallel": {"data": 2, "tensor": 2}, **BF16}),
    "tensor 4, fp32, from scratch": ("llama", False, {"parallel": {"tensor": 4}}),
    "sharded 4, fp32": ("llama", True, SHARDED),
    "sharded 4, fp32, LoRA": ("llama", True, {**SHARDED, "lora": {}}),
    "sharded 4, fp32, LoRA, unlisted": ("unlisted", True, {**SHARDED, "lora": {}}),
    "expert 2, tensor 2, fp32": ("mixture", True, EXPERTS),
    "expert 2, tensor 2, fp32, from scratch": ("mixture", False, EXPERTS),
}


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
        workload, written = Workload(Path(folder), 2, batch=4, seq_len=8), None
        for name, (model, pretrained, sections) in LAYOUTS.items():
            if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
                continue
            if written != model:
                workload.write(MODELS[written := model], torch.bfloat16)
            spec = workload.spec(
                data={"eval": None},
                train={"precision": "fp32", "device_microbatch_size": 1},
                distopt={"bucket_cap_mb": "auto"},
            )
            spec |= {key: spec.get(key, {}) | given for key, given in sections.items()}
            if not pretrained:
                spec["model"] = {"config": MODELS[model]}
            run = lab.train(measure, **spec)
            implied = [rank.state_bytes for rank in run.job.plan.ranks]
            ratios = [
                [peak / implied[rank] for peak in peaks] for rank, peaks in run.results.items()
            ]
            worst = "  ".join(f"{max(phase):.2f}" for phase in zip(*ratios, strict=True))
            print(f"{name:44} {max(implied) / 1e9:5.2f} GB  {worst}", flush=True)


if __name__ == "__main__":
    main()
