"""Jobs must give what the plain loop gives on the CPU."""

from importlib.util import find_spec

import torch

from benchmarks.check_gpu.bench import Skipped, each
from skerry_worker.runtime.training.loop import start
from tests.runtime.models import tiny
from tests.runtime.pool import tidy

EXACT, ROUNDED = 1e-4, 3e-2
OVERLAPS = {"mp": {"async_allreduce": True}, "distopt": {"overlap_param_sync": True}}
UNLISTED = {
    "model_type": "cohere",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.08,
    "logit_scale": 0.5,
}


def fp32(bench):
    return judged(bench, bench.train())


def bf16(bench):
    return judged(bench, bench.train(train={"precision": "bf16"}))


def other_models(bench):
    # A padding token's embedding starts at zero, where a norm magnifies bf16's rounding.
    gemma = tiny("gemma2", head_dim=16, pad_token_id=None)
    configs = {"Gemma 2": gemma, "GPT-2": tiny("gpt2"), "Cohere": UNLISTED}
    train = {"precision": "bf16"}
    return _all(
        bench, {name: {"model": {"config": c}, "train": train} for name, c in configs.items()}
    )


def lora(bench):
    if not find_spec("peft"):
        raise Skipped("Its judge is peft: pip install peft.")
    job = {"lora": {"r": 4}, "optimizer": {"clip_grad_norm": 0.01}}
    rounded = {"precision": "bf16", "activation_checkpointing": True}
    model = {"config": tiny("llama"), "add_tokens": ["north"]}
    jobs = {"LoRA": job, "new tokens in bf16": job | {"model": model, "train": rounded}}
    return _all(bench, jobs)


def other_layers(bench):
    """Only in bf16 does a GPU take the grouped product of experts."""
    families = {
        "experts in bf16": ("qwen3_moe", "bf16"),
        "sinks": ("gpt_oss", "fp32"),
        "latent attention": ("deepseek_v3", "fp32"),
        "delta nets": ("qwen3_5_text", "fp32"),
        "shared keys": ("gemma4_text", "fp32"),
    }
    jobs = {
        name: {"model": {"config": tiny(family)}, "train": {"precision": precision, "steps": 3}}
        for name, (family, precision) in families.items()
    }
    jobs["DPO in bf16"] = {"objective": "dpo", "train": {"precision": "bf16", "steps": 3}}
    return _all(bench, jobs)


def two_ranks(bench):
    rounded = {"precision": "bf16", "activation_checkpointing": True}
    jobs = {
        "data": {"parallel": {"data": 2}},
        "data across blocks": {"parallel": {"data": 2}, "blocks": [1, 1]},
        "tensor": {"parallel": {"tensor": 2}},
        "pipeline": {"parallel": {"pipeline": 2}, "blocks": [1, 1]},
        "sequence in bf16": {"parallel": {"sequence": 2}, "train": rounded},
        "sharded, partly frozen": {
            "model": {"config": tiny("llama"), "freeze": ["*.1.mlp.*"]},
            "parallel": {"data": 2},
            "distopt": {"shard_params": True},
        },
        "experts": {"model": {"config": tiny("qwen3_moe")}, "parallel": {"data": 2, "expert": 2}},
        "halving": {
            "parallel": {"data": 2},
            "train": {"device_microbatch_size": "auto"},
            "body": short_of_memory,
        },
    }
    found = _all(bench, {name: OVERLAPS | job for name, job in jobs.items()})
    return f"On one GPU. {found}" if bench.gpus == 1 else found


def more_gpus(bench):
    if bench.gpus < 4:
        raise Skipped("It needs four GPUs.")
    half = 4 if bench.gpus >= 8 else 2
    job = {"blocks": [half, half], "resources": {"workers": 2 * half}, **OVERLAPS}
    layouts = {
        "tensor x pipeline": {"tensor": 2, "pipeline": 2},
        "data x sequence": {"sequence": 2},
    }
    found = _all(bench, {name: job | {"parallel": degrees} for name, degrees in layouts.items()})
    return f"On {2 * half} GPUs. {found}"


@tidy
def short_of_memory(request, emit):
    """The last rank has room for two samples. A job that holds more must halve them, or fail."""

    def allocate(_, inputs):
        if len(inputs[0]) > 2:
            torch.empty(2**50, dtype=torch.uint8, device=inputs[0].device)

    loop = start(request, emit)
    assert loop.trainer.batches.size > 2
    if loop.mesh.rank == loop.mesh.world.size - 1:
        loop.trainer.model.layers[0].register_forward_pre_hook(allocate)
    loop.run()


def judged(bench, run):
    return _verdict(_gap(bench, run))


def _all(bench, jobs):
    gaps = each(jobs, lambda job: _gap(bench, bench.train(**job)))
    return f"{_verdict(max(gaps))} That is for {', '.join(jobs)}."


def _gap(bench, run):
    bench.lab.assert_reference(run, EXACT if run.job.plan.precision == "fp32" else ROUNDED)
    expected = bench.lab.reference(run.job).losses
    return max(abs(ours / theirs - 1) for ours, theirs in zip(run.curve(), expected, strict=True))


def _verdict(gap):
    return f"The loss is within {gap:.0e} of the plain loop's."
