"""The same training with PyTorch's own DDP or FSDP2, each set up for speed. One rank of it:

RANK=0 WORLD_SIZE=2 python -m benchmarks.peers ddp FOLDER STEPS STORE_FILE
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from benchmarks.workload import CLIP, OPTIMIZER, Workload


def ddp(model):
    return DistributedDataParallel(model, gradient_as_bucket_view=True, forward_sync_buffers=False)


def fsdp2(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return model


def adamw(model):
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2]},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, **OPTIMIZER, fused=True)


def train_step(model, optimizer, batch) -> float:
    """This rank's share of the global `batch`. Returns the global loss."""
    ids = batch.chunk(dist.get_world_size())[dist.get_rank()]
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss := loss.detach())
    return loss.item() / dist.get_world_size()


def main(peer, folder, steps, store):
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    workload = Workload(Path(folder), int(steps))
    model = {"ddp": ddp, "fsdp2": fsdp2}[peer](AutoModelForCausalLM.from_pretrained(workload.model))
    optimizer = adamw(model.train())
    for batch in workload.batches():
        start = time.perf_counter()
        loss = train_step(model, optimizer, batch)
        if rank == 0:
            print(json.dumps({"loss": loss, "step_s": time.perf_counter() - start}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
