"""The cluster's devices of one kind, by block."""

import ipaddress
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from skerry.cluster import DEFAULT_BLOCK, Node
from skerry_service.planning.gpus import peak_flops
from skerry_service.planning.hardware import USABLE_MEMORY, Device


@dataclass(frozen=True)
class Host:
    """The devices that one node has in one block."""

    node: Node
    block: str
    free: int
    memory: int | None
    """What is usable: of each GPU, or of the whole node for CPU slots."""
    speed: float


Blocks = dict[str, list[Host]]


def idle(nodes: Iterable[Node]) -> list[Node]:
    """The same nodes with nothing running on them."""
    return [n.model_copy(update={"free_gpus": n.gpus, "free_cpus": n.cpus}) for n in nodes]


def device_on(nodes: Iterable[Node], wanted: Device | Literal["auto"]) -> Device:
    if wanted != "auto":
        return wanted
    return "cuda" if any(node.gpus for node in nodes) else "cpu"


def all_of(node: Node, device: str) -> int:
    return node.gpus if device == "cuda" else node.cpus


def free_of(node: Node, device: str) -> int:
    return node.free_gpus if device == "cuda" else node.free_cpus


def device_speeds(nodes: list[Node], device: Device) -> dict[str, float]:
    """By node id: its label, or else its GPU's peak over that of the fastest type.

    A GPU of an unknown type counts as the slowest known one, so that it holds nobody up.
    """
    peaks = [peak_flops(node.gpu_name) if device == "cuda" else None for node in nodes]
    known = set(filter(None, peaks)) or {1.0}
    least, most = min(known), max(known)
    pairs = zip(nodes, peaks, strict=True)
    return {node.id: node.speed or round((peak or least) / most, 3) for node, peak in pairs}


def find_blocks(nodes: list[Node], device: Device, per_block: int | None) -> Blocks:
    blocks: Blocks = {}
    counted, speeds = 0, device_speeds(nodes, device)
    for node in sorted(nodes, key=by_address):
        total, free = all_of(node, device), free_of(node, device)
        if node.block or not per_block:
            parts = {node.block or DEFAULT_BLOCK: total}
        else:
            parts = dict(_cut(counted, counted + total, per_block))
            counted += total
        memory = node.gpu_memory_bytes if device == "cuda" else node.memory_bytes
        usable = int(memory * USABLE_MEMORY) if memory else None
        # Ray tells how many devices are free, not which. Taking them to be those of the node's
        # largest parts lets a second job have the shape that the first one got.
        for block, size in sorted(parts.items(), key=lambda part: -part[1]):
            if (taken := min(size, free)) > 0:
                blocks.setdefault(block, []).append(
                    Host(node, block, taken, usable, speeds[node.id])
                )
                free -= taken
    return blocks


def free_devices(blocks: Blocks) -> list[int]:
    return [sum(host.free for host in hosts) for hosts in blocks.values()]


def with_room(blocks: Blocks, device: Device, rank_bytes: int) -> Blocks:
    """Only the devices whose memory holds a rank of this size."""
    roomy: Blocks = {}
    seated: dict[str, int] = {}
    for block, hosts in blocks.items():
        for host in hosts:
            room = host.free
            if host.memory and device == "cpu":
                room = min(room, host.memory // rank_bytes - seated.get(host.node.id, 0))
                seated[host.node.id] = seated.get(host.node.id, 0) + room
            if room and rank_bytes <= (host.memory or rank_bytes):
                roomy.setdefault(block, []).append(replace(host, free=room))
    return roomy


def _cut(start: int, stop: int, per_block: int) -> Iterator[tuple[str, int]]:
    while start < stop:
        index = start // per_block
        end = min(stop, (index + 1) * per_block)
        yield f"{DEFAULT_BLOCK}-{index}", end - start
        start = end


def by_address(node: Node) -> tuple[float, int, str, str]:
    """The order in which `gpus_per_block` counts nodes, and in which the cluster lists them."""
    return *_in_order(node.address), node.id


@lru_cache(maxsize=2**14)
def _in_order(address: str) -> tuple[float, int, str]:
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return float("inf"), 0, address
    return parsed.version, int(parsed), ""
