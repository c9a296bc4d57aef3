"""All that Prometheus scrapes. Each server has its own, and nothing is registered globally."""

from collections.abc import Callable, Iterator
from importlib.metadata import version

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import InfoMetricFamily
from prometheus_client.registry import Collector

from skerry.cluster import ClusterInfo
from skerry_service.exports.cluster_metrics import ClusterMetrics
from skerry_service.exports.http_metrics import HttpMetrics
from skerry_service.exports.job_metrics import JobMetrics
from skerry_service.store import Store


class Monitor(Collector):
    def __init__(self, store: Store, cluster_info: Callable[[], ClusterInfo]) -> None:
        self.http = HttpMetrics()
        self._build = InfoMetricFamily(
            "skerry_build", "The server.", {"version": version("skerry")}
        )
        self._cluster, self._jobs = ClusterMetrics(cluster_info), JobMetrics(store)
        self._process = ProcessCollector("skerry", registry=None)

    def scrape(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield self._build
        for part in (self._cluster, self._jobs, self.http, self._process):
            for metric in part.collect():
                # Prometheus would store these as series. The library's switch for them is global.
                created = f"{metric.name}_created"
                metric.samples = [sample for sample in metric.samples if sample.name != created]
                yield metric
