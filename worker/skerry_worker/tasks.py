"""The runtime's entry points. They take and give plain data, and need no Ray."""

import importlib
import os
import queue
from typing import Any

from skerry_worker.bootstrap.environment import configure
from skerry_worker.bootstrap.mesh import ConnectError, Mesh
from skerry_worker.bootstrap.rendezvous import host_store, join_store
from skerry_worker.data import prepare as data
from skerry_worker.errors import InputError, PeerError
from skerry_worker.models.blueprint import Blueprint
from skerry_worker.models.families import FAMILIES
from skerry_worker.models.shape import measure
from skerry_worker.training.loop import Loop
from skerry_worker.training.report import Emit
from skerry_worker.training.vitals import Vitals

Orders = queue.SimpleQueue[str] | None


def preload() -> None:
    """Import what jobs would import late, in a process from which they will be forked."""
    for family in FAMILIES:
        package = family.removesuffix("_text")
        importlib.import_module(f"transformers.models.{package}.modeling_{package}")


def probe(request: dict[str, Any], emit: Emit) -> dict[str, Any]:
    """The sizes of the model in `spec`."""
    return measure(Blueprint.read(request["spec"]["model"], request["storage"]))


def prepare(request: dict[str, Any], emit: Emit) -> dict[str, Any]:
    """Tokenize the data in `spec` into `storage`. Returns the `dataset` that `train` takes."""
    config = Blueprint.read(request["spec"]["model"], request["storage"]).config
    return data.prepare(request["spec"], request["storage"], config.get_text_config().vocab_size)


def train(request: dict[str, Any], emit: Emit, orders: Orders = None) -> dict[str, Any]:
    """Run `rank` of `plan` from the last state under `checkpoints`, and export to `output`.

    Without a `rendezvous` this rank hosts one, and emits its address for the others.
    With `orders` it sends heartbeats, and obeys `pause` and `abort`.
    """
    return start(request, emit, orders).run()


def start(request: dict[str, Any], emit: Emit, orders: Orders = None) -> Loop:
    plan, rank, vitals = request["plan"], request["rank"], Vitals(emit, orders)
    for message in configure(request["spec"], plan, rank, os.environ):
        emit({"type": "warning", "message": message})
    if request["rendezvous"]:
        store = join_store(request["rendezvous"])
    else:
        node = plan["ranks"][rank]["node"]
        store = host_store(node, lambda at: emit({"type": "rendezvous", "address": at}))
    vitals.mesh = mesh = Mesh(plan, rank, store)
    try:
        mesh.connect()
    except ConnectError as error:
        if request["attempt"] > 1:  # it has worked before, so it may again
            raise
        raise InputError("network", str(error)) from None
    if vitals.aborted.is_set():
        raise PeerError("another rank failed while this one started")
    return Loop(request, mesh, vitals, emit)
