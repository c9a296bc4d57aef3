"""The judge of every layout: a plain PyTorch loop in one process, on the stock model.

It shares with the runtime the samples, the first weights, the choice of what trains, the learning
rates and its way to transformers' balancing loss of one layer. LoRA is peft's.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.parametrize import remove_parametrizations

from skerry.messages.dataset import Dataset
from skerry.spec import JobSpec
from skerry_worker.corpus.samples.reader import Samples
from skerry_worker.errors import InputError
from skerry_worker.runtime.distopt.optimizer import learning_rate
from skerry_worker.runtime.lora.selection import Selection, select
from skerry_worker.runtime.lora.stock import train_rows
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.families import family_of
from skerry_worker.runtime.models.loading import load_whole
from skerry_worker.runtime.models.rope import forget_earlier_calls
from skerry_worker.runtime.objectives.router_loss import METRIC, RouterLoss
from skerry_worker.runtime.objectives.routing import LOAD, busiest_load


@dataclass(frozen=True)
class Reference:
    losses: list[float | None]
    """None for a step without a target, as in `grad_norms`."""
    grad_norms: list[float | None]
    metrics: list[dict[str, float]]
    held_out_loss: float | None
    """After the last step."""
    model: Any


def initial_model(spec: JobSpec, storage: str) -> Any:
    """With `lora.adapter` merged into it."""
    with _partly_trained(model := _base_model(spec, storage), spec, storage):
        return model


def _base_model(spec: JobSpec, storage: str) -> Any:
    blueprint, seed = Blueprint.read(spec.model, storage), spec.train.seed
    model = load_whole(blueprint, seed)
    forget_earlier_calls(model)
    if getattr(blueprint.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the fused kernel would leave the cap out
    return model


@contextmanager
def _partly_trained(model: Any, spec: JobSpec, storage: str) -> Iterator[None]:
    """Inside, the model is peft's, or frozen in part. Afterwards all is merged into its weights."""
    if not spec.lora and not spec.model.freeze:
        yield
        return
    selection = select(spec, Blueprint.read(spec.model, storage))
    with (_with_peft if spec.lora else _frozen)(model, selection):
        yield


@contextmanager
def _with_peft(model: Any, selection: Selection) -> Iterator[None]:
    try:
        import peft
    except ModuleNotFoundError as error:
        message = "its reference is peft's model, and peft is missing. Run: pip install peft"
        raise InputError("lora", message) from error
    adapted = peft.get_peft_model(model, peft.LoraConfig(**selection.peft_settings()))
    first = {rows.name: (rows.name, selection.first_rows(rows)) for rows in selection.new_rows}
    for target in selection.targets:
        values = target.to_peft(*selection.first_values(target))
        first.update(zip(target.keys, zip(target.names, values, strict=True), strict=True))
    for key, parameter in model.named_parameters():
        if parameter.requires_grad:
            name, value = first.pop(key.replace(".default", ""))
            parameter.requires_grad_(name in selection.trained).data.copy_(value)
    assert not first, f"peft did not make {min(first)}"
    yield
    adapted.merge_and_unload()


@contextmanager
def _frozen(model: Any, selection: Selection) -> Iterator[None]:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in selection.trained)
    users = []
    for rows in selection.new_rows:
        table, values = model.get_parameter(rows.weight), nn.Parameter(selection.first_rows(rows))
        for module in [m for m in model.modules() if getattr(m, "weight", None) is table]:
            train_rows(module, rows, values)
            users.append(module)
    yield
    for module in users:
        remove_parametrizations(module, "weight")


def train(spec: JobSpec, dataset: Dataset, storage: str) -> Reference:
    """Without dropout, in fp32 but for two long sums."""
    with _partly_trained(model := _base_model(spec, storage), spec, storage):
        return _train(model.eval(), spec, dataset, Samples(dataset, storage))


def _train(model: Any, spec: JobSpec, dataset: Dataset, samples: Samples) -> Reference:
    adam, size, steps = spec.optimizer, spec.train.global_batch_size, dataset.steps
    groups: list[dict[str, Any]] = [
        {"params": [p for p in model.parameters() if p.ndim >= 2]},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(
        groups, betas=adam.betas, eps=adam.eps, weight_decay=adam.weight_decay
    )
    losses, metrics = [], []
    norms: list[float | None] = []
    for step in range(1, steps + 1):
        batch = samples.train((step - 1) * size, step * size)
        with _choices(model) as chosen:
            metrics.append(mean_losses(model, batch))
        if chosen:
            metrics[-1][LOAD] = busiest_load(torch.stack(list(chosen.values())))
        losses.append(metrics[-1].pop("loss", None))
        if losses[-1] is None:  # a step without a target is skipped
            norms.append(None)
            continue
        limit = adam.clip_grad_norm or torch.inf
        # In fp64: an fp32 norm of a large matrix is itself off by more than the tolerance.
        squares = [p.grad.double().square().sum() for p in model.parameters() if p.grad is not None]
        norm = torch.stack(squares).sum().sqrt()
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), limit, norm.float())
        norms.append(norm.item())
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(adam, step, steps)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        count = dataset.eval_samples
        held_out = mean_losses(model, samples.eval(0, count)).get("loss") if count else None
    return Reference(losses, norms, metrics, held_out, model)


@contextmanager
def _choices(model: Any) -> Iterator[dict[Any, Tensor]]:
    """For each layer of a mixture that can be split, how many tokens chose each expert."""
    counts: dict[Any, Tensor] = {}

    def count(experts: Any, inputs: tuple[Tensor, ...]) -> None:
        new = inputs[1].flatten().bincount(minlength=experts.num_experts)
        counts[experts] = counts.get(experts, 0) + new

    with ExitStack() as hooks:
        for module in model.modules() if family_of(model.config) else ():
            if type(module).__name__.endswith("Experts"):
                hooks.enter_context(module.register_forward_pre_hook(count))
        yield counts


def mean_losses(model: Any, samples: np.ndarray) -> dict[str, float]:
    """Runs each document alone, and adds the objective's gradient if gradients are on.

    Returns the loss and the metrics, or nothing where there is no target.
    """
    router, means = RouterLoss.of(model), defaultdict[str, float](float)
    options = {"output_router_logits": True} if router else {}
    targets = int((samples[2] >= 0).sum())
    for ids, positions, labels in torch.from_numpy(samples).long().unbind(1):
        if not (weight := int((labels >= 0).sum())):
            continue
        bounds = [*(positions == 0).nonzero().flatten().tolist(), len(ids)]
        if not ids[bounds[-2] :].any() and (labels[bounds[-2] :] < 0).all():
            bounds.pop()  # padding
        outputs = [
            model(input_ids=ids[None, start:stop], use_cache=False, **options)
            for start, stop in pairwise(bounds)
        ]
        logits: Tensor = torch.cat([output.logits[0] for output in outputs])
        # In fp64: over GPT-2's vocabulary, an fp32 softmax is soon off by more than the tolerance.
        objective = cross_entropy(logits.double(), labels[: len(logits)], reduction="sum") / targets
        means["loss"] += objective.item()
        if router:
            layers = zip(*(output.router_logits for output in outputs), strict=True)
            losses = torch.stack([router.of_layer(torch.cat(layer)) for layer in layers])
            balance = losses.mean() * weight / targets
            means[METRIC] += balance.item()
            objective = objective + router.coefficient * balance
        if objective.requires_grad:
            objective.backward()
    return dict(means)
