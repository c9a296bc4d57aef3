"""`/metrics`."""

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import PlainTextResponse

from skerry_service.api import problems
from skerry_service.api.callers import identify
from skerry_service.exports.http_metrics import Measured
from skerry_service.exports.monitor import Monitor
from skerry_service.service import Service

MEDIA_TYPE = "text/plain; version=0.0.4"

router = APIRouter(tags=["cluster"], dependencies=[Depends(identify)], responses=problems.RESPONSES)


def install(app: FastAPI, service: Service) -> None:
    app.state.monitor = monitor = Monitor(service.store, service.cluster.info)
    app.add_middleware(Measured, metrics=monitor.http)
    app.include_router(router)


@router.get("/metrics", response_class=PlainTextResponse)
def scrape_metrics(request: Request) -> PlainTextResponse:
    """Jobs, devices and requests, for Prometheus. It answers even when Ray does not."""
    return PlainTextResponse(request.app.state.monitor.scrape(), media_type=MEDIA_TYPE)
