"""Everything that the service does with Ray."""

from skerry_service.cluster.cluster import Cluster
from skerry_service.cluster.reports import (
    ClusterError,
    DevicesTaken,
    Outcome,
    StorageUnusable,
    SupervisorLost,
)

__all__ = [
    "Cluster",
    "ClusterError",
    "DevicesTaken",
    "Outcome",
    "StorageUnusable",
    "SupervisorLost",
]
