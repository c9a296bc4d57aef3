"""The cluster's devices and health."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import BaseModel, Field

from skerry.cluster import ClusterInfo, Diagnosis, OutOfService
from skerry.redaction import redact
from skerry.spec.values import expects
from skerry_service.api.callers import ADMINS_ONLY, Caller
from skerry_service.api.parameters import Body, TheService, body_of, strict_model
from skerry_service.api.problems import may_give
from skerry_service.scheduling.roster import occupied

router = APIRouter(tags=["cluster"], responses=may_give(503))


class DrainRequest(BaseModel, extra="forbid"):
    reason: Annotated[
        Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f-\x9f]{1,200}$")] | None,
        expects("one line of up to 200 characters, or null"),
    ] = None


@router.get("/cluster")
def get_cluster(service: TheService) -> ClusterInfo:
    """Blocks, nodes, devices, what is free, and which nodes are out of service."""
    return occupied(service.cluster.info(), service.store)


@router.post(
    "/nodes/{address}/drain",
    dependencies=ADMINS_ONLY,
    openapi_extra=body_of(
        DrainRequest.model_json_schema(), example={"reason": "A new fan"}, required=False
    ),
    responses=may_give(404, 409),
)
def drain_node(address: str, body: Body, caller: Caller, service: TheService) -> OutOfService:
    """For admins. The node's jobs save and move. It is empty once `workers` is 0 in the cluster."""
    wanted = strict_model(DrainRequest, body.strip() or b"{}")
    reason = redact(wanted.reason) if wanted.reason else f"{caller.name} gave no reason."
    return service.scheduler.roster.drain(address, reason)


@router.post("/nodes/{address}/undrain", dependencies=ADMINS_ONLY, responses=may_give(404, 409))
def undrain_node(address: str, service: TheService) -> ClusterInfo:
    """For admins. A drained or faulty node takes jobs again."""
    service.scheduler.roster.undrain(address)
    return occupied(service.cluster.info(), service.store)


@router.post("/doctor")
def run_doctor(service: TheService) -> Diagnosis:
    """Check versions, storage, interfaces and links on every node."""
    return service.cluster.doctor()
