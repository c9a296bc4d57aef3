"""Ports for Ray's processes, chosen before those start."""

import socket

from ray._private.node import Node
from ray._raylet import (  # type: ignore[attr-defined]
    DASHBOARD_AGENT_LISTEN_PORT_NAME,
    persist_port,
)

AGENT_PORTS = (
    "metrics_agent_port",
    "metrics_export_port",
    "dashboard_agent_listen_port",
    "runtime_env_agent_port",
)


def reserve_port() -> int:
    """Bound but not listening while this process lives, so that only its server will take it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    port: int = holder.getsockname()[1]
    holder.detach()
    return port


def settle_agent_ports(node: Node) -> None:
    """A raylet dies if an agent takes 15 s to report a port, as it may on a busy machine."""
    parameters = node._ray_params
    for name in AGENT_PORTS:
        if not getattr(parameters, name):
            setattr(parameters, name, reserve_port())
    # Ray does not pass this one to the raylet, which looks for it in the agent's file.
    port = parameters.dashboard_agent_listen_port
    persist_port(node._session_dir, node._node_id, DASHBOARD_AGENT_LISTEN_PORT_NAME, port)
