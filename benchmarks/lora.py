"""Contests of LoRA on SmolLM2-135M, with the default adapter. Skerry runs as the bare runtime."""

import resource
import time
from dataclasses import replace
from functools import partial
from statistics import median

import peft
import torch
import transformers
from transformers import AutoModelForCausalLM

from benchmarks.entrants import bare, in_processes
from benchmarks.race import WARM_UP_STEPS, compare, race
from benchmarks.workload import CLIP, OPTIMIZER
from skerry import JobSpec
from skerry_worker.runtime.bootstrap.cpu import keep_freed_memory

SMOL = "HuggingFaceTB/SmolLM2-135M"
SLOW, FAST = "200mbit", "20gbit"


def lora_one_worker(client, workload, rounds):
    """LoRA on one worker, 512 tokens a step, beside peft with transformers' Trainer"""
    smol = replace(workload, folder=workload.folder / "lora", steps=4, batch=1, seq_len=512)
    smol.write(pretrained=SMOL)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(smol.model), config)
    model.save_pretrained(adapter := smol.folder / "adapter")  # so that all begin alike
    plain, tuned = "peft with Trainer", "The same with Skerry's malloc"
    entrants = {
        "Skerry": partial(bare, *_planned(client, smol, {"adapter": str(adapter)}), smol),
        plain: partial(in_processes, [partial(_trainer, smol, adapter, False)]),
        tuned: partial(in_processes, [partial(_trainer, smol, adapter, True)]),
    }
    records = race(entrants, rounds)
    for rival in (plain, tuned):
        compare(records, ["Skerry"], [rival])
        ours, theirs = (records[name]["peak_memory_bytes"] / 1e9 for name in ("Skerry", rival))
        print(f"  Peak memory: {ours:.2f} GB against {theirs:.2f}, {1 - ours / theirs:.0%} less.")
    return records


def lora_across_blocks(rig, client, workload, rounds):
    """LoRA on two ranks with a block and 512 tokens each, at 200 Mbit/s and on a fast link"""
    steps = WARM_UP_STEPS + 2 * rounds
    smol = replace(workload, folder=workload.folder / "lora2", steps=steps, batch=2, seq_len=512)
    smol.write(pretrained=SMOL)
    job = _planned(client, smol, {}, parallel={"data": 2}, network={"placement": "spread"})
    events = bare(*job, smol, [rig.entrance("a0"), rig.entrance("b0")])
    rate, seen, counter = SLOW, {SLOW: [], FAST: []}, 0
    # One job, whose link changes after each step. A step sends nothing in its forward pass.
    for event in (event for event in events if "step_s" in event):
        before, counter = counter, rig.uplink_bytes()
        if event["step"] > WARM_UP_STEPS:
            seen[rate].append((event["step_s"], event["comm_wait_s"], counter - before))
        rig.set_rate(rate := FAST if rate == SLOW else SLOW)
    rig.set_rate(SLOW)
    seconds = {}
    for rate, figures in seen.items():
        seconds[rate], waiting, sent = map(median, zip(*figures, strict=True))
        times = ", ".join(f"{step_s:.3f}" for step_s, *_ in figures)
        print(
            f"  {rate:8}{seconds[rate]:.3f} s a step, {waiting:.3f} s of it waiting, "
            f"{sent / 1e6:.1f} MB across  ({times})"
        )
    print(f"  The slow link keeps {seconds[FAST] / seconds[SLOW]:.1%} of the speed.")
    return {}


def _planned(client, workload, lora, **sections):
    lora |= {"merge": False}
    spec = JobSpec.parse(workload.spec(checkpoint={"every": None}, lora=lora, **sections))
    return spec, client.plan(spec, upload=False)


def _trainer(workload, adapter, tune_malloc, emit):
    class Report(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.began = time.perf_counter()

        def on_log(self, *_, logs, **__):
            if "loss" in logs:
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
                step_s = time.perf_counter() - self.began
                emit({"loss": logs["loss"], "step_s": step_s, "peak_memory_bytes": peak})

    transformers.utils.logging.disable_progress_bar()
    torch.set_num_threads(1)
    if tune_malloc:
        keep_freed_memory()
    model = AutoModelForCausalLM.from_pretrained(workload.model, dtype=torch.float32)
    arguments = transformers.TrainingArguments(
        workload.folder / "trainer",
        max_steps=workload.steps,
        per_device_train_batch_size=workload.batch,
        train_sampling_strategy="sequential",
        optim="adamw_torch_fused",
        learning_rate=OPTIMIZER["lr"],
        adam_beta1=OPTIMIZER["betas"][0],
        adam_beta2=OPTIMIZER["betas"][1],
        adam_epsilon=OPTIMIZER["eps"],
        weight_decay=OPTIMIZER["weight_decay"],
        lr_scheduler_type="constant",
        max_grad_norm=CLIP,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        use_cache=False,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        peft.PeftModel.from_pretrained(model, adapter, is_trainable=True),
        arguments,
        train_dataset=[
            {"input_ids": ids, "labels": ids} for ids in workload.batches().flatten(0, 1)
        ],
        callbacks=[Report()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
