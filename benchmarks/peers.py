"""The same training with other people's tools, each set up for speed.

A peer takes this rank's model and returns its training step: the global batch in, the loss out.
"""

import os
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.nn.parallel import DistributedDataParallel

from benchmarks.workload import CLIP, OPTIMIZER

BLOCKS = 2


class Step:
    """The usual loop, on this rank's share of the batch."""

    def __init__(self, model):
        self.model, self.optimizer = model, adamw(model)

    def __call__(self, batch):
        ids = own_share(batch)
        with mixed_precision(ids):
            loss = self.model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return mean_over_ranks(loss)


def compiled(model):
    return Step(
        torch.compile(model, backend="inductor" if model.device.type == "cuda" else "eager")
    )


def ddp(model, wire=torch.float32, bucket_cap_mb=None):
    wrapped = _replicated(model, bucket_cap_mb=bucket_cap_mb)
    if wire != torch.float32:
        wrapped.register_comm_hook(wire, _reduce_as)
    return Step(wrapped)


def fsdp2(model, wire=torch.float32, blocks=1, reshard=False):
    ranks, device = dist.get_world_size(), model.device.type
    shape, names = (blocks, ranks // blocks), ("blocks", "block")
    mesh = init_device_mesh(device, shape, mesh_dim_names=names)
    shard = partial(
        fully_shard,
        mesh=mesh if blocks > 1 else mesh["block"],
        mp_policy=MixedPrecisionPolicy(torch.bfloat16 if device == "cuda" else None, wire),
    )
    for layer in model.model.layers:
        shard(layer, reshard_after_forward=reshard)
    shard(model, reshard_after_forward=False)  # the backward pass begins with it
    return Step(model)


hsdp = partial(fsdp2, blocks=BLOCKS)


def deepspeed(model, wire=torch.float32):
    """ZeRO stage 1."""
    os.environ |= {"DS_ACCELERATOR": model.device.type, "LOCAL_RANK": str(model.device.index or 0)}
    from deepspeed import initialize

    config = {
        "train_micro_batch_size_per_gpu": 1,  # only for its own report of throughput
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 2**24},
        "bf16": {"enabled": model.device.type == "cuda"},
        "communication_data_type": "bf16" if wire == torch.bfloat16 else "fp32",
    }
    engine, *_ = initialize(model=model, optimizer=adamw(model), config=config)

    def step(batch):
        ids = own_share(batch)
        loss = engine(input_ids=ids, labels=ids, use_cache=False).loss
        engine.backward(loss)
        engine.step()
        return mean_over_ranks(loss)

    return step


def pipeline(model, microbatch=2):
    """Laid out by hand: a stage in each block under `torch.distributed.pipelining`, DDP inside."""
    shape, device = (BLOCKS, dist.get_world_size() // BLOCKS), model.device
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("stage", "copy"))
    index, copies = mesh["stage"].get_local_rank(), mesh["copy"]
    half = _Half(model, index)
    module = _replicated(half, process_group=copies.get_group()) if copies.size() > 1 else half
    stage = PipelineStage(module, index, BLOCKS, device, group=mesh["stage"].get_group())
    optimizer, schedules = adamw(half), {}

    def step(batch):
        ids, losses = batch.chunk(copies.size())[copies.get_local_rank()], []
        if (count := len(ids) // microbatch) not in schedules:
            schedules[count] = Schedule1F1B(stage, count, _next_token_loss)
        if index == 0:
            schedules[count].step(ids)
        else:
            schedules[count].step(target=ids, losses=losses, return_outputs=False)
        norm = nn.utils.get_total_norm([p.grad for p in half.parameters()])
        sums = torch.stack([norm.square(), sum(losses, norm * 0).detach() / count])
        dist.all_reduce(sums)
        squares, loss = sums / copies.size()
        nn.utils.clip_grads_with_norm_(half.parameters(), CLIP, squares.sqrt())
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def dtensor(model):
    """PyTorch's tensor parallelism, with the vocabulary and the loss split as well."""
    columns, rows = tp.ColwiseParallel, tp.RowwiseParallel
    whole = {"hidden_states": Replicate()}
    plan = {
        "model.embed_tokens": rows(input_layouts=Replicate()),
        # Without these two, each projection would reduce its own input gradient.
        "model.layers.*.self_attn": tp.PrepareModuleInput(
            input_kwarg_layouts=whole, desired_input_kwarg_layouts=whole
        ),
        "model.layers.*.mlp": tp.PrepareModuleInput(
            input_layouts=Replicate(), desired_input_layouts=Replicate()
        ),
        "model.layers.*.self_attn.[qkv]_proj": columns(),
        "model.layers.*.self_attn.o_proj": rows(),
        "model.layers.*.mlp.[gu]*_proj": columns(),
        "model.layers.*.mlp.down_proj": rows(),
        "lm_head": columns(output_layouts=Shard(-1), use_local_output=False),
    }
    tp.parallelize_module(
        model, init_device_mesh(model.device.type, (dist.get_world_size(),)), plan
    )
    optimizer = adamw(model)  # whose two groups are the split parameters and the whole ones

    def step(batch):
        with tp.loss_parallel():
            loss = _next_token_loss(model(input_ids=batch, use_cache=False).logits, batch)
            loss.backward()
        groups = [group["params"] for group in optimizer.param_groups]
        norms = [_whole(nn.utils.get_total_norm([p.grad for p in group])) for group in groups]
        for group in groups:
            nn.utils.clip_grads_with_norm_(group, CLIP, torch.hypot(*norms))
        optimizer.step()
        optimizer.zero_grad()
        return _whole(loss).item()

    return step


def adamw(model):
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2]},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, **OPTIMIZER, fused=True)


def own_share(batch):
    return batch.chunk(dist.get_world_size())[dist.get_rank()]


def mean_over_ranks(loss):
    dist.all_reduce(loss := loss.detach().float())
    return loss.item() / dist.get_world_size()


def mixed_precision(ids):
    return torch.autocast("cuda", torch.bfloat16, enabled=ids.is_cuda)


class _Half(nn.Module):
    def __init__(self, model, index):
        super().__init__()
        self.base, middle = model.model, len(model.model.layers) // 2
        if index == 0:
            self.base.layers, self.head = self.base.layers[:middle], None
            self.base.norm = nn.Identity()
        else:
            self.base.layers, self.head = self.base.layers[middle:], model.lm_head
            self.base.embed_tokens = nn.Identity()

    def forward(self, inputs):
        hidden = self.base(input_ids=inputs, use_cache=False).last_hidden_state
        return self.head(hidden) if self.head else hidden


def _replicated(module, **options):
    return DistributedDataParallel(module, gradient_as_bucket_view=True, **options)


def _reduce_as(wire, bucket):
    """DDP's own bf16 hook refuses to run without NCCL."""
    full = bucket.buffer()
    bucket.set_buffer(full.to(wire))
    return allreduce_hook(None, bucket).then(lambda done: full.copy_(done.value()))


def _next_token_loss(logits, ids):
    labels = nn.functional.pad(ids[:, 1:], (0, 1), value=-100)
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def _whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
