"""Everything that the service does with Ray."""

from skerry_service.cluster.cluster import Cluster
from skerry_service.cluster.reports import ClusterError, DevicesTaken, Report, SupervisorLost

__all__ = ["Cluster", "ClusterError", "DevicesTaken", "Report", "SupervisorLost"]
