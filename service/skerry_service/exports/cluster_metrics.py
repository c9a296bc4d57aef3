"""Prometheus metrics of the cluster, which must come in time even when Ray is silent."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from skerry.cluster import DEFAULT_BLOCK, ClusterInfo
from skerry_service.background import in_background
from skerry_service.cluster import ClusterError

ANSWER_S = 5.0
"""Half of Prometheus's default timeout for a scrape."""


class ClusterMetrics:
    def __init__(self, info: Callable[[], ClusterInfo]) -> None:
        self._info = info
        self._lock = threading.Lock()
        self._answer: Future[ClusterInfo] | None = None
        self._deadline = 0.0

    def collect(self) -> Iterator[Metric]:
        info = self._ask()
        text = f"1 if Ray answered within {ANSWER_S:g} s. At 0 there are no nodes or devices."
        yield GaugeMetricFamily("skerry_ray_up", text, int(info is not None))
        if info:
            yield from _devices(info)
            yield from _nodes(info)

    def _ask(self) -> ClusterInfo | None:
        """Scrapes share a call that is under way, so a silent Ray holds up one thread in all."""
        with self._lock:
            if self._answer is None or self._answer.done():
                self._answer = in_background("scrape", self._info)
                self._deadline = time.monotonic() + ANSWER_S
            answer, deadline = self._answer, self._deadline
        try:
            return answer.result(deadline - time.monotonic())
        except (ClusterError, TimeoutError):
            return None


def _devices(info: ClusterInfo) -> list[Metric]:
    labels = ["block", "device"]
    text = "GPUs and CPU slots of the nodes that answer."
    every = GaugeMetricFamily("skerry_devices", text, labels=labels)
    free = GaugeMetricFamily("skerry_devices_free", "Those that nothing holds.", labels=labels)
    for block in info.blocks:
        kinds = ("cuda", block.gpus, block.free_gpus), ("cpu", block.cpus, block.free_cpus)
        for device, count, free_count in kinds:
            if count:
                every.add_metric([block.name, device], count)
                free.add_metric([block.name, device], free_count)
    return [every, free]


def _nodes(info: ClusterInfo) -> list[Metric]:
    answering = {block.name: len(block.nodes) for block in info.blocks}
    silent = Counter(node.block or DEFAULT_BLOCK for node in info.unreachable)
    nodes = GaugeMetricFamily("skerry_nodes", "Nodes that answer.", labels=["block"])
    text = "Nodes that do not answer, and that Ray has not yet given up."
    unreachable = GaugeMetricFamily("skerry_nodes_unreachable", text, labels=["block"])
    for block in sorted(answering.keys() | silent.keys()):
        nodes.add_metric([block], answering.get(block, 0))
        unreachable.add_metric([block], silent[block])
    text, labels = "1 for each node that gets no job.", ["node", "block", "kind", "reason"]
    out = GaugeMetricFamily("skerry_node_out_of_service", text, labels=labels)
    for entry in {entry.address: entry for entry in info.out_of_service}.values():
        block = (entry.node.block or DEFAULT_BLOCK) if entry.node else ""
        out.add_metric([entry.address, block, entry.kind, entry.reason], 1)
    return [nodes, unreachable, out]
