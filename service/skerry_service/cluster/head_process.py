"""The process that is Skerry's own Ray head. All of that Ray descends from it, and ends with it."""

import json
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import psutil

from skerry_service.cluster.head import LOOPBACK, VERSION, Head, seconds_after_boot
from skerry_service.cluster.on_demand import OnDemandProxy
from skerry_worker.node.actors.agent import warm_up
from skerry_worker.node.process.forking import adopt_orphans
from skerry_worker.node.ray_private import QuietNode, reserve_port

DASHBOARD_IDLE_S = 600.0


def serve_dashboard(node: QuietNode, listener: socket.socket, inner: tuple[str, int]) -> None:
    """Runs it only while it has visitors, since its processes poll each other without end."""
    host, port = listener.getsockname()
    outer = f"{LOOPBACK if host == '0.0.0.0' else host}:{port}"

    def start() -> None:
        node.start_dashboard(strict=True)
        node.publish_dashboard(outer)  # Ray has just put the inner one there

    def stop() -> None:
        for pid in node.release_dashboard():
            with suppress(psutil.NoSuchProcess):
                first = psutil.Process(pid)
                kill([first, *first.children(recursive=True)])

    node.publish_dashboard(outer)
    stop()
    proxy = OnDemandProxy(listener, inner, start, stop, DASHBOARD_IDLE_S)
    threading.Thread(target=proxy.keep, daemon=True).start()


def make_temp() -> str:
    """Ray's socket paths add some 65 bytes to this, and may have 107."""
    usual = tempfile.gettempdir()
    return tempfile.mkdtemp(prefix="skerry-", dir=usual if len(usual) <= 20 else "/tmp")


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def end_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        kill(descendants)
        time.sleep(0.01)
        reap()


def reap() -> set[int]:
    ended = set()
    with suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            ended.add(pid)
    return ended


def main(
    folder: Path, slots: int, server: int, tied: bool, tasks: str, host: str, ports: list[int]
) -> None:
    ready = os.dup(1)
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    adopt_orphans()
    record, temp = folder / "head.json", make_temp()
    try:
        _kept = warm_up(tasks) if tasks else None
        dashboard_port, metrics_port = ports
        listener = socket.create_server((host, dashboard_port))
        inner = LOOPBACK, reserve_port()
        node = QuietNode(LOOPBACK, temp, cpus=slots, dashboard=inner, metrics_port=metrics_port)
        serve_dashboard(node, listener, inner)
        started, token = seconds_after_boot(psutil.Process()), os.environ["RAY_AUTH_TOKEN"]
        head = Head(VERSION, os.getpid(), started, slots, node.gcs_address, token, temp)
        record.write_text(json.dumps(asdict(head)))
        if os.getppid() != server:  # a later server may have found no record, and started another
            return
        os.close(ready)
        vital = {process.pid for process in node.vital_processes().values()}
        while not vital & reap() and not (tied and os.getppid() != server):
            time.sleep(0.5)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        end_descendants()
        shutil.rmtree(temp, ignore_errors=True)


if __name__ == "__main__":
    folder, slots, server, tie, tasks, host, *ports = sys.argv[1:]
    main(Path(folder), int(slots), int(server), tie == "tied", tasks, host, list(map(int, ports)))
