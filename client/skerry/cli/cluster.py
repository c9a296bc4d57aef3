"""Commands about the cluster."""

from typer import Exit

from skerry.cli.options import Json
from skerry.cli.terminal import plain, print_json, size, table, terminal, waiting, warning_text
from skerry.cluster import DEFAULT_BLOCK, ClusterInfo, Devices, Node
from skerry.sdk.blocking import Client


def cluster(as_json: Json = False) -> None:
    """Show the cluster's blocks, nodes and free devices."""
    info = Client().cluster()
    if as_json:
        print_json(info)
        return
    console = terminal()
    headers = ("Block", "Node", "Free GPUs", "Free CPU slots", "Memory", "GPU")
    console.print(table(headers, _rows(info)), soft_wrap=False)
    for node in info.unreachable:
        where = f"{node.address} of block {node.block or DEFAULT_BLOCK}"
        console.print(warning_text(f"{where} does not answer, and is not counted."))
    if info.autoscaling:
        console.print("\nThe cluster grows with demand.")
    if info.dashboard_url:
        console.print(plain(f"\nRay dashboard: {info.dashboard_url}"))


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
        terminal().print(table(("", "Check", "Nodes", "Found"), rows), soft_wrap=False)
    raise Exit(0 if diagnosis.ok else 1)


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
