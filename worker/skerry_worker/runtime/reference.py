"""The judge of every layout: a plain PyTorch loop in one process, on the stock model.

It shares with the runtime the samples, the first weights, the choice of what trains, the learning
rates, its way to transformers' balancing loss of one layer, and a plugin's `terms`. LoRA is peft's.
Blocks that train apart take turns on the one model.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, softplus
from torch.nn.utils.parametrize import remove_parametrizations

from skerry.messages.dataset import Dataset
from skerry.rules.cohorts import Cohort
from skerry.rules.merges import Merging
from skerry.spec import JobSpec
from skerry.spec.sections import OptimizerSpec
from skerry_worker.corpus.samples.reader import Samples
from skerry_worker.errors import InputError
from skerry_worker.runtime.distopt.optimizer import learning_rate
from skerry_worker.runtime.lora.selection import Selection, select
from skerry_worker.runtime.lora.stock import train_rows
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.families import family_of
from skerry_worker.runtime.models.loading import load_whole
from skerry_worker.runtime.models.rope import forget_earlier_calls
from skerry_worker.runtime.objectives.dpo import Dpo
from skerry_worker.runtime.objectives.loading import load_definition
from skerry_worker.runtime.objectives.plugin import Answers, PairObjective, Terms, TokenObjective
from skerry_worker.runtime.objectives.router_loss import METRIC, RouterLoss
from skerry_worker.runtime.objectives.routing import LOAD, busiest_load

Orders = dict[Tensor, Tensor]
"""Where each element of one of peft's parameters lies in the runtime's flattened tensor."""
Losses = Callable[[np.ndarray], dict[str, float]]
"""`mean_losses` or `pair_losses`, of the one model."""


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
    with _to_train(spec, storage) as (model, _):
        return model


@contextmanager
def _to_train(spec: JobSpec, storage: str) -> Iterator[tuple[Any, Orders]]:
    """Inside, the model may be peft's, or frozen in part. Afterwards all is merged into it."""
    blueprint = Blueprint.read(spec.model, storage)
    model = load_whole(blueprint, spec.train.seed)
    forget_earlier_calls(model)
    if getattr(blueprint.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the fused kernel would leave the cap out
    if not spec.has_frozen_weights:
        yield model, {}
        return
    with (_with_peft if spec.lora else _frozen)(model, select(spec, blueprint)) as orders:
        yield model, orders


@contextmanager
def _with_peft(model: Any, selection: Selection) -> Iterator[Orders]:
    try:
        import peft
    except ModuleNotFoundError as error:
        message = "its reference is peft's model, and peft is missing. Run: pip install peft"
        raise InputError("lora", message) from error
    adapted = peft.get_peft_model(model, peft.LoraConfig(**selection.peft_settings()))
    first = {rows.name: (rows.name, selection.first_rows(rows)) for rows in selection.new_rows}
    by_name: dict[str, Tensor] = {}
    orders: Orders = {}
    for target in selection.targets:
        by_name.update(zip(target.names, target.to_peft(*map(_order, target.shapes)), strict=True))
        values = target.to_peft(*selection.first_values(target))
        first.update(zip(target.keys, zip(target.names, values, strict=True), strict=True))
    for key, parameter in model.named_parameters():
        if parameter.requires_grad:
            name, value = first.pop(key.replace(".default", ""))
            parameter.requires_grad_(name in selection.trained).data.copy_(value)
            orders[parameter] = by_name.get(name, _order(parameter.shape))
    assert not first, f"peft did not make {min(first)}"
    yield orders
    adapted.merge_and_unload()


@contextmanager
def _frozen(model: Any, selection: Selection) -> Iterator[Orders]:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in selection.trained)
    users = []
    for rows in selection.new_rows:
        table, values = model.get_parameter(rows.weight), nn.Parameter(selection.first_rows(rows))
        for module in [m for m in model.modules() if getattr(m, "weight", None) is table]:
            train_rows(module, rows, values)
            users.append(module)
    yield {}
    for module in users:
        remove_parametrizations(module, "weight")


def train(
    spec: JobSpec, dataset: Dataset, storage: str, cohorts: Sequence[Cohort] = ()
) -> Reference:
    """Without dropout, in fp32 but for two long sums. Two `cohorts` or more train apart."""
    with _to_train(spec, storage) as (model, orders):
        samples, size = Samples(dataset, storage), spec.train.global_batch_size
        losses_of = _losses(spec, model.eval(), samples, dataset)
        first, merging = _Block(model, losses_of, spec.optimizer), Merging.of(spec, dataset.steps)
        apart, steps = None, []
        for step in range(1, dataset.steps + 1):
            if len(cohorts) > 1 and step == merging.warmup + 1:
                apart = _Apart(first, cohorts, merging, orders)
            batch = samples.train((step - 1) * size, step * size)
            lr = learning_rate(spec.optimizer, step, dataset.steps)
            steps.append(
                apart.step(batch, lr, step, dataset.steps) if apart else first.step(batch, lr)
            )
        with torch.no_grad():
            if apart:
                apart.average()
            count = dataset.eval_samples
            held_out = losses_of(samples.eval(0, count)).get("loss") if count else None
        losses, norms = ([s.pop(name, None) for s in steps] for name in ("loss", "grad_norm"))
        return Reference(losses, norms, steps, held_out, model)


def _losses(spec: JobSpec, model: Any, samples: Samples, dataset: Dataset) -> Losses:
    """Call it before the first update."""
    definition = load_definition(spec.objective)
    if not isinstance(definition, PairObjective):
        return partial(mean_losses, model, definition=definition)
    before = defaultdict[bytes, float](lambda: torch.nan)
    used = samples.train(0, dataset.steps * spec.train.global_batch_size)
    used = np.concatenate([used, samples.eval(0, dataset.eval_samples)], axis=1)
    with torch.no_grad():
        for side in used.reshape(3, -1, used.shape[3]).swapaxes(0, 1):
            if definition.uses_reference and side.tobytes() not in before:
                before[side.tobytes()] = _run(model, side)[0].sum().item()
    return partial(pair_losses, model, definition, lambda side: before[side.tobytes()])


class _Block:
    """The model's trained weights, with their optimizer."""

    def __init__(self, model: Any, losses: Losses, adam: OptimizerSpec) -> None:
        self.model, self.losses, self.adam = model, losses, adam
        self.weights = [p for p in model.parameters() if p.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.weights if p.ndim >= 2]},
            {"params": [p for p in self.weights if p.ndim < 2], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(
            groups, betas=adam.betas, eps=adam.eps, weight_decay=adam.weight_decay
        )

    def step(self, batch: np.ndarray, lr: float) -> dict[str, float]:
        """Returns the loss, the gradient's norm and the metrics."""
        with _choices(self.model) as chosen:
            figures = self.losses(batch)
        if chosen:
            figures[LOAD] = busiest_load(torch.stack(list(chosen.values())))
        if "loss" not in figures:  # a step without a target is skipped
            return figures
        limit = self.adam.clip_grad_norm or torch.inf
        # In fp64: an fp32 norm of a large matrix is itself off by more than the tolerance.
        squares = [p.grad.double().square().sum() for p in self.weights if p.grad is not None]
        norm = torch.stack(squares).sum().sqrt()
        torch.nn.utils.clip_grads_with_norm_(self.weights, limit, norm.float())
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()
        return figures | {"grad_norm": norm.item()}


class _Apart:
    """Streaming DiLoCo on whole tensors, with a mask for each fragment."""

    def __init__(
        self, first: _Block, cohorts: Sequence[Cohort], merging: Merging, orders: Orders
    ) -> None:
        self.cohorts, self.merging, self.weights = cohorts, merging, first.weights
        self.blocks = [_Block(first.model, first.losses, first.adam) for _ in cohorts]
        for block in self.blocks:
            block.optimizer.load_state_dict(deepcopy(first.optimizer.state_dict()))
        self.own = [[p.detach().clone() for p in self.weights] for _ in cohorts]
        self.outer = [p.detach().clone() for p in self.weights]
        self.momentum = [torch.zeros_like(p) for p in self.outer]
        orders = {p: orders.get(p, _order(p.shape)) for p in self.weights}
        self.fragments = [((o + 1) * merging.every - 1) // o.numel() for o in orders.values()]
        self.drifts: dict[int, list[list[Tensor]]] = {}
        """By the step after which they left, the weight and the block."""

    def step(self, batch: np.ndarray, lr: float, step: int, steps: int) -> dict[str, float]:
        """Returns the blocks' figures, weighed by their targets or pairs."""
        means = defaultdict[str, float](float)
        for block, own, cohort in zip(self.blocks, self.own, self.cohorts, strict=True):
            for parameter, values in zip(self.weights, own, strict=True):
                parameter.data = values
            part = batch[:, cohort.samples]
            for name, value in block.step(part, lr).items():
                means[name] += value * _count(part) / _count(batch)
        if step + self.merging.delay <= steps:
            self.drifts[step] = [
                [(outer - own[at]) * self._mask(at, step) for own in self.own]
                for at, outer in enumerate(self.outer)
            ]
        left = step - self.merging.delay
        for at, drifts in enumerate(self.drifts.pop(left, [])):
            self._merge(at, self._mask(at, left), drifts)
        return dict(means)

    def average(self) -> None:
        for at, parameter in enumerate(self.weights):
            parameter.data = self._mean([own[at] for own in self.own])

    def _merge(self, at: int, mask: Tensor, drifts: list[Tensor]) -> None:
        mean, momentum = self._mean(drifts), self.momentum[at]
        momentum[mask] = (self.merging.momentum * momentum + mean)[mask]
        move = self.merging.lr * (mean + self.merging.momentum * momentum) * mask
        self.outer[at] -= move
        for own, drift in zip(self.own, drifts, strict=True):
            own[at] += drift - move

    def _mask(self, at: int, step: int) -> Tensor:
        return self.fragments[at] == (step - 1) % self.merging.every

    def _mean(self, values: list[Tensor]) -> Tensor:
        terms = [cohort.share * x for cohort, x in zip(self.cohorts, values, strict=True)]
        return torch.stack(terms).sum(0)


def _count(batch: np.ndarray) -> int:
    return batch.shape[1] if batch.ndim == 4 else int((batch[2] >= 0).sum())


def _order(shape: torch.Size) -> Tensor:
    return torch.arange(shape.numel()).view(shape)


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


def mean_losses(
    model: Any, samples: np.ndarray, definition: TokenObjective | None = None
) -> dict[str, float]:
    """Adds the objective's gradient if gradients are on.

    Returns the loss and the metrics, or nothing where there is no target.
    """
    means, targets = defaultdict[str, float](float), _count(samples)
    for sample in samples.swapaxes(0, 1):
        if (sample[2] >= 0).any():
            logps, balance = _run(model, sample)
            terms = definition.terms(logps) if definition else {"loss": -logps}
            _add(means, model, terms, targets, balance * len(logps) / targets)
    return dict(means)


def pair_losses(
    model: Any, definition: PairObjective, before: Callable[[np.ndarray], float], pairs: np.ndarray
) -> dict[str, float]:
    """The same for pairs. `before` gives a side's log-probability as the job began."""
    means, targets = defaultdict[str, float](float), int((pairs[2] >= 0).sum())
    for pair in pairs.transpose(1, 2, 0, 3):
        answers, balances = [], []
        for side in pair:
            logps, balance = _run(model, side)
            given = logps.new_tensor([[len(logps)], [before(side)]])
            answers.append(Answers(logps.sum()[None], *given))
            balances.append(balance * len(logps) / targets)
        terms = definition.terms(*answers)
        if isinstance(definition, Dpo):
            chosen, rejected = (answer.logps - answer.reference_logps for answer in answers)
            terms["loss"] = softplus(-definition.beta * (chosen - rejected))
        _add(means, model, terms, _count(pairs), balances[0] + balances[1])
    return dict(means)


def _run(model: Any, sample: np.ndarray) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and the routers' loss or 0. Each document runs alone."""
    ids, positions, labels = torch.from_numpy(sample).long()
    router = RouterLoss.of(model)
    options = {"output_router_logits": True} if router else {}
    bounds = [*(positions == 0).nonzero().flatten().tolist(), len(ids)]
    if not ids[bounds[-2] :].any() and (labels[bounds[-2] :] < 0).all():
        bounds.pop()  # padding
    outputs = [
        model(input_ids=ids[None, start:stop], use_cache=False, **options)
        for start, stop in pairwise(bounds)
    ]
    logits: Tensor = torch.cat([output.logits[0] for output in outputs])
    labels = labels[: len(logits)]
    # In fp64: over GPT-2's vocabulary, an fp32 softmax is soon off by more than the tolerance.
    logps = -cross_entropy(logits.double(), labels, reduction="none")[labels >= 0]
    if not router:
        return logps, torch.zeros(())
    layers = zip(*(output.router_logits for output in outputs), strict=True)
    return logps, torch.stack([router.of_layer(torch.cat(layer)) for layer in layers]).mean()


def _add(means: dict[str, float], model: Any, terms: Terms, count: int, balance: Tensor) -> None:
    """A sample's or a pair's part of the means over `count`, and of their gradient."""
    for name, values in terms.items():
        means[name] += values.sum().item() / count
    objective = terms["loss"].sum() / count
    if router := RouterLoss.of(model):
        means[METRIC] += balance.item()
        objective = objective + router.coefficient * balance
    if objective.requires_grad:
        objective.backward()
