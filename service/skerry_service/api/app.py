"""The application: its routes and the OpenAPI document."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI
from fastapi_offline import FastAPIOffline

from skerry.spec import JobSpec
from skerry_service.api import (
    access,
    charts,
    cluster,
    exports,
    files,
    jobs,
    outputs,
    page,
    previews,
    problems,
    prometheus,
)
from skerry_service.api.callers import identify
from skerry_service.api.rates import Rates
from skerry_service.service import Service


def _with_bodies(openapi: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Routes read specs themselves, so FastAPI does not know their schema."""
    document = openapi()
    for model in (JobSpec, problems.Problem):
        schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
        schemas = {**schema.pop("$defs"), model.__name__: schema}
        document["components"]["schemas"].update(schemas)
    return document


def create_app(service: Service) -> FastAPI:
    app = FastAPIOffline(title="Skerry", version=version("skerry"), redoc_url=None)
    app.openapi = partial(_with_bodies, app.openapi)  # type: ignore[method-assign]
    app.state.service = service
    app.state.rates = Rates(service.limits.requests_per_s)
    problems.install(app)

    v1 = APIRouter(prefix="/v1", dependencies=[Depends(identify)], responses=problems.RESPONSES)
    for routes in (jobs, previews, outputs, charts, exports, files, cluster, access):
        v1.include_router(routes.router)
    app.include_router(v1)
    prometheus.install(app, service)
    page.install(app)

    @app.get("/healthz", tags=["cluster"])
    async def healthz() -> dict[str, str]:
        """Answers while the server is up. It needs no token."""
        return {"status": "ok"}

    return app
