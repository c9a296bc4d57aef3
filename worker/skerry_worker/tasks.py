"""The runtime's entry points. They take and give plain data, and need no Ray."""

import importlib
import os
import queue
from functools import partial
from typing import Any

from skerry_worker.corpus import prepare as data
from skerry_worker.corpus.files.model_folder import hub_commits
from skerry_worker.corpus.preview import first_samples
from skerry_worker.errors import InputError, PeerError
from skerry_worker.runtime.bootstrap.environment import configure
from skerry_worker.runtime.bootstrap.mesh import ConnectError, Mesh
from skerry_worker.runtime.bootstrap.rendezvous import host_store, join_store
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.families import FAMILIES
from skerry_worker.runtime.models.shape import measure
from skerry_worker.runtime.rehearsal.step import peaks
from skerry_worker.runtime.training.heartbeat import Heartbeats
from skerry_worker.runtime.training.loop import Loop
from skerry_worker.runtime.training.report import Emit

Orders = queue.SimpleQueue[str] | None


def preload() -> None:
    """Import what jobs would import late, in a process from which they will be forked."""
    for family in FAMILIES:
        package = family.removesuffix("_text")
        importlib.import_module(f"transformers.models.{package}.modeling_{package}")


def pin(request: dict[str, Any], emit: Emit) -> dict[str, str]:
    """The commits for the revisions in `spec`'s model."""
    return hub_commits(request["spec"]["model"])


def probe(request: dict[str, Any], emit: Emit) -> dict[str, Any]:
    """The sizes of the model in `spec`."""
    return measure(Blueprint.read(request["spec"]["model"], request["storage"]))


def rehearse(request: dict[str, Any], emit: Emit) -> int:
    """The most bytes that tensors take on a GPU of `plan`. It needs no GPU and no weights."""
    return max(peaks(request).values())


def prepare(request: dict[str, Any], emit: Emit) -> dict[str, Any]:
    """Tokenize the data in `spec` into `storage`. Returns the `dataset` that `train` takes.

    With `may_share`, much data is returned instead: as `work` for `tokenize`, `streams` for `pack`.
    """
    spec, storage = request["spec"], request["storage"]
    streams, work = data.survey(spec, storage, _vocab_size(request))
    if request.get("may_share") and data.is_much(work):
        return {"work": work, "streams": streams}
    progress = partial(_progress, emit) if request.get("may_share") else None
    data.tokenize(work, spec["model"], storage, progress)
    return data.finish(streams, spec, storage)


def tokenize(request: dict[str, Any], emit: Emit) -> None:
    """Tokenize some `work` on so many `threads`. It needs a process of its own."""
    os.environ.update(RAYON_NUM_THREADS=str(request["threads"]), TOKENIZERS_PARALLELISM="true")
    os.nice(5)  # jobs that train on this node go first
    model, storage = request["spec"]["model"], request["storage"]
    data.tokenize(request["work"], model, storage, partial(_progress, emit))


def pack(request: dict[str, Any], emit: Emit) -> dict[str, Any]:
    """Make samples of `streams`, whose work is done. Returns the `dataset`."""
    return data.finish(request["streams"], request["spec"], request["storage"])


def preview(request: dict[str, Any], emit: Emit) -> dict[str, Any]:
    """The first `samples` of each source in `spec`."""
    spec, storage = request["spec"], request["storage"]
    return first_samples(spec, storage, _vocab_size(request), request["samples"])


def train(request: dict[str, Any], emit: Emit, orders: Orders = None) -> dict[str, Any]:
    """Run `rank` of `plan` from the last state under `checkpoints`, and export to `output`.

    Without a `rendezvous` this rank hosts one, and emits its address for the others.
    With `orders` it sends heartbeats, and obeys `pause` and `abort`.
    """
    return start(request, emit, orders).run()


def start(request: dict[str, Any], emit: Emit, orders: Orders = None) -> Loop:
    plan, rank, heartbeats = request["plan"], request["rank"], Heartbeats(emit, orders)
    for message in configure(request["spec"], plan, rank, os.environ):
        emit({"type": "warning", "message": message})
    if request["rendezvous"]:
        store = join_store(request["rendezvous"])
    else:
        node = plan["ranks"][rank]["node"]
        store = host_store(node, lambda at: emit({"type": "rendezvous", "address": at}))
    heartbeats.mesh = mesh = Mesh(request, rank, store)
    try:
        warnings = mesh.connect()
    except ConnectError as error:
        if request["attempt"] > 1:  # it has worked before, so it may again
            raise
        raise InputError("network", str(error)) from None
    for message in warnings:
        emit({"type": "warning", "message": message})
    if heartbeats.aborted.is_set():
        raise PeerError("another rank failed while this one started")
    return Loop(request, mesh, heartbeats, emit)


def _vocab_size(request: dict[str, Any]) -> int:
    config = Blueprint.read(request["spec"]["model"], request["storage"]).config
    return int(config.get_text_config().vocab_size)


def _progress(emit: Emit, done: int, total: int) -> None:
    emit({"type": "progress", "done": done, "total": total})
