"""The cluster's devices and health."""

from fastapi import APIRouter

from skerry.cluster import ClusterInfo, Diagnosis
from skerry_service.api.parameters import TheService
from skerry_service.api.problems import may_give

router = APIRouter(tags=["cluster"], responses=may_give(503))


@router.get("/cluster")
def get_cluster(service: TheService) -> ClusterInfo:
    """Blocks, nodes, devices, and what is free."""
    return service.cluster.info()


@router.post("/doctor")
def run_doctor(service: TheService) -> Diagnosis:
    """Check versions, storage, interfaces and links on every node."""
    return service.cluster.doctor()
