"""Writes a model's weights, with a tensor or a layer in memory at a time."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import Tensor

from skerry_worker.runtime.export.adapter import Adapter
from skerry_worker.runtime.export.tensors import Contents, Unit, contents
from skerry_worker.runtime.export.trained import Gathering
from skerry_worker.runtime.export.writing import Entry, Part, Publish, entry_of, raw, write_parts
from skerry_worker.runtime.models.tensor_files import Stored
from skerry_worker.runtime.models.weights import first_weights
from skerry_worker.runtime.private.transformers_calls import as_stored
from skerry_worker.runtime.training.trainer import Trainer


def write_weights(
    trainer: Trainer, mine: list[str], adapter: Adapter | None, publish: Publish
) -> None:
    """Every rank calls this. In one copy of the model, each stage's first rank writes what the
    stage trained, which is `mine`. Rank 0 writes the rest, with its `adapter` merged in."""
    mesh, blueprint, dtype = trainer.mesh, trainer.blueprint, trainer.parameters.dtype
    trained = {name for stage in mesh.pipeline.gather_objects(mine) for name in stage}
    merged = adapter.changed if adapter else set()
    planned = contents(blueprint, trained, merged, dtype) if mesh.rank == 0 else Contents()
    every, rules = mesh.world.from_first(lambda: (planned.units, planned.rules))
    # Those that other ranks wait for go first.
    units = [unit for unit in every if set(unit.names).intersection(mine)]
    if mesh.rank == 0:
        units += [unit for unit in every if trained.isdisjoint(unit.names)]
    names = [name for unit in units for name in unit.names if name in trained]
    in_fp32 = {name for unit in units if unit.is_fp32 for name in unit.names if name in trained}
    gathering = Gathering(trainer, names, in_fp32)
    if not gathering.is_writer:
        gathering.finish()
        return

    source = cache(lambda: first_weights(blueprint, trainer.spec.train.seed))
    skeleton = cache(blueprint.skeleton)
    # An unlisted family would have to be built again for them.
    buffers = {} if blueprint.family else dict(trainer.model.module.named_buffers())

    def whole(name: str) -> Tensor:
        if name in trained:
            return gathering.take(name)
        if name in buffers and not blueprint.spec.name:
            return buffers[name].cpu()
        value = source().whole(name)
        return adapter.merged(name, value) if adapter else value

    def chunks(unit: Unit) -> Iterator[tuple[str, Any]]:
        made = {name: whole(name) for name in unit.names}
        made = as_stored(skeleton(), made, rules) if unit.is_converted else made
        for key, name in unit.keys.items():
            yield key, raw(made[name].to(unit.tensors[key].dtype))

    parts = [
        Part({k: entry_of(t) for k, t in unit.tensors.items()}, chunks(unit)) for unit in units
    ]
    parts += [_copy(key, stored) for key, stored in planned.copied.items()]
    try:
        write_parts(parts, mesh.pipeline, publish)
    except OSError:
        gathering.finish()
        raise


def _copy(key: str, stored: Stored) -> Part:
    entry = Entry(stored.dtype, stored.shape, stored.size)
    return Part({key: entry}, ((key, chunk) for chunk in stored.chunks()))
