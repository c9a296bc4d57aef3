"""The trained model, as its source's folder with new weights, or its adapter."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import torch

from skerry import storage
from skerry.spec import JobSpec
from skerry_worker.corpus.files.model_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, TOKENIZER_FILES
from skerry_worker.errors import InputError
from skerry_worker.runtime.comm.control import ControlGroup
from skerry_worker.runtime.export.adapter import TrainedAdapter, gather_adapter
from skerry_worker.runtime.export.config import exported_config
from skerry_worker.runtime.export.files import GENERATION, write_changed_tokenizer, write_files
from skerry_worker.runtime.export.shards import write_weights
from skerry_worker.runtime.export.trained import TrainedModel
from skerry_worker.runtime.export.writing import Publish
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.training.trainer import Trainer

CONFIG = "config.json"
ADAPTER, BASE = "adapter", "base"
"""Subfolders: the adapter of a merged model, and the new model under an adapter alone."""
LOADED = (
    "model*.safetensors*",
    GENERATION,
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    "*processor_config.json",
    *(pattern.partition("/")[0] for pattern in TOKENIZER_FILES),
)
"""What transformers would take from an earlier export."""


def export(trainer: Trainer, blueprint: Blueprint, uri: str) -> None:
    """Every rank calls this. The folder loads only once it is whole.

    If one rank cannot write, all raise its `OSError`, and may call this again.
    """
    world, lora = trainer.mesh.world, trainer.spec.lora
    trainer.optimizer.free_gradients()  # the rest is rescued if this fails
    with _failing_together(world):
        if world.index == 0:
            _clear(uri, trainer.spec)
            blueprint.folder(weights=True)  # a resumed job may not have fetched it yet
    write_folder(TrainedModel.on_ranks(trainer, blueprint), uri, merge=not lora or lora.merge)


def write_folder(model: TrainedModel, uri: str, merge: bool) -> None:
    """Without `merge`, a LoRA job's adapter alone."""
    own, added = model.own_and_added()
    adapter = gather_adapter(model, added)
    if not merge:
        if not model.spec.model.name:  # its first weights are nowhere else
            _write_model(model, own, None, storage.join(uri, BASE))
        _write_adapter(model, adapter, uri)
        return
    if model.spec.lora:
        _write_adapter(model, adapter, storage.join(uri, ADAPTER))
    _write_model(model, own, adapter, uri)


def write_settings(blueprint: Blueprint, dtype: torch.dtype, uri: str, weights: bool) -> None:
    """All but the weights. Without `weights`, only what needs none of the source's fetched."""
    publish = _into(uri)
    _publish_files(partial(write_files, blueprint, weights=weights), publish)
    with publish(CONFIG) as path:
        config = exported_config(blueprint, type(blueprint.outline).__name__, dtype)
        path.write_text(json.dumps(config, indent=2) + "\n")


def _write_model(
    model: TrainedModel, own: list[str], adapter: TrainedAdapter | None, uri: str
) -> None:
    with _failing_together(model.world):
        write_weights(model, own, adapter, _into(uri))
    with _failing_together(model.world):
        if model.world.index == 0:
            write_settings(model.blueprint, model.dtype, uri, weights=True)


def _write_adapter(model: TrainedModel, adapter: TrainedAdapter | None, uri: str) -> None:
    publish = _into(uri)
    with _failing_together(model.world):
        if adapter:
            adapter.write_weights(publish)
            _publish_files(partial(write_changed_tokenizer, model.blueprint), publish)
            with publish(ADAPTER_CONFIG) as path:
                path.write_text(adapter.config())


def _into(uri: str) -> Publish:
    return lambda name: storage.publish(storage.join(uri, name))


@contextmanager
def _failing_together(world: ControlGroup) -> Iterator[None]:
    fault = None
    try:
        with storage.writing():  # temporary files may be on the same full disk
            yield
    except OSError as error:
        fault = error
    if first := world.first_fault(fault):
        raise fault or first


def _publish_files(write: Callable[[Path], None], publish: Publish) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        for file in filter(Path.is_file, Path(folder).rglob("*")):
            with publish(file.relative_to(folder).as_posix()) as path:
                shutil.copyfile(file, path)


def _clear(uri: str, spec: JobSpec) -> None:
    """Also the subfolders that an earlier LoRA job left, which would pass for this one's."""
    folders, names = [uri], storage.names(uri)
    if ADAPTER in names:
        folders.append(storage.join(uri, ADAPTER))
    if BASE in names and spec.lora and not spec.lora.merge and not spec.model.name:
        folders.append(storage.join(uri, BASE))
    places = [Path(folder.removeprefix("file://")).resolve() for folder in folders]
    inputs = {"model.name": spec.model.name, "model.tokenizer": spec.model.tokenizer}
    for field, name in (inputs | {"lora.adapter": spec.lora and spec.lora.adapter}).items():
        if name and Path(name).resolve() in places:
            raise InputError(field, "the export would overwrite it. Give another output.")
    for folder, local in zip(folders, places, strict=True):
        drafts = [draft.name for draft in local.glob(".draft-*")]  # of a writer that was killed
        loaded = [n for n in storage.names(folder) if any(fnmatchcase(n, p) for p in LOADED)]
        loaded.sort(key=lambda name: name not in (CONFIG, ADAPTER_CONFIG))
        for name in (*loaded, *drafts):
            storage.remove(storage.join(folder, name))
