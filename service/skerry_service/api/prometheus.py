"""`/metrics`."""

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse

from skerry_service.api import problems
from skerry_service.api.callers import Caller
from skerry_service.errors import Forbidden

MEDIA_TYPE = "text/plain; version=0.0.4"

router = APIRouter(tags=["cluster"], responses=problems.RESPONSES)


@router.get("/metrics", response_class=PlainTextResponse)
def scrape_metrics(request: Request, caller: Caller) -> PlainTextResponse:
    """For viewers and admins. Jobs, devices and requests, even when Ray does not answer."""
    if not caller.sees_every_job:
        raise Forbidden(
            f"/metrics shows every job, and {caller.name} is no viewer or admin. "
            "Make a token with `skerry token create NAME --viewer`."
        )
    return PlainTextResponse(request.app.state.monitor.scrape(), media_type=MEDIA_TYPE)
