"""What Ray's control store knows. Ray has no public calls with timeouts for this."""

from dataclasses import dataclass
from typing import Any

import ray
from ray._private import state
from ray._private.worker import global_worker
from ray.core.generated.common_pb2 import NodeDeathInfo
from ray.core.generated.gcs_pb2 import GcsNodeInfo

from skerry_service.cluster.links import overriding_url

TIMEOUT_S = 10
NODE_ID_LABEL = "ray.io/node-id"


@dataclass(frozen=True)
class RayNode:
    id: str
    address: str
    port: int
    cpus: int
    gpus: int
    labels: dict[str, str]
    alive: bool
    lost_at: float | None
    """When Ray gave it up, unless it left in order."""
    managed: bool
    """Whether an autoscaler launched it."""


def all_nodes() -> list[RayNode]:
    return [
        RayNode(
            id=node.node_id.hex(),
            address=node.node_manager_address,
            port=node.node_manager_port,
            cpus=int(node.resources_total.get("CPU", 0)),
            gpus=int(node.resources_total.get("GPU", 0)),
            labels=dict(node.labels),
            alive=node.state == GcsNodeInfo.ALIVE,
            lost_at=node.end_time_ms / 1000
            if node.death_info.reason == NodeDeathInfo.UNEXPECTED_TERMINATION
            else None,
            managed=bool(node.node_type_name),
        )
        for node in global_worker.gcs_client.get_all_node_info(timeout=TIMEOUT_S).values()
    ]


def live_nodes() -> list[RayNode]:
    return [node for node in all_nodes() if node.alive]


def workers() -> list[RayNode]:
    """The live nodes that can hold a rank."""
    return [node for node in live_nodes() if node.cpus or node.gpus]


def free_resources() -> dict[str, dict[str, float]]:
    return state.available_resources_per_node()


def total_resources() -> dict[str, dict[str, float]]:
    return state.total_resources_per_node()


def autoscaling() -> bool:
    return any(node.managed for node in live_nodes())


def dashboard_url() -> str | None:
    if url := overriding_url():
        return url
    address = global_worker.gcs_client.internal_kv_get(b"webui:url", b"dashboard", TIMEOUT_S)
    return f"http://{address.decode()}" if address else None


def own_node() -> dict[str, str]:
    """A label selector for the service's node, which no fault of the network cuts off from it."""
    return {NODE_ID_LABEL: ray.get_runtime_context().get_node_id()}


class Table:
    """Text by key, kept by Ray for as long as the cluster lives."""

    def __init__(self, name: str) -> None:
        self._name = name.encode()
        self._store: Any = global_worker.gcs_client

    def get(self, key: str) -> str | None:
        value = self._store.internal_kv_get(key.encode(), self._name, TIMEOUT_S)
        return None if value is None else value.decode()

    def put(self, key: str, value: str) -> None:
        self._store.internal_kv_put(key.encode(), value.encode(), True, self._name, TIMEOUT_S)

    def remove(self, key: str) -> None:
        self._store.internal_kv_del(key.encode(), False, self._name, TIMEOUT_S)

    def keys(self) -> list[str]:
        return [key.decode() for key in self._store.internal_kv_keys(b"", self._name, TIMEOUT_S)]
