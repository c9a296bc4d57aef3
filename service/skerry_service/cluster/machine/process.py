"""Ray's processes on a node. All descend from this process, and end with it."""

import ctypes
import fcntl
import os
import resource
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path
from subprocess import TimeoutExpired
from typing import Any

from ray._private.accelerators import get_accelerator_manager_for_resource
from ray._private.parameter import RayParams
from ray.exceptions import AuthenticationError

from skerry.cluster import DEFAULT_BLOCK
from skerry.faults import SkerryError
from skerry_service.cluster.head_process import (
    PR_SET_CHILD_SUBREAPER,
    SETTINGS,
    QuietNode,
    end_descendants,
    make_temp,
    reap,
)
from skerry_service.cluster.machine.options import STOPS, NodeOptions

LEAVE_S = 10.0
VITAL = ("gcs_server", "raylet")


class MachineNode(QuietNode):
    def start_api_server(self, **_: Any) -> None:
        """Announces no dashboard. `start_dashboard` does, if there is to be one."""


def run(options: NodeOptions, address: str) -> str:
    """Returns why Ray died, and keeps its logs. Any other end leaves no file."""
    _require_gpus(options.gpus)
    _raise_limits()
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # orphans stay among the descendants
    temp, logs = make_temp(), None
    fcntl.flock(os.open(temp, os.O_RDONLY), fcntl.LOCK_SH)  # systemd-tmpfiles then spares it
    try:
        reason = _live(options, address, temp)
        logs = next(Path(temp).glob("session_latest/logs"), None)
        return f"{reason} Its logs are in {logs}." if logs else reason
    finally:
        for number in STOPS:
            signal.signal(number, signal.SIG_IGN)
        end_descendants()
        if not logs:
            shutil.rmtree(temp, ignore_errors=True)


def _live(options: NodeOptions, address: str, temp: str) -> str:
    try:
        node = _start(options, address, temp)
    except AuthenticationError:
        raise SkerryError(
            f"The head at {options.address} refused this node's Ray token. Give it the head's own."
        ) from None
    except Exception as error:  # Ray raises plain ones
        return f"Ray did not start: {str(error).strip().rstrip('.')}."
    processes = {name: started[0].process for name, started in node.all_processes.items()}
    vital = {processes[name].pid: name for name in VITAL if name in processes}
    try:
        _announce(node, options)
        while not (dead := vital.keys() & reap()):
            time.sleep(0.2)
    except SystemExit:
        # A raylet that is asked to stop tells the head, which would otherwise wait for it.
        processes["raylet"].terminate()
        with suppress(TimeoutExpired):
            processes["raylet"].wait(LEAVE_S)
        raise
    reason = f"Ray's {vital[dead.pop()]} has ended."
    return reason if options.head else f"{reason} It also does when it loses the head."


def _raise_limits() -> None:
    """RDMA pins memory, and the usual 1,024 files are too few for Ray's connections."""
    _, most = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
    now, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(now, min(most, 65536)), most))


def _require_gpus(wanted: int | None) -> None:
    """Ray would offer GPUs that are not there."""
    if wanted:
        manager = get_accelerator_manager_for_resource("GPU")
        found = manager.get_current_node_num_accelerators()
        if (visible := manager.get_current_process_visible_accelerator_ids()) is not None:
            found = min(found, len(visible))
        if wanted > found:
            raise SkerryError(
                f"--gpus is {wanted}, but this process sees {found}. "
                "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
            )


def _start(options: NodeOptions, address: str, temp: str) -> MachineNode:
    # A head outside the blocks would become one of its own, perhaps without a GPU.
    default = 0 if options.head and not options.block else None
    parameters = RayParams(
        node_ip_address=address,
        node_name=address,
        labels=options.labels,
        num_cpus=default if options.slots is None else options.slots,
        num_gpus=default if options.gpus is None else options.gpus,
        temp_dir=temp,
        object_store_memory=200 << 20,  # tensors never pass through it
        dashboard_agent_listen_port=options.health_port or 0,
        metrics_export_port=options.metrics_port,
        include_log_monitor=False,  # it serves drivers, and Skerry's reads logs from storage
        **(_head_parameters(options) if options.head else {"gcs_address": options.address}),
    )
    # Any other kind of head reports to Ray's makers that its usage statistics are off.
    return MachineNode(
        parameters, head=options.head, shutdown_at_exit=False, ray_init_cluster=options.head
    )


def _head_parameters(options: NodeOptions) -> dict[str, Any]:
    host, port = options.dashboard_address
    return {
        "gcs_server_port": options.head_port,
        "dashboard_host": host,
        "dashboard_port": port,
        "no_monitor": True,
        "_system_config": {k: v for k, v in SETTINGS.items() if f"RAY_{k}" not in os.environ},
    }


def _announce(node: MachineNode, options: NodeOptions) -> None:
    resources = node.get_resource_and_label_spec()
    offer = f"GPUs: {resources.num_gpus}, CPU slots: {resources.num_cpus}"
    if resources.num_gpus or resources.num_cpus:
        offer = f"Block {options.block or DEFAULT_BLOCK}, {offer}"
    if options.head:
        print(f"Ray's head is at {node.gcs_address}. {offer}", flush=True)
    else:
        print(f"Joined {options.address} as {node.node_ip_address}. {offer}", flush=True)
    print(f"Ray's logs are in {node.get_logs_dir_path()}", flush=True)
    if options.head and options.dashboard:
        node.start_dashboard()
        if node.webui_url:
            print(f"Ray's dashboard is at http://{node.webui_url}", flush=True)
