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
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.ray_constants import DASHBOARD_ADDRESS

from skerry_service.cluster.head import LOOPBACK, VERSION, Head, seconds_after_boot
from skerry_service.cluster.on_demand import OnDemandProxy
from skerry_service.cluster.ports import reserve_port, settle_agent_ports

DASHBOARD_IDLE_S = 600.0
KV_DASHBOARD = b"dashboard"
INNER_KEY = DASHBOARD_ADDRESS.encode()
PR_SET_CHILD_SUBREAPER = 36

SETTINGS = {
    "worker_niceness": 0,  # Ray's default makes training yield to anything else on the machine
    "kill_worker_timeout_milliseconds": 1000,
    "enable_worker_prestart": False,  # one interpreter per slot, all at once, would delay the start
}


class QuietNode(Node):
    """Starts the dashboard only when told, so that no job waits for it."""

    def start_ray_processes(self) -> None:
        settle_agent_ports(self)
        super().start_ray_processes()

    def start_api_server(self, **_: Any) -> None:
        self._publish(self._ray_params.dashboard_port)

    def start_dashboard(self, *, strict: bool = False) -> None:
        # Unless its home holds this file, the dashboard asks cloud metadata services where it is.
        Path(self.temp_dir, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=self.temp_dir)
        os.environ["TMPDIR"] = self.temp_dir  # it makes sockets there too
        super().start_api_server(include_dashboard=True, raise_on_failure=strict)

    def serve_dashboard(self, listener: socket.socket) -> None:
        """Runs it only while it has visitors, since its processes poll each other without end."""

        def start() -> None:
            # Ray's start waits for the dashboard to write this.
            self.get_gcs_client().internal_kv_del(INNER_KEY, False, KV_DASHBOARD)
            self.start_dashboard(strict=True)
            self._publish(port, host)  # Ray has just put the inner one there

        host, port = listener.getsockname()
        self._publish(port, host := LOOPBACK if host == "0.0.0.0" else host)
        self._stop_dashboard()
        inner = LOOPBACK, self._ray_params.dashboard_port
        door = OnDemandProxy(listener, inner, start, self._stop_dashboard, DASHBOARD_IDLE_S)
        threading.Thread(target=door.keep, daemon=True).start()

    def _publish(self, port: int, host: str = LOOPBACK) -> None:
        self._webui_url = url = f"{host}:{port}"
        self.get_gcs_client().internal_kv_put(b"webui:url", url.encode(), True, KV_DASHBOARD)

    def _stop_dashboard(self) -> None:
        for started in self.all_processes.pop("dashboard", []):
            with suppress(psutil.NoSuchProcess):
                first = psutil.Process(started.process.pid)
                kill([first, *first.children(recursive=True)])
        # Without an address, the node's agent would log an error every second.
        inner = f"{LOOPBACK}:{self._ray_params.dashboard_port}"
        self.get_gcs_client().internal_kv_put(INNER_KEY, inner.encode(), True, KV_DASHBOARD)


def start_node(slots: int, temp: str, metrics_port: int) -> QuietNode:
    parameters = RayParams(
        node_ip_address=LOOPBACK,
        num_cpus=slots,
        temp_dir=temp,
        object_store_memory=200 << 20,  # tensors never pass through it
        include_dashboard=True,
        dashboard_host=LOOPBACK,
        dashboard_port=reserve_port(),
        metrics_export_port=metrics_port or None,
        dashboard_agent_listen_port=0,  # if another Ray has the usual one, no log can be read
        no_monitor=True,
        include_log_monitor=False,  # it sends logs to drivers, and the dashboard reads the files
        _system_config={k: v for k, v in SETTINGS.items() if f"RAY_{k}" not in os.environ},
    )
    # Any other kind of cluster reports to Ray's makers that its usage statistics are off.
    return QuietNode(parameters, head=True, shutdown_at_exit=False, ray_init_cluster=True)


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


def main(folder: Path, slots: int, server: int, tied: bool, host: str, ports: list[int]) -> None:
    ready = os.dup(1)
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # orphans stay among the descendants
    record, temp = folder / "head.json", make_temp()
    try:
        dashboard_port, metrics_port = ports
        listener = socket.create_server((host, dashboard_port))
        node = start_node(slots, temp, metrics_port)
        node.serve_dashboard(listener)
        started, token = seconds_after_boot(psutil.Process()), os.environ["RAY_AUTH_TOKEN"]
        head = Head(VERSION, os.getpid(), started, slots, node.gcs_address, token, temp)
        record.write_text(json.dumps(asdict(head)))
        if os.getppid() != server:  # a later server may have found no record, and started another
            return
        os.close(ready)
        vital = {node.all_processes[name][0].process.pid for name in ("gcs_server", "raylet")}
        while not vital & reap() and not (tied and os.getppid() != server):
            time.sleep(0.5)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        end_descendants()
        shutil.rmtree(temp, ignore_errors=True)


if __name__ == "__main__":
    folder, slots, server, tie, host, *ports = sys.argv[1:]
    main(Path(folder), int(slots), int(server), tie == "tied", host, list(map(int, ports)))
