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

from ray.exceptions import AuthenticationError

from skerry.cluster import DEFAULT_BLOCK
from skerry.faults import SkerryError
from skerry_service.cluster.head_process import (
    PR_SET_CHILD_SUBREAPER,
    end_descendants,
    make_temp,
    reap,
)
from skerry_service.cluster.machine.options import STOPS, NodeOptions
from skerry_worker.node.ray_private import QuietNode, visible_gpus

LEAVE_S = 10.0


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
    processes = node.vital_processes()
    vital = {process.pid: name for name, process in processes.items()}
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
    if wanted and wanted > (found := visible_gpus()):
        raise SkerryError(
            f"--gpus is {wanted}, but this process sees {found}. "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )


def _start(options: NodeOptions, address: str, temp: str) -> QuietNode:
    # A head outside the blocks would become one of its own, perhaps without a GPU.
    default = 0 if options.head and not options.block else None
    return QuietNode(
        address,
        temp,
        cpus=default if options.slots is None else options.slots,
        gpus=default if options.gpus is None else options.gpus,
        labels=options.labels,
        joins=None if options.head else options.address,
        head_port=options.head_port,
        dashboard=options.dashboard_address,
        health_port=options.health_port,
        metrics_port=options.metrics_port,
    )


def _announce(node: QuietNode, options: NodeOptions) -> None:
    gpus, cpus = node.devices()
    offer = f"GPUs: {gpus}, CPU slots: {cpus}"
    if gpus or cpus:
        offer = f"Block {options.block or DEFAULT_BLOCK}, {offer}"
    if options.head:
        print(f"Ray's head is at {node.gcs_address}. {offer}", flush=True)
    else:
        print(f"Joined {options.address} as {node.node_ip_address}. {offer}", flush=True)
    print(f"Ray's logs are in {node.log_folder()}", flush=True)
    if options.head and options.dashboard and (address := node.start_dashboard()):
        print(f"Ray's dashboard is at http://{address}", flush=True)
