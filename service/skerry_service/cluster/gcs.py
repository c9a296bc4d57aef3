"""What Ray's control store knows."""

from skerry_service.cluster.links import overriding_url
from skerry_worker.node.ray_private import (
    RayNode,
    Table,
    all_nodes,
    dashboard_address,
    draining_nodes,
    free_resources,
    job_rows,
    total_resources,
)

__all__ = [
    "RayNode",
    "Table",
    "all_nodes",
    "draining_nodes",
    "free_resources",
    "job_rows",
    "total_resources",
]


def live_nodes() -> list[RayNode]:
    return [node for node in all_nodes() if node.alive]


def workers() -> list[RayNode]:
    """The live nodes that can hold a rank."""
    return [node for node in live_nodes() if node.cpus or node.gpus]


def autoscaling() -> bool:
    return any(node.managed for node in live_nodes())


def dashboard_url() -> str | None:
    if url := overriding_url():
        return url
    return f"http://{address}" if (address := dashboard_address()) else None


def selector_of(node_id: str) -> dict[str, str]:
    return {"ray.io/node-id": node_id}
