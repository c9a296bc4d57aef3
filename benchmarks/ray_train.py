"""The same training under Ray Train, one worker in each block, with its fault tolerance on.

python -m benchmarks.ray_train FOLDER NAME STEPS CHECKPOINT_EVERY

Rank 0 appends a JSON line to FOLDER/NAME.jsonl for each step.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import ray
import torch
import torch.distributed as dist
from ray import train
from ray.train.torch import TorchTrainer

ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "eth0",
    # By default it looks at its workers every 2 s, and notices a death that much later.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
}


def work(config):
    # Here, so that the driver and the controller don't pay for importing transformers.
    from transformers import AutoModelForCausalLM

    from benchmarks.peers import ddp
    from benchmarks.workload import small_workload

    torch.set_num_threads(1)
    workload = small_workload(Path(config["folder"]), config["steps"])
    train_step = ddp(AutoModelForCausalLM.from_pretrained(workload.model).train())
    model, optimizer, done = train_step.model, train_step.optimizer, 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            done, weights, moments = torch.load(Path(folder, "state.pt"))
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    pids = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    for step, batch in enumerate(workload.batches()[done:], done + 1):
        loss = train_step(batch)
        if dist.get_rank() == 0:
            with Path(config["record"]).open("a") as record:
                line = {"step": step, "loss": loss, "time": time.time(), "pids": pids}
                print(json.dumps(line), file=record)
        if step % config["every"] == 0:
            with tempfile.TemporaryDirectory() as folder:
                state = step, model.state_dict(), optimizer.state_dict()
                if is_first := dist.get_rank() == 0:
                    torch.save(state, Path(folder, "state.pt"))
                train.report({}, train.Checkpoint.from_directory(folder) if is_first else None)


def main(folder, name, steps, every):
    os.environ.update(ENVIRONMENT)
    ray.init(runtime_env={"env_vars": ENVIRONMENT})
    config = {"folder": folder, "steps": int(steps), "every": int(every)}
    TorchTrainer(
        work,
        train_loop_config=config | {"record": f"{folder}/{name}.jsonl"},
        scaling_config=train.ScalingConfig(
            num_workers=2, label_selector=[{"skerry/block": block} for block in "ab"]
        ),
        run_config=train.RunConfig(
            name, f"{folder}/ray-train", failure_config=train.FailureConfig(max_failures=3)
        ),
    ).fit()


if __name__ == "__main__":
    main(*sys.argv[1:])
