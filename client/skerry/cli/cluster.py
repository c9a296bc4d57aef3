"""Commands about the cluster."""

from typing import Annotated

from typer import Argument, Exit, Option

from skerry.cli.options import Json
from skerry.cli.terminal import (
    counted,
    plain,
    print_json,
    print_table,
    say,
    size,
    terminal,
    waiting,
    warning_text,
)
from skerry.cluster import DEFAULT_BLOCK, ClusterInfo, Devices, Node, OutOfService
from skerry.sdk.blocking import Client

Address = Annotated[str, Argument(metavar="NODE", help="Its address, as `skerry cluster` shows.")]


def cluster(as_json: Json = False) -> None:
    """Show the cluster's blocks, nodes and free devices."""
    info = Client().cluster()
    if as_json:
        print_json(info)
        return
    headers = ("Block", "Node", "Free GPUs", "Free CPU slots", "Memory", "GPU")
    print_table(headers, _rows(info))
    if info.out_of_service:
        print()
        headers = ("Out of service", "Kind", "Ranks left", "Since", "Until", "Reason")
        print_table(headers, map(_out_of_service, info.out_of_service))
    for node in info.unreachable:
        where = f"{node.address} of block {node.block or DEFAULT_BLOCK}"
        terminal().print(warning_text(f"{where} does not answer, and is not counted."))
    if info.autoscaling:
        print("\nThe cluster grows with demand.")
    for group in info.node_groups:
        each = f"{group.devices} x {group.gpu_name or 'CPU slot'}"
        say(f"  Block {group.block}: up to {group.max_nodes} nodes of {each}")
    if info.dashboard_url:
        say(f"\nRay dashboard: {info.dashboard_url}")


def doctor(as_json: Json = False) -> None:
    """Check the cluster's versions, storage, interfaces and links."""
    with waiting("Checking every node and link"):
        diagnosis = Client().doctor()
    if as_json:
        print_json(diagnosis)
    else:
        verdicts = {True: plain("ok", "green"), False: plain("FAULT", "bold red")}
        rows = [
            (verdicts[check.ok], check.name, _some(check.nodes), check.detail)
            for check in diagnosis.checks
        ]
        print_table(("", "Check", "Nodes", "Found"), rows)
    raise Exit(0 if diagnosis.ok else 1)


def drain(
    node: Address,
    reason: Annotated[str | None, Option(help="Why. Every user can read it.")] = None,
    wait: Annotated[bool, Option("--wait", help="Return once no rank is left there.")] = False,
    timeout: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="Wait, and fail after so long.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Take a node out of service. Its jobs save and move. For admins."""
    with waiting("Draining"):
        entry = Client().drain(node, reason, wait=wait or timeout is not None, timeout=timeout)
    if as_json:
        print_json(entry)
        return
    left = f"has {counted(entry.workers, 'rank')} left to move" if entry.workers else "is empty"
    say(f"{entry.address} is out of service, and {left}.")


def undrain(node: Address, as_json: Json = False) -> None:
    """Put a drained or faulty node back into service. For admins."""
    info = Client().undrain(node)
    if as_json:
        print_json(info)
    else:
        say(f"{node} may take jobs again.")


def _out_of_service(entry: OutOfService) -> tuple[object, ...]:
    times = (f"{t.astimezone():%Y-%m-%d %H:%M:%S}" if t else "" for t in (entry.since, entry.until))
    address = entry.address if entry.node else f"{entry.address} (absent)"
    return address, entry.kind, entry.workers, *times, entry.reason


def _rows(info: ClusterInfo) -> list[tuple[object, ...]]:
    nodes = {node.id: node for node in info.nodes}
    rows: list[tuple[object, ...]] = [
        (block.name, node.address, *_free(node), *_hardware(node))
        for block in info.blocks
        for node in (nodes[node_id] for node_id in block.nodes)
    ]
    return [*rows, (plain("all", "bold"), "", *_free(info))] if len(rows) > 1 else rows


def _free(devices: Devices) -> tuple[str, str]:
    return f"{devices.free_gpus} of {devices.gpus}", f"{devices.free_cpus} of {devices.cpus}"


def _hardware(node: Node) -> tuple[str, str]:
    host, gpu = (
        size(count) if count else "" for count in (node.memory_bytes, node.gpu_memory_bytes)
    )
    return host, f"{node.gpu_name or ''} {gpu}".strip()


def _some(nodes: list[str]) -> str:
    return ", ".join(nodes[:4]) + (f" and {len(nodes) - 4} more" if len(nodes) > 4 else "")
