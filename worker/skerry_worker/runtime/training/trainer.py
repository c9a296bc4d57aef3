"""One rank's training step and evaluation, and the choice of its model, objective and exchange."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from skerry.rules.cohorts import cohorts
from skerry.rules.merges import Merging
from skerry.rules.replicas import Dtypes, is_narrow
from skerry.spec import JobSpec
from skerry.spec.limits import MOST_STEPS
from skerry_worker.errors import InputError
from skerry_worker.runtime.bootstrap.mesh import Mesh
from skerry_worker.runtime.comm.control import ControlGroup
from skerry_worker.runtime.devices import DTYPES
from skerry_worker.runtime.distopt.exchange import ExactExchange, Exchange, NarrowExchange
from skerry_worker.runtime.lora.partly_trained import PartlyTrained, first_trained_stage
from skerry_worker.runtime.lora.selection import Selection, select
from skerry_worker.runtime.microbatch import Microbatch
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.dropout import never_drop
from skerry_worker.runtime.models.pieces import RankModel
from skerry_worker.runtime.models.rope import ignores_length
from skerry_worker.runtime.models.split_model import SplitModel
from skerry_worker.runtime.models.whole_model import WholeModel
from skerry_worker.runtime.mp.sync import TensorSync
from skerry_worker.runtime.objectives.defined import OnPairs, OnTokens, Scores
from skerry_worker.runtime.objectives.loading import Definition, load_definition
from skerry_worker.runtime.objectives.next_token import NextToken
from skerry_worker.runtime.objectives.objective import Loss, Objective
from skerry_worker.runtime.objectives.plugin import PairObjective
from skerry_worker.runtime.objectives.router_loss import METRIC, RouterLoss, WithRouterLoss
from skerry_worker.runtime.pipeline.executor import Pipeline
from skerry_worker.runtime.training.batches import Batches, Source
from skerry_worker.runtime.training.merges import Merges
from skerry_worker.runtime.training.parameters import Parameters


class Signals(NamedTuple):
    """What to do after this step. One rank's wish is granted by all."""

    save: bool = False
    pause: bool = False


@dataclass(frozen=True)
class Totals:
    """Of ranks that train together. Each gets the same bits, and so takes the same decisions."""

    loss: float
    grad_norm: float
    count: int
    """What the objective divides its sums by."""
    targets: int
    signals: Signals
    metrics: dict[str, float]

    @property
    def is_usable(self) -> bool:
        """Whether there is a loss to report and to learn from. Otherwise the step is skipped."""
        return self.is_finite and self.count > 0

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, (self.loss, self.grad_norm, *self.metrics.values())))


class Trainer:
    def __init__(
        self,
        spec: JobSpec,
        blueprint: Blueprint,
        mesh: Mesh,
        open_samples: Callable[[], Source],
        advanced: Callable[[], None],
        steps: int | None = None,
    ) -> None:
        """Without `steps`, training has no end."""
        self.blueprint, self.mesh, self.meter = blueprint, mesh, mesh.backend.meter
        self.spec = spec
        self.steps_done: int | None = None
        """The step after which the optimizer's state stands. None while it stands after none."""
        self.clip = spec.optimizer.clip_grad_norm
        sync = TensorSync(mesh.tensor, spec.mp)
        syncs = sync.settings.sync_param or sync.settings.sync_moment
        self._update_communicates = syncs and mesh.tensor.size > 1
        definition = load_definition(spec.objective)
        pairs = isinstance(definition, PairObjective)
        self.reference: Scores | None = None
        """Where the objective needs any. `reference_pass.py` fills them in."""
        if isinstance(definition, PairObjective) and definition.uses_reference:
            self.reference = {}
        shares = bool(blueprint.family) and ignores_length(blueprint.config, spec.data.seq_len)
        self.batches = Batches(spec, mesh, sync, open_samples, pairs, shares)
        self.selection = select(spec, blueprint) if spec.has_frozen_weights else None
        """None where the whole model trains."""
        self.model = build_model(spec, blueprint, self.selection, mesh, drops=not pairs)
        self.objective = build_objective(definition, self.reference, self.model, mesh)
        self.routers = self.model.routers
        self.parameters = Parameters(self.model, spec, mesh, sync, build_exchange(spec, mesh))
        self.optimizer = self.parameters.optimizer
        self.merges = build_merges(spec, mesh, self.parameters, steps or MOST_STEPS)
        """None where blocks never part."""
        self.pipeline = Pipeline(
            self.model.stages,
            self.objective,
            mesh.pipeline,
            mesh.edges,
            mesh.tensor,
            self.model.hidden_size,
            self.parameters.dtype,
            self.optimizer.last_backward,
            advanced,
            first_trained_stage(self.selection, blueprint, mesh.plan.stages),
        )
        self.model.module.train()

    def begin(self, restored: tuple[int, int] | None) -> None:
        """From the first weights, or from shards that were restored with (steps, updates)."""
        steps, self.optimizer.updates = restored or (0, 0)
        self.parameters.begin(self.blueprint, bool(restored), self.blocks_differ(steps))
        if merges := self.apart_in(steps + 1):
            merges.part(steps)
            if merges.is_due(steps):
                self._merge(merges, steps)
                self.optimizer.end_step()
        self.steps_done = steps

    def resident(self) -> Iterator[Tensor]:
        """What takes memory between steps."""
        yield from self.parameters.resident()
        yield from self.merges.resident() if self.merges else ()

    def apart_in(self, step: int) -> Merges | None:
        """The merges, if no gradient of that step crosses blocks."""
        return self.merges if self.merges and step > self.merges.settings.warmup else None

    def together(self, step: int) -> ControlGroup:
        """The ranks that take that step as one."""
        return self.mesh.cohort if self.apart_in(step) else self.mesh.world

    def blocks_differ(self, step: int) -> bool:
        """Whether each has weights of its own after that step."""
        return bool(self.merges and self.merges.since is not None and step > self.merges.since)

    def compute_gradients(self, step: int, signals: Callable[[int], Signals]) -> Totals:
        """Changes no lasting state, so it can be cut short and done again."""
        if self.routers:
            self.routers.clear()
        with self.meter.during("data"):
            microbatches = self.batches.train(step)
        if self.batches.pairs and self._has_router_loss():
            microbatches = self._with_router_weight(step, microbatches)
        losses = self.pipeline.run(microbatches, training=True)  # buckets leave as they finish
        squared_norm = self.optimizer.finish_gradients()
        if merges := self.apart_in(step):
            merges.wait(step)  # here, so that ranks which wait for the link can save their state
        return self._totals(step, self._terms(microbatches, losses), squared_norm, signals(step))

    def _has_router_loss(self) -> bool:
        return METRIC in self.objective.metrics or bool(self.routers and self.routers.loss)

    def _with_router_weight(self, step: int, microbatches: list[Microbatch]) -> list[Microbatch]:
        """The step will divide by its pairs, so their targets must be known before its passes."""
        sides = [n for batch in microbatches if batch.pairs for n in batch.whole_targets]
        counts = torch.tensor([len(sides) // 2, sum(sides)])
        with self.meter.during("waiting"):
            self.together(step).all_reduce(counts)
        pairs, targets = counts.tolist()
        return [replace(batch, router_weight=pairs / max(1, targets)) for batch in microbatches]

    def update(self, step: int, totals: Totals, lr: float) -> None:
        self.steps_done, merges = None, self.apart_in(step)
        with self.meter.during("update"):
            if totals.is_usable:
                clipping = min(1, self.clip / (totals.grad_norm + 1e-6)) if self.clip else 1
                self.optimizer.update(lr, clipping / totals.count, gather=not merges)
            if self._update_communicates:  # an aborted collective on a GPU leaves wrong values
                self.mesh.check()
            if merges:
                merges.send(step)
                self._merge(merges, step)
            elif self.merges and step == self.merges.settings.warmup:
                self.merges.part(step)
            self.steps_done = step
            self.optimizer.end_step()

    def _merge(self, merges: Merges, step: int) -> None:
        """Apply the merge that is due after that step, and bring the parameters up to date."""
        if not merges.settings.delay:  # it has only just left, so a dead link stops the rank here
            self.steps_done = step
            merges.wait(step)
            self.mesh.check()
            self.mesh.cohort.barrier()
            self.steps_done = None
        merges.apply(step)
        if self.spec.distopt.shard == "none":  # its masters were gathered
            self.mesh.check()
        self.optimizer.start_gathers()

    @contextmanager
    def merged(self, step: int) -> Iterator[None]:
        """Inside, the model is the blocks' mean by their shares. Training is not changed by it."""
        if not (self.merges and self.blocks_differ(step)):
            yield
            return
        self.parameters.settle()
        self.optimizer.wait_for_reader()
        masters, means = self.optimizer.masters(), self.merges.average()
        self.mesh.check()
        own = [master.to("cpu", copy=True) for master in masters]
        self.steps_done = None
        try:
            for master in reversed(masters):  # a mean left over would keep the gradients' memory
                master.copy_(means.pop())
            self.optimizer.restore_parameters()
            yield
        finally:
            for master, values in zip(masters, own, strict=True):
                master.copy_(values)
            self.steps_done = step
        self.optimizer.restore_parameters()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside, the parameters are up to date and nothing is dropped."""
        self.parameters.settle()
        self.model.module.eval()
        try:
            yield
        finally:
            self.model.module.train()

    def evaluate(self, step: int, run: slice) -> Totals:
        """On that run of the held-out samples."""
        if self.routers:
            self.routers.clear()
        terms = self._terms([], [])
        with self.evaluating():
            for microbatches in self.batches.held_out(run):
                terms += self._terms(microbatches, self.pipeline.run(microbatches, training=False))
        return self._totals(step, terms, torch.zeros(()), Signals())

    def _terms(self, microbatches: list[Microbatch], losses: list[Loss]) -> Tensor:
        """This rank's term of the targets, the objective's count, the loss and each metric."""
        if not losses or self.mesh.tensor.index > 0:
            return torch.zeros(3 + len(self.objective.metrics), dtype=torch.float64)
        counts = [sum(batch.targets for batch in microbatches), sum(loss.count for loss in losses)]
        figures = torch.stack([loss.figures for loss in losses]).sum(0)
        return torch.cat([torch.tensor(counts).double(), figures.cpu()])

    def _totals(self, step: int, terms: Tensor, squared_norm: Tensor, signals: Signals) -> Totals:
        own = torch.cat([terms, squared_norm.cpu().double()[None], torch.tensor(signals)])
        sums = torch.cat([own, self.routers.sums()]) if self.routers else own
        self.mesh.check()
        with self.meter.during("waiting"):
            self.together(step).all_reduce(sums)
        targets, count, loss, *metrics, squares, save, pause = sums[: len(own)].tolist()
        loss, norm, *metrics = (
            total / max(1, count) for total in (loss, math.sqrt(squares), *metrics)
        )
        named = dict(zip(self.objective.metrics, metrics, strict=True))
        if METRIC in named:
            named[METRIC] *= count / max(1, targets)
        if self.routers:
            named |= self.routers.metrics(sums[len(own) :], targets)
        return Totals(loss, norm, int(count), int(targets), Signals(save > 0, pause > 0), named)


def build_model(
    spec: JobSpec, blueprint: Blueprint, selection: Selection | None, mesh: Mesh, drops: bool
) -> RankModel:
    train = spec.train
    model: RankModel
    if blueprint.family:
        model = SplitModel(blueprint, blueprint.family, spec, mesh)
    else:
        model = WholeModel(blueprint, train.seed, mesh)
    if selection:
        dropout = spec.lora.dropout if spec.lora and drops else 0
        model = PartlyTrained(model, selection, dropout, mesh)
    if train.activation_checkpointing:
        if not model.module.supports_gradient_checkpointing:
            message = f"transformers cannot do this for {blueprint.config.model_type} models."
            raise InputError("train.activation_checkpointing", message)
        model.module.activation_checkpointing_enable({"use_reentrant": False})
        model.module.disable_input_require_grads()  # or frozen layers would get a backward pass
    if not drops:  # noise would swamp the small difference between two long sums
        never_drop(model.module)
    if train.compile:
        for layer in model.layers or [model.module]:
            layer.forward = torch.compile(layer.forward)
    return model


def build_objective(
    definition: Definition | None, reference: Scores | None, model: RankModel, mesh: Mesh
) -> Objective:
    main: Objective
    if isinstance(definition, PairObjective):
        main = OnPairs(definition, mesh.sequence, reference)
    else:
        main = OnTokens(definition) if definition else NextToken()
    # A split model's stages each add their own routers' loss.
    router = None if model.routers else RouterLoss.of(model.module)
    return WithRouterLoss(main, router) if router else main


def build_exchange(spec: JobSpec, mesh: Mesh) -> Exchange:
    wire = Dtypes.of(spec.distopt, mesh.plan.precision).cross_block
    divides_state = spec.distopt.shard == "all"
    if is_narrow(wire):
        return NarrowExchange(wire, divides_state)
    return ExactExchange(DTYPES[wire], divides_state)


def build_merges(spec: JobSpec, mesh: Mesh, parameters: Parameters, steps: int) -> Merges | None:
    found = cohorts(spec, mesh.plan)
    if len(found) == 1:
        return None
    share = next(cohort.share for cohort in found if mesh.rank in cohort.ranks)
    return Merges(parameters.optimizer, parameters.trained, Merging.of(spec, steps), share)
