"""Inside a child: read one request, call its function, and send back events and the outcome."""

import faulthandler
import inspect
import json
import os
import pkgutil
import queue
import re
import socket
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any, NoReturn

from skerry.storage import StorageError
from skerry_worker.corpus.files import roots
from skerry_worker.errors import InputError, PeerError, is_out_of_memory

DEVICE_FAULT = re.compile(r"CUDA error|CUBLAS_STATUS|CUDNN_STATUS|NCCL|\bECC\b|gloo")


def is_environmental(error: BaseException) -> bool:
    """Whether a disk, a network or a device failed. By name and text, to do without torch."""
    if is_out_of_memory(error) or "device-side assert" in str(error):
        return False
    if isinstance(error, OSError) or "DistError" in (cls.__name__ for cls in type(error).__mro__):
        return True
    return isinstance(error, RuntimeError) and bool(DEVICE_FAULT.search(str(error)))


def describe(error: BaseException) -> dict[str, Any]:
    if isinstance(error, InputError):
        return {"kind": "input", "field": error.field, "message": error.message}
    if isinstance(error, PeerError):
        return {"kind": "peer", "message": str(error)}
    if isinstance(error, StorageError):
        return {"kind": "storage", "message": str(error)}
    kind = "environment" if is_environmental(error) else "exception"
    return {"kind": kind, "message": f"{type(error).__name__}: {error}"}


def run(descriptor: int) -> NoReturn:
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    inbox = channel.makefile("rb")
    order = json.loads(inbox.readline())
    os.environ.update(order["environment"])
    faulthandler.enable()

    outbox: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def post(kind: str, body: Any) -> None:
        outbox.put(json.dumps([kind, body]) + "\n")

    def send() -> None:
        for line in iter(outbox.get, None):
            channel.sendall(line.encode())

    orders: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        with suppress(OSError):
            for line in inbox:
                orders.put(line.decode().strip())

    threading.Thread(target=listen, daemon=True).start()
    sender = threading.Thread(target=send, daemon=True)
    sender.start()
    status = 0
    try:
        if isinstance(order["request"], dict):
            roots.confine(order["request"].get("bounds"))
        function = pkgutil.resolve_name(order["function"])
        extra = {"orders": orders} if "orders" in inspect.signature(function).parameters else {}
        post("result", function(order["request"], lambda event: post("event", event), **extra))
    except BaseException as error:
        traceback.print_exc()
        post("failure", describe(error))
        status = 1
    outbox.put(None)
    sender.join(60)
    sys.stdout.flush()
    os._exit(status)  # a clean exit would wait for threads that are stuck in collectives


if __name__ == "__main__":
    run(int(sys.argv[1]))
