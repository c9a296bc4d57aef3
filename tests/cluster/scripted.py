"""Tasks that need no torch. A job's `dataset` says what each of its ranks does."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from skerry_worker.errors import InputError, PeerError

PRELOADED_BY = []


def preload():
    PRELOADED_BY.append(os.getpid())


def probe(request, emit):
    from skerry.messages.shape import ModelShape

    return dict.fromkeys(ModelShape.__annotations__, 1) | {"model_type": f"pid {os.getpid()}"}


def prepare(request, emit):
    source = request["spec"]["data"]["train"]
    print(f"reading {source}")
    if source == "/broken":
        raise InputError("data.train", "/broken:3: not JSON.")
    if source == "/bug":
        raise KeyError("text")
    if source.endswith("/much"):
        return {"work": [{"bytes": 10, "number": n} for n in range(20)], "streams": "to pack"}
    if source.endswith("/slow"):
        Path(source).write_text(str(os.getpid()))
        time.sleep(600)
    return {"environ": dict(os.environ), "server": os.getppid()}


def tokenize(request, emit):
    """Signs for its parts, reads five bytes, and ends once there is a `go` beside the source."""
    folder = Path(request["spec"]["data"]["train"])
    for part in request["work"]:
        (folder / f"{part['number']} {os.getppid()} {os.getpid()}").touch()
    emit({"type": "progress", "done": 5, "total": 10})
    while not (folder.parent / "go").exists():
        time.sleep(0.01)


def pack(request, emit):
    return {"packed": request["streams"]}


def train(request, emit, orders):
    """A rank's entry is an action, or a list with one for each attempt."""
    rank, script = request["rank"], request["dataset"]
    action = script.get(str(rank), script.get("others"))
    if isinstance(action, list):
        action = action[min(request["attempt"], len(action)) - 1]
    if rank == 0:
        emit({"type": "rendezvous", "address": "there:1"})
    seen = {key: request.get(key) for key in ("rendezvous", "bounds")}
    print(json.dumps(seen | {"environ": dict(os.environ)}))
    emit({"type": "warning", "message": "said by all"})
    if action == "never start":
        time.sleep(600)
    if rank == 0:
        emit({"type": "ready", "from_step": 0})
        for step in (1, 2, 3):
            emit({"type": "step", "step": step, "loss": 1 / step})
    if action == "obey":
        if orders.get(timeout=600) == "pause":
            return {"paused": True}
        print("rescued")
        raise PeerError("its groups were aborted")
    return act(action, emit)


def act(action, emit):
    if action == "hang":
        time.sleep(600)
    elif action == "lose peer":
        raise PeerError("connection reset")
    elif action == "raise":
        raise ValueError("bad shape")
    elif action == "raise late":
        time.sleep(0.5)
        raise ValueError("bad shape")
    elif action == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    elif action == "exit":
        os._exit(7)
    elif action == "print":
        print("out")
        os.write(2, b"10%\r100%\nbad \xff\n")
        sys.stdout.write("unfinished")
    elif action == "tell a secret":
        print(secret := os.environ["HF_TOKEN"])
        emit({"type": "warning", "message": f"sent {secret}"})
        raise ValueError(f"refused {secret}")
    elif action == "flood":
        threads = [
            threading.Thread(target=lambda: [emit({"n": n, "pad": "x" * 999}) for n in range(2000)])
            for _ in range(2)
        ]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    elif action == "spawn":
        emit({"grandchild": subprocess.Popen(["sleep", "600"]).pid})
        time.sleep(600)
    return {"warm": os.getppid() in PRELOADED_BY, "environ": dict(os.environ)}
