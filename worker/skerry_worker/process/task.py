"""Inside a child: read one request, call its function, and send back events and the outcome."""

import faulthandler
import json
import os
import pkgutil
import queue
import socket
import sys
import threading
import traceback
from typing import Any, NoReturn

from skerry_worker.errors import InputError, PeerError


def describe(error: BaseException) -> dict[str, Any]:
    if isinstance(error, InputError):
        return {"kind": "input", "field": error.field, "message": error.message}
    if isinstance(error, PeerError):
        return {"kind": "peer", "message": str(error)}
    return {"kind": "exception", "message": f"{type(error).__name__}: {error}"}


def run(descriptor: int) -> NoReturn:
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    order = json.loads(channel.makefile("rb").readline())
    os.environ.update(order["environment"])
    faulthandler.enable()

    outbox: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def post(kind: str, body: Any) -> None:
        outbox.put(json.dumps([kind, body]) + "\n")

    def send() -> None:
        for line in iter(outbox.get, None):
            channel.sendall(line.encode())

    sender = threading.Thread(target=send, daemon=True)
    sender.start()
    status = 0
    try:
        function = pkgutil.resolve_name(order["function"])
        post("result", function(order["request"], lambda event: post("event", event)))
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
