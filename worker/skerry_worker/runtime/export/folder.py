"""The trained model, as its source's folder with new weights."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from skerry import storage
from skerry_worker.corpus.files.model_folder import TOKENIZER_FILES
from skerry_worker.errors import InputError
from skerry_worker.runtime.comm.control import ControlGroup
from skerry_worker.runtime.export.config import exported_config
from skerry_worker.runtime.export.files import GENERATION, write_files
from skerry_worker.runtime.export.shards import Publish, write_weights
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.training.trainer import Trainer

CONFIG = "config.json"
LOADED = (
    "model*.safetensors*",
    GENERATION,
    "*processor_config.json",
    *(pattern.partition("/")[0] for pattern in TOKENIZER_FILES),
)
"""What transformers would take from an earlier export."""


def export(trainer: Trainer, blueprint: Blueprint, uri: str) -> None:
    """Every rank calls this. The folder loads only once it is whole.

    If one rank cannot write, all raise its `OSError`, and may call this again.
    """

    def publish(name: str) -> AbstractContextManager[Path]:
        return storage.publish(storage.join(uri, name))

    world = trainer.mesh.world
    trainer.optimizer.free_gradients()  # the rest is rescued if this fails
    with _failing_together(world):
        if world.index == 0:
            _clear(uri, blueprint)
            blueprint.folder(weights=True)  # a resumed job may not have fetched it yet
    with _failing_together(world):
        write_weights(trainer, blueprint, publish)
    with _failing_together(world):
        if world.index == 0:
            _write_the_rest(trainer, blueprint, publish)


@contextmanager
def _failing_together(world: ControlGroup) -> Iterator[None]:
    fault = None
    try:
        with storage.writing():  # temporary files may be on the same full disk
            yield
    except OSError as error:
        fault = error
    if first := next(filter(None, world.gather_objects(fault)), None):
        raise fault or first


def _write_the_rest(trainer: Trainer, blueprint: Blueprint, publish: Publish) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_files(blueprint, Path(folder))
        for file in filter(Path.is_file, Path(folder).rglob("*")):
            with publish(file.relative_to(folder).as_posix()) as path:
                shutil.copyfile(file, path)
    architecture, dtype = type(trainer.model.module).__name__, trainer.optimizer.settings.dtype
    with publish(CONFIG) as path:
        config = exported_config(blueprint, architecture, dtype)
        path.write_text(json.dumps(config, indent=2) + "\n")


def _clear(uri: str, blueprint: Blueprint) -> None:
    local = Path(uri.removeprefix("file://"))
    for field, name in ("name", blueprint.spec.name), ("tokenizer", blueprint.spec.tokenizer):
        if name and Path(name).resolve() == local.resolve():
            raise InputError(
                f"model.{field}", "the export would overwrite it. Give another output."
            )
    storage.remove(storage.join(uri, CONFIG))
    drafts = [draft.name for draft in local.glob(".draft-*")]  # of a writer that was killed
    loaded = [n for n in storage.names(uri) if any(fnmatchcase(n, each) for each in LOADED)]
    for name in (*drafts, *loaded):
        storage.remove(storage.join(uri, name))
