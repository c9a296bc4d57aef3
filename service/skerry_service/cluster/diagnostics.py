"""The doctor's checks and the planner's measurements, both made by an examiner actor."""

import threading
import time
import uuid
from typing import Any

import ray

from skerry.cluster import BLOCK_LABEL, DEFAULT_BLOCK, Check, Diagnosis, Node
from skerry_service.cluster import gcs
from skerry_service.cluster.agents import Agents, actor_class
from skerry_service.cluster.marker import place_marker, remove_marker
from skerry_service.cluster.nodes import Nodes

EXAMINE_S = 280.0
REMEMBER_LOST_S = 3600.0
RETRY_S = 60.0
"""How long speeds stand that were measured while a node or link was out."""


class Diagnostics:
    def __init__(self, agents: Agents, nodes: Nodes, storage: str) -> None:
        self._agents = agents
        self._nodes = nodes
        self._storage = storage
        self._speeds: dict[tuple[Any, ...], tuple[dict[str, Any], float]] = {}
        self._measuring = threading.Lock()  # two measurements would halve each other

    def doctor(self) -> Diagnosis:
        info, name = self._nodes.info(), uuid.uuid4().hex
        nodes = [*info.nodes, *info.unreachable]
        marker = place_marker(self._storage, name)
        try:
            with self._measuring:
                version, cuda = self._agents.version, info.gpus > 0
                findings = self._examine(nodes, "doctor", marker, version, cuda)
        finally:
            remove_marker(self._storage, name)
        checks = [Check(**finding) for finding in findings] + _lost_nodes()
        if not nodes and not info.autoscaling:
            detail = "No node has a CPU slot or a GPU. Join one with `ray start --address`."
            checks.append(Check(name="links", ok=False, nodes=[], detail=detail))
        return Diagnosis(ok=all(check.ok for check in checks), checks=checks)

    def speeds(self, device: str) -> dict[str, Any]:
        with self._measuring:
            info = self._nodes.info()
            cuda = device == "cuda" or (device == "auto" and info.gpus > 0)
            nodes = [node for node in info.nodes if (node.gpus if cuda else node.cpus)]
            key = (cuda, *(node.id for node in nodes))
            if key not in self._speeds or self._speeds[key][1] < time.monotonic():
                described = [node.model_dump() for node in nodes]
                speeds, whole = self._examine(nodes, "speeds", cuda, described)
                self._speeds[key] = speeds, float("inf") if whole else time.monotonic() + RETRY_S
            return self._speeds[key][0]

    def _examine(self, nodes: list[Node], method: str, *arguments: Any) -> Any:
        ports = {node.id: node.port for node in gcs.all_nodes()}
        sites = {
            node.id: node.model_dump(include={"address", "block_ifname", "socket_ifname"})
            | {"block": node.block or DEFAULT_BLOCK, "port": ports[node.id]}
            | {"agent": self._agents.on(node.id)}
            for node in nodes
        }
        options = actor_class("Examiner").options(num_cpus=0, label_selector=gcs.own_node())
        examiner = options.remote(sites)
        try:
            return ray.get(getattr(examiner, method).remote(*arguments), timeout=EXAMINE_S)
        finally:
            ray.kill(examiner)


def _lost_nodes() -> list[Check]:
    """Within a minute Ray gives up nodes that it cannot reach, and no longer offers them."""
    nodes = gcs.all_nodes()
    back = {node.address for node in nodes if node.alive}
    blocks: dict[str, set[str]] = {}
    for node in nodes:
        if node.address not in back and time.time() - (node.lost_at or 0) < REMEMBER_LOST_S:
            blocks.setdefault(node.labels.get(BLOCK_LABEL, DEFAULT_BLOCK), set()).add(node.address)
    return [
        Check(
            name="links",
            ok=False,
            nodes=sorted(addresses),
            detail=f"Ray lost {', '.join(sorted(addresses))} of block {block} in the last hour. "
            "Check those nodes and the uplink to their block, then start Ray on them again.",
        )
        for block, addresses in blocks.items()
    ]
