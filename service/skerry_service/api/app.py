"""The application: all of its routes."""

from importlib.metadata import version

from fastapi import APIRouter, Depends, FastAPI
from fastapi_offline import FastAPIOffline

from skerry_service.api import (
    access,
    charts,
    checkpoints,
    cluster,
    files,
    jobs,
    openapi,
    outputs,
    page,
    problems,
    prometheus,
    public,
    sign_in,
    storage,
)
from skerry_service.api.callers import authorize
from skerry_service.api.parameters import refuse_unknown_parameters
from skerry_service.api.rates import Rates
from skerry_service.exports.http_metrics import Measured
from skerry_service.exports.monitor import Monitor
from skerry_service.service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPIOffline(
        title="Skerry",
        version=version("skerry"),
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    app.state.rates = Rates(service.limits.requests_per_s)
    app.state.codes = sign_in.Codes()
    app.state.monitor = monitor = Monitor(service.store, service.cluster.info)
    app.add_middleware(Measured, metrics=monitor.http)
    problems.install(app)
    openapi.install(app)

    app.include_router(public.router)
    checks = [Depends(authorize), Depends(refuse_unknown_parameters)]
    v1 = APIRouter(prefix="/v1", dependencies=checks, responses=problems.RESPONSES)
    for routes in jobs, outputs, checkpoints, charts, files, storage, cluster, access, sign_in:
        v1.include_router(routes.router)
    app.include_router(v1)
    app.include_router(prometheus.router)
    app.include_router(sign_in.public)
    page.install(app)
    return app
