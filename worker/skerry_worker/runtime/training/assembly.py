"""Chooses what varies between jobs: the model, the objective and the exchange across blocks."""

import torch

from skerry.rules.replicas import Dtypes
from skerry.spec import JobSpec
from skerry_worker.errors import InputError
from skerry_worker.runtime.bootstrap.mesh import Mesh
from skerry_worker.runtime.devices import DTYPES
from skerry_worker.runtime.distopt.exchange import ExactExchange, Exchange
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.pieces import RankModel
from skerry_worker.runtime.models.split_model import Layout, SplitModel
from skerry_worker.runtime.models.whole_model import WholeModel
from skerry_worker.runtime.objectives.next_token import NextToken
from skerry_worker.runtime.objectives.objective import Objective
from skerry_worker.runtime.objectives.router_loss import RouterLoss, WithRouterLoss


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


def build_objective(model: RankModel) -> Objective:
    router = RouterLoss.of(model.module)
    return WithRouterLoss(NextToken(), router) if router else NextToken()


def build_exchange(spec: JobSpec, mesh: Mesh) -> Exchange:
    dtype = DTYPES[Dtypes.of(spec.distopt, mesh.plan.precision).cross_block]
    return ExactExchange(mesh.replicas, dtype, divides_state=spec.distopt.shard == "all")
