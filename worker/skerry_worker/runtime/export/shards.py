"""Writes a model's weights, with a tensor or a layer in memory at a time."""

import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from skerry_worker.runtime.export.adapter import TrainedAdapter
from skerry_worker.runtime.export.tensors import Contents, Unit, contents
from skerry_worker.runtime.export.trained import Tensors, TrainedModel
from skerry_worker.runtime.export.writing import Entry, Part, Publish, entry_of, write_parts
from skerry_worker.runtime.models.tensor_files import Stored, raw
from skerry_worker.runtime.models.weights import WeightSource, first_weights
from skerry_worker.runtime.private.transformers_calls import as_stored

REPORT_S = 60.0
"""How often rank 0 tells the others that it still writes. Their wait for it has a timeout."""


def write_weights(
    model: TrainedModel, mine: list[str], adapter: TrainedAdapter | None, publish: Publish
) -> None:
    """Every rank calls this. In one copy of the model, each stage's first rank writes what the
    stage trained, which is `mine`. Rank 0 then writes the rest, with its `adapter` merged in."""
    world, blueprint, dtype = model.world, model.blueprint, model.dtype
    trained = {name for stage in model.pipeline.gather_objects(mine) for name in stage}
    merged = adapter.changed if adapter else set()
    planned = contents(blueprint, trained, merged, dtype) if world.index == 0 else Contents()
    rest = [unit for unit in planned.units if trained.isdisjoint(unit.names)]
    shared, rules = world.from_first(
        lambda: ([u for u in planned.units if not trained.isdisjoint(u.names)], planned.rules)
    )
    units = [unit for unit in shared if not set(unit.names).isdisjoint(mine)]
    names = [name for unit in units for name in unit.names if name in trained]
    in_fp32 = {name for unit in units if unit.is_fp32 for name in unit.names}
    gathering, fault = model.tensors(names, in_fp32), None
    if gathering.is_writer:
        parts = Parts(model, gathering, trained, adapter, rules)
        alone = [*map(parts.made, rest), *(_copied(*pair) for pair in planned.copied.items())]
        in_order = [*map(parts.made, units), *map(parts.reported, alone)]
        try:
            write_parts(in_order, model.pipeline, publish)
        except OSError as error:
            fault = error
    gathering.finish()
    while world.from_first(lambda: False):
        pass
    if fault:
        raise fault


class Parts:
    """Makes a writer's parts of its files."""

    def __init__(
        self,
        model: TrainedModel,
        gathering: Tensors,
        trained: set[str],
        adapter: TrainedAdapter | None,
        rules: list[Any] | None,
    ) -> None:
        self._model, self._gathering, self._trained = model, gathering, trained
        self._adapter, self._rules = adapter, rules
        self._reported = time.monotonic()

    def made(self, unit: Unit) -> Part:
        return Part({key: entry_of(t) for key, t in unit.tensors.items()}, self._chunks(unit))

    def reported(self, part: Part) -> Part:
        """For one that rank 0 writes while the others only wait."""

        def chunks() -> Iterator[tuple[str, Any]]:
            if time.monotonic() - self._reported > REPORT_S:
                self._model.world.from_first(lambda: True)
                self._reported = time.monotonic()
            yield from part.chunks

        return Part(part.entries, chunks())

    def _chunks(self, unit: Unit) -> Iterator[tuple[str, Any]]:
        is_narrow = all(tensor.dtype == torch.bfloat16 for tensor in unit.tensors.values())
        made = {n: self._whole(n).bfloat16() if is_narrow else self._whole(n) for n in unit.names}
        if unit.is_converted:
            made = as_stored(self._model.blueprint.outline, made, self._rules)
        for key, name in unit.keys.items():
            yield key, raw(made[name].to(unit.tensors[key].dtype))

    def _whole(self, name: str) -> Tensor:
        if name in self._trained:
            return self._gathering.take(name)
        if name in self._model.buffers:
            return self._model.buffers[name].cpu()
        value = self._source.whole(name)
        return self._adapter.merged(name, value) if self._adapter else value

    @cached_property
    def _source(self) -> WeightSource:
        return first_weights(self._model.blueprint, self._model.spec.train.seed)


def _copied(key: str, stored: Stored) -> Part:
    entry = Entry(stored.dtype, stored.shape, stored.size)
    return Part({key: entry}, ((key, chunk) for chunk in stored.chunks()))
