"""The trained model, as a folder that transformers loads."""

import copy
import fnmatch
import json
import shutil
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from skerry_worker import storage
from skerry_worker.data.tokenizer import load_tokenizer
from skerry_worker.models.blueprint import Blueprint
from skerry_worker.training.trainer import Trainer


def export(trainer: Trainer, blueprint: Blueprint, uri: str) -> None:
    """Every rank calls this. One copy of the model does the writing."""

    def publish(name: str) -> AbstractContextManager[Path]:
        return storage.publish(storage.join(uri, name))

    mesh = trainer.mesh
    trainer.optimizer.free_gradients()  # the rest is rescued if this fails
    mesh.world.from_first(lambda: _remove_weights(uri))
    if mesh.place["data"] == mesh.place["sequence"] == 0:
        trainer.model.write_weights(publish)
    if mesh.rank == 0:
        with tempfile.TemporaryDirectory() as folder:
            _describe(trainer, blueprint, Path(folder))
            for file in filter(Path.is_file, Path(folder).rglob("*")):
                with publish(file.relative_to(folder).as_posix()) as path:
                    shutil.copyfile(file, path)


def _remove_weights(uri: str) -> None:
    """An export that was cut short may have left some, under names that this one will not use."""
    for name in fnmatch.filter(storage.names(uri), "model*.safetensors*"):
        storage.remove(storage.join(uri, name))


def _describe(trainer: Trainer, blueprint: Blueprint, folder: Path) -> None:
    """Everything but the weights."""
    config: Any = copy.deepcopy(blueprint.config)
    config.architectures = [type(trainer.model.module).__name__]
    config.dtype = trainer.optimizer.settings.dtype
    config.save_pretrained(folder)
    source = blueprint.folder(weights=False)
    if source and (source / "generation_config.json").exists():
        shutil.copyfile(source / "generation_config.json", folder / "generation_config.json")
    if tokenizer := load_tokenizer(blueprint.spec, blueprint.storage):
        tokenizer.save_pretrained(folder)
        if tokenizer.eos_token_id is not None:
            _stop_at(tokenizer.eos_token_id, config, folder)


def _stop_at(end: int, config: Any, folder: Path) -> None:
    """The model has learned to end with its tokenizer's token, which may be another model's."""
    file = folder / "generation_config.json"
    if file.exists():
        settings = json.loads(file.read_text())
    else:
        names = ("bos_token_id", "eos_token_id", "pad_token_id")
        settings = {name: getattr(config.get_text_config(), name, None) for name in names}
    ends = settings.get("eos_token_id")
    ends = ends if isinstance(ends, list) else [] if ends is None else [ends]
    if end not in ends:
        settings["eos_token_id"] = [end, *ends]
        file.write_text(json.dumps(settings, indent=2))
