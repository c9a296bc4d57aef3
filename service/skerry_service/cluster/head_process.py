"""The process that is Skerry's own Ray head. All of that Ray descends from it, and ends with it."""

import ctypes
import json
import os
import shutil
import signal
import site
import socket
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil
from ray._private.node import Node
from ray._private.parameter import RayParams

from skerry_service.cluster.head import VERSION, Head, seconds_after_boot

LOOPBACK = "127.0.0.1"
PR_SET_CHILD_SUBREAPER = 36

SETTINGS = {
    "worker_niceness": 0,  # Ray's default makes training yield to anything else on the machine
    "kill_worker_timeout_milliseconds": 1000,
    "enable_worker_prestart": False,  # one interpreter per slot, all at once, would delay the start
}


class QuietNode(Node):
    """Starts the dashboard last, so that no job waits for it, and with a home of its own."""

    def start_api_server(self, **_: Any) -> None:
        self._webui_url = f"{LOOPBACK}:{self._ray_params.dashboard_port}"
        self.get_gcs_client().internal_kv_put(
            b"webui:url", self._webui_url.encode(), True, b"dashboard"
        )

    def start_dashboard(self) -> None:
        # Unless its home holds this file, the dashboard asks cloud metadata services where it is.
        Path(self.temp_dir, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=self.temp_dir)
        os.environ["TMPDIR"] = self.temp_dir  # it makes sockets there too
        super().start_api_server(include_dashboard=True, raise_on_failure=False)


def start_node(slots: int, temp: str, dashboard_port: int) -> QuietNode:
    parameters = RayParams(
        node_ip_address=LOOPBACK,
        num_cpus=slots,
        temp_dir=temp,
        object_store_memory=200 << 20,  # tensors never pass through it
        include_dashboard=True,
        dashboard_host=LOOPBACK,
        dashboard_port=dashboard_port,
        no_monitor=True,
        _system_config={k: v for k, v in SETTINGS.items() if f"RAY_{k}" not in os.environ},
    )
    # Any other kind of cluster reports to Ray's makers that its usage statistics are off.
    return QuietNode(parameters, head=True, shutdown_at_exit=False, ray_init_cluster=True)


def make_temp() -> str:
    """Ray's socket paths add some 65 bytes to this, and may have 107."""
    usual = tempfile.gettempdir()
    return tempfile.mkdtemp(prefix="skerry-", dir=usual if len(usual) <= 20 else "/tmp")


def end_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.01)
        reap()


def reap() -> set[int]:
    ended = set()
    with suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            ended.add(pid)
    return ended


def main(folder: Path, slots: int, server: int, tied: bool) -> None:
    ready = os.dup(1)
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # orphans stay among the descendants
    record, temp = folder / "head.json", make_temp()
    try:
        # Bound but not listening, this keeps the port for the dashboard, which may share it.
        reserved = socket.socket()
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind((LOOPBACK, 0))
        node = start_node(slots, temp, reserved.getsockname()[1])
        started, token = seconds_after_boot(psutil.Process()), os.environ["RAY_AUTH_TOKEN"]
        head = Head(VERSION, os.getpid(), started, slots, node.gcs_address, token, temp)
        record.write_text(json.dumps(asdict(head)))
        if os.getppid() != server:  # a later server may have found no record, and started another
            return
        os.close(ready)
        node.start_dashboard()
        vital = {node.all_processes[name][0].process.pid for name in ("gcs_server", "raylet")}
        while not vital & reap() and not (tied and os.getppid() != server):
            time.sleep(0.5)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        end_descendants()
        shutil.rmtree(temp, ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4] == "tied")
