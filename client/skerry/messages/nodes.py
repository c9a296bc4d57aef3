"""What a node's agent finds out, for the preflight and the planner."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Hardware:
    memory_bytes: int | None = None
    gpu_memory_bytes: int | None = None
    gpu_name: str | None = None


@dataclass(frozen=True)
class Facts:
    interfaces: dict[str, str | None]
    """Each one's address, IPv4 if it has one; None if it has none or is down."""
    versions: dict[str, str | None]
    nccl_ifname: str | None = None
    storage_fault: str | None = None
    rdma_speed: float | None = None


class Endpoint(NamedTuple):
    address: str
    port: int
    key: bytes = b""
    """Of the responder there. Without one, all there is to learn is that the port accepts."""


class Reach(NamedTuple):
    """The result of trying a link."""

    error: str | None = None
    latency_s: float = 0.0
    """One way."""
    bytes_per_s: float = 0.0
