"""The trained model, as its source's folder with new weights."""

import json
import shutil
import tempfile
from contextlib import AbstractContextManager
from fnmatch import fnmatchcase
from pathlib import Path

from skerry_worker import storage
from skerry_worker.errors import InputError
from skerry_worker.export.config import exported_config
from skerry_worker.export.files import GENERATION, write_files
from skerry_worker.export.shards import write_weights
from skerry_worker.inputs import TOKENIZER_FILES
from skerry_worker.models.blueprint import Blueprint
from skerry_worker.training.trainer import Trainer

CONFIG = "config.json"
LOADED = (
    "model*.safetensors*",
    GENERATION,
    "*processor_config.json",
    *(pattern.partition("/")[0] for pattern in TOKENIZER_FILES),
)
"""What transformers would take from an earlier export."""


def export(trainer: Trainer, blueprint: Blueprint, uri: str) -> None:
    """Every rank calls this, and may again. The folder loads only once it is whole."""

    def publish(name: str) -> AbstractContextManager[Path]:
        return storage.publish(storage.join(uri, name))

    world = trainer.mesh.world
    trainer.optimizer.free_gradients()  # the rest is rescued if this fails
    world.from_first(lambda: _clear(uri, blueprint))
    write_weights(trainer, blueprint, publish)
    world.barrier()
    if world.index > 0:
        return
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
    for field in ("name", "tokenizer"):
        if (name := blueprint.spec[field]) and Path(name).resolve() == local.resolve():
            raise InputError(
                f"model.{field}", "the export would overwrite it. Give another output."
            )
    storage.remove(storage.join(uri, CONFIG))
    drafts = [draft.name for draft in local.glob(".draft-*")]  # of a writer that was killed
    loaded = [n for n in storage.names(uri) if any(fnmatchcase(n, each) for each in LOADED)]
    for name in (*drafts, *loaded):
        storage.remove(storage.join(uri, name))
