"""A pass over a rank's model: it freezes what does not train, and adds adapters and new rows."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from skerry.rules.ranges import width
from skerry_worker.runtime.bootstrap.mesh import Mesh
from skerry_worker.runtime.lora import stock
from skerry_worker.runtime.lora.selection import NewRows, Selection
from skerry_worker.runtime.lora.targets import Target
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.families import decoder_of
from skerry_worker.runtime.models.pieces import Copies, Piece, RankModel
from skerry_worker.runtime.mp.experts import Experts
from skerry_worker.runtime.mp.linear import Adapter, Matrix, SplitLinear
from skerry_worker.runtime.mp.vocabulary import OutputLayer, TrainedRows, VocabParallelEmbedding


class PartlyTrained:
    """The same `RankModel`, with more pieces. Each comes after the weight that it belongs to."""

    def __init__(self, model: RankModel, selection: Selection, dropout: float, mesh: Mesh) -> None:
        self._model, self._selection, self._dropout, self._mesh = model, selection, dropout, mesh
        self._held: dict[str, list[Piece]] = defaultdict(list)
        for piece in model.pieces:
            self._held[piece.name].append(piece)
        self._added: dict[nn.Parameter, list[Piece]] = defaultdict(list)
        self._first_values: dict[str, Callable[[], Tensor]] = {}
        self._head = next((m for m, _ in model.units if isinstance(m, OutputLayer)), None)

        for target in selection.targets:
            if target.weight in self._held:
                self._adapt(target, self._held[target.weight])
        for rows in selection.new_rows:
            if rows.weight in self._held:
                self._train_rows(rows, *self._held[rows.weight])
        self.pieces = [p for piece in model.pieces for p in (piece, *self._added[piece.parameter])]
        self.units = [
            (module, held + [added.parameter for p in held for added in self._added[p]])
            for module, held in model.units
        ]
        for piece in self.pieces:
            piece.parameter.requires_grad_(piece.name in selection.trained)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def initial_value(self, piece: Piece) -> Tensor:
        whole = self._first_values.get(piece.name)
        return whole()[piece.index] if whole else self._model.initial_value(piece)

    def _adapt(self, target: Target, weights: list[Piece]) -> None:
        for number, name in enumerate(target.names):
            self._first_values[name] = partial(self._first_factor, target, number)
        a, bs = self._factors(target, weights)
        first, module = weights[0], self._user(weights[0])
        if isinstance(module, SplitLinear | VocabParallelEmbedding | OutputLayer):
            share = self._mesh.tensor.index if first.dim == _input_dim(target) else 0
            matrices = [Matrix(b) for b in bs]
            module.adapter = Adapter(Matrix(a), matrices, target.scale, self._dropout, share)
        elif isinstance(module, Experts):
            module.adapt(target.weight.rpartition(".")[2], a, bs[0], target.scale)
        else:
            stock.adapt(module, target, a, bs[0], self._dropout)

    def _factors(
        self, target: Target, weights: list[Piece]
    ) -> tuple[nn.Parameter, list[nn.Parameter]]:
        """A, and a B for each of the weight's pieces. The one that is not split is whole."""
        first, (a, b) = weights[0], zip(target.names, target.shapes, strict=True)
        whole_copies = "partial" if first.copies == "none" else first.copies
        if len(target.shape) == 3:
            return self._add(first, *a, dim=0), [self._add(first, *b, dim=0)]
        if first.dim == _input_dim(target):
            return self._add(first, *a, dim=1), [self._add_whole(first, *b, whole_copies)]
        return self._add_whole(first, *a, whole_copies), [self._add(w, *b, dim=0) for w in weights]

    def _train_rows(self, rows: NewRows, table: Piece) -> None:
        copies: Copies = "partial" if table.copies == "none" else "partial_tied"
        values = self._add_whole(table, rows.name, rows.shape, copies)
        self._first_values[rows.name] = partial(self._selection.first_rows, rows)
        model, trained = self._model.module, TrainedRows(values, rows.ids, table.run)
        own, output = model.get_submodule(rows.module), model.get_output_embeddings()
        for user in {self._head or output} | ({own} - {output}):
            holder = user.matrix if isinstance(user, OutputLayer) else user
            if holder.weight is not table.parameter:
                continue
            if isinstance(user, VocabParallelEmbedding | OutputLayer):
                user.trained_rows = trained
            else:
                stock.train_rows(user, rows, values)

    def _user(self, weight: Piece) -> nn.Module:
        if self._head and self._head.matrix.weight is weight.parameter:
            return self._head
        return self._model.module.get_submodule(weight.name.rpartition(".")[0])

    def _add(self, beside: Piece, name: str, shape: torch.Size, dim: int) -> nn.Parameter:
        """A piece that is split as `beside` is."""
        size = [width(beside.run) if d == dim else length for d, length in enumerate(shape)]
        parameter = nn.Parameter(torch.zeros((), device=self._mesh.device).expand(size))
        piece = replace(beside, parameter=parameter, name=name, whole_shape=shape, dim=dim)
        self._added[beside.parameter].append(piece)
        return parameter

    def _add_whole(
        self, beside: Piece, name: str, shape: torch.Size, copies: Copies
    ) -> nn.Parameter:
        if self._mesh.tensor.size == 1:
            copies = beside.copies
        return self._add(replace(beside, run=slice(0, shape[0]), copies=copies), name, shape, 0)

    def _first_factor(self, target: Target, number: int) -> Tensor:
        return self._selection.first_values(target)[number]


def _input_dim(target: Target) -> int:
    return 0 if target.transposed else 1


def first_trained_stage(
    selection: Selection | None, blueprint: Blueprint, stages: list[int]
) -> int:
    """No earlier one trains anything. Every rank finds the same, without asking the others."""
    if not selection or len(stages) == 1 or not (family := blueprint.family):
        return 0
    model = blueprint.outline
    names = {module: name for name, module in model.named_modules()}
    decoder, ends = decoder_of(model), list(accumulate(stages))
    ending = names[getattr(decoder, family.final_norm)], names[model.get_output_embeddings()]
    starts = {f"{name}.": len(stages) - 1 for name in ending}
    for number, layer in enumerate(getattr(decoder, family.layers)):
        starts[f"{names[layer]}."] = bisect_right(ends, number)
    return min(
        next((stage for start, stage in starts.items() if name.startswith(start)), 0)
        for name in selection.trained
    )
