"""Ray's processes on a node. All descend from this process, and end with it."""

import fcntl
import multiprocessing
import os
import resource
import shutil
import signal
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from subprocess import TimeoutExpired
from typing import Literal, NamedTuple

from ray.exceptions import AuthenticationError

from skerry.cluster import DEFAULT_BLOCK
from skerry.faults import SkerryError
from skerry_service.cluster.head_process import end_descendants, make_temp
from skerry_service.cluster.machine.addresses import next_address
from skerry_service.cluster.machine.notice import give_notice, was_sent_away
from skerry_service.cluster.machine.options import NodeOptions
from skerry_service.cluster.machine.signals import ignore_stops
from skerry_worker.node.process.forking import adopt_orphans, die_with_parent
from skerry_worker.node.ray_private import QuietNode, visible_gpus

LEAVE_S = 10.0


class _End(NamedTuple):
    reason: str
    kind: Literal["refused", "failed", "died", "drained"]


def run(options: NodeOptions, address: str) -> str:
    """Returns why Ray is gone for good, and keeps its logs. Any other end leaves no file."""
    _require_gpus(options.gpus)
    _raise_limits()
    adopt_orphans()
    temps: list[str] = []  # of this Ray, and of the one before it
    has_joined = False
    try:
        while True:
            temps.append(temp := make_temp())
            end = (_live if options.head else _live_apart)(options, address, temp)
            if end.kind == "refused":
                raise SkerryError(end.reason)
            if end.kind == "drained":
                print(end.reason, flush=True)
                raise SystemExit(0)
            end_descendants()
            logs = next(Path(temp).glob("session_latest/logs"), None)
            reason = f"{end.reason} Its logs are in {logs}." if logs else end.reason
            has_joined |= end.kind == "died" and not options.head
            if not has_joined:
                if logs:
                    temps.remove(temp)
                return reason
            print(f"{reason} The node joins again once the head answers.", flush=True)
            if len(temps) > 1:
                shutil.rmtree(temps.pop(0), ignore_errors=True)
            address = next_address(options)
    finally:
        ignore_stops()
        end_descendants()
        for temp in temps:
            shutil.rmtree(temp, ignore_errors=True)


def _live_apart(options: NodeOptions, address: str, temp: str) -> _End:
    """In a child, since Ray's client ends its process if the head goes while the node joins."""

    def live() -> None:
        die_with_parent()
        adopt_orphans()
        sender.send(_live(options, address, temp))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with sender:
        (child := context.Process(target=live)).start()
    try:
        end: _End = receiver.recv()
    except EOFError:
        end = _End("The process that runs Ray has ended.", "died")
    except SystemExit:
        child.terminate()
        signal.signal(signal.SIGINT, lambda *_: _interrupt(child))
        child.join(options.grace_s + LEAVE_S)
        raise
    finally:
        receiver.close()
        child.join(LEAVE_S)
    return end


def _interrupt(child: BaseProcess) -> None:
    if child.pid and child.is_alive():
        os.kill(child.pid, signal.SIGINT)


def _live(options: NodeOptions, address: str, temp: str) -> _End:
    fcntl.flock(os.open(temp, os.O_RDONLY), fcntl.LOCK_SH)  # systemd-tmpfiles then spares it
    try:
        node = _start(options, address, temp)
    except AuthenticationError:
        refusal = f"The head at {options.address} refused this node's Ray token."
        return _End(f"{refusal} Give it the head's own.", "refused")
    except Exception as error:  # Ray raises plain ones
        return _End(f"Ray did not start: {str(error).strip().rstrip('.')}.", "failed")
    processes = node.vital_processes()
    vital = {process.pid: name for name, process in processes.items()}
    try:
        _announce(node, options)
        while (ended := os.wait()[0]) not in vital:
            pass  # an orphan, or a process that Ray can do without
    except SystemExit:
        give_notice(node, options.grace_s)
        # A raylet that is asked to stop tells the head, which would otherwise wait for it.
        processes["raylet"].terminate()
        with suppress(TimeoutExpired):
            processes["raylet"].wait(LEAVE_S)
        raise
    if not options.head and was_sent_away(node):
        return _End("Ray has drained this node, so it does not join again.", "drained")
    hint = "" if options.head else " It also does when it loses the head."
    return _End(f"Ray's {vital[ended]} has ended.{hint}", "died")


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
