"""Builds a rank's model, optimizer and pipeline, and tells each what it needs of the others."""

from functools import partial
from typing import Any

import torch
from torch import nn

from skerry.spec import JobSpec
from skerry_worker.errors import InputError
from skerry_worker.runtime.bootstrap.mesh import Mesh
from skerry_worker.runtime.distopt.buckets import Sharing
from skerry_worker.runtime.distopt.optimizer import DistributedAdamW, Settings
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.pieces import Copies, RankModel
from skerry_worker.runtime.models.split_model import Layout, SplitModel
from skerry_worker.runtime.models.whole_model import WholeModel
from skerry_worker.runtime.mp.sync import TensorSync

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def build_model(spec: JobSpec, blueprint: Blueprint, mesh: Mesh) -> RankModel:
    plan, train = mesh.plan, spec.train
    model: RankModel
    if blueprint.family:
        layout = Layout(
            mesh.tensor,
            mesh.sequence,
            mesh.pipeline,
            plan.stages,
            mesh.device,
            spec.mp.async_allreduce,
            spec.data.seq_len,
        )
        model = SplitModel(blueprint, blueprint.family, layout, train.seed)
    else:
        dtype = DTYPES[plan.precision]
        model = WholeModel(blueprint, mesh.device, dtype, train.seed, mesh.tensor)
    if train.activation_checkpointing:
        if not model.module.supports_gradient_checkpointing:
            message = f"transformers cannot do this for {blueprint.config.model_type} models."
            raise InputError("train.activation_checkpointing", message)
        model.module.gradient_checkpointing_enable({"use_reentrant": False})
    if train.compile:
        for layer in model.layers or [model.module]:
            layer.forward = torch.compile(layer.forward)
    return model


def build_optimizer(
    spec: JobSpec, model: RankModel, mesh: Mesh, sync: TensorSync
) -> DistributedAdamW:
    adam, distopt, plan = spec.optimizer, spec.distopt, mesh.plan
    settings = Settings(
        betas=adam.betas,
        eps=adam.eps,
        weight_decay=adam.weight_decay,
        overlap_grad_sync=distopt.overlap_grad_sync,
        overlap_param_sync=distopt.overlap_param_sync,
        bucket_cap_mb=plan.bucket_cap_mb,
        shard=distopt.shard,
        dtype=DTYPES[plan.precision],
        grad_sync_dtype=DTYPES[distopt.grad_sync_dtype],
        param_sync_dtype=DTYPES[distopt.param_sync_dtype or plan.precision],
        cross_block_dtype=DTYPES[distopt.cross_block_dtype or distopt.grad_sync_dtype],
    )
    sharings = _sharings(mesh, sync)
    parameters = [
        (piece.parameter, sharings.get(piece.copies, Sharing())) for piece in model.pieces
    ]
    optimizer = DistributedAdamW(parameters, settings, mesh.replicas, mesh.device)
    if settings.overlap_param_sync:
        for module, held in model.units:
            module.register_forward_pre_hook(partial(_wait_for, optimizer, held))
    return optimizer


def _sharings(mesh: Mesh, sync: TensorSync) -> dict[Copies, Sharing]:
    """How the copies of a parameter agree: after the replicas' sum, and so shard by shard."""
    tied = Sharing(mesh.embedding.index == 0, on_gradient=mesh.embedding.all_reduce)
    if mesh.tensor.size == 1:
        return {"tied": tied}
    settings = sync.settings
    in_tensor_group = partial(
        Sharing,
        counted=mesh.tensor.index == 0,
        on_value=sync.equalize if settings.sync_param else None,
        on_moment=sync.equalize if settings.sync_moment else None,
    )
    return {
        "tied": tied,
        "replicated": in_tensor_group(on_gradient=sync.equalize if settings.sync_grad else None),
        "partial": in_tensor_group(on_gradient=mesh.tensor.all_reduce),
    }


def _wait_for(optimizer: DistributedAdamW, parameters: list[nn.Parameter], *_: Any) -> None:
    optimizer.wait_for(parameters)
