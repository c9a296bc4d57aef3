"""The application: routes, the token and the OpenAPI document."""

import secrets
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi_offline import FastAPIOffline

from skerry.spec import JobSpec
from skerry_service.api import cluster, files, jobs, outputs, problems
from skerry_service.service import Service

Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def _with_bodies(openapi: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Routes read specs themselves, so FastAPI does not know their schema."""
    document = openapi()
    for model in (JobSpec, problems.Problem):
        schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
        schemas = {**schema.pop("$defs"), model.__name__: schema}
        document["components"]["schemas"].update(schemas)
    return document


def create_app(service: Service, token: str) -> FastAPI:
    async def authorize(given: Bearer) -> None:
        if not given or not secrets.compare_digest(given.credentials.encode(), token.encode()):
            raise HTTPException(
                401,
                "Send `Authorization: Bearer TOKEN`, with the token in the server's "
                "SKERRY_HOME/token. Skerry's clients read it from SKERRY_TOKEN.",
                {"WWW-Authenticate": "Bearer"},
            )

    app = FastAPIOffline(title="Skerry", version=version("skerry"), redoc_url=None)
    app.openapi = partial(_with_bodies, app.openapi)  # type: ignore[method-assign]
    app.state.service = service
    problems.install(app)

    v1 = APIRouter(prefix="/v1", dependencies=[Depends(authorize)], responses=problems.RESPONSES)
    for routes in (jobs, outputs, files, cluster):
        v1.include_router(routes.router)
    app.include_router(v1)

    @app.get("/healthz", tags=["cluster"])
    async def healthz() -> dict[str, str]:
        """Answers while the server is up. It needs no token."""
        return {"status": "ok"}

    return app
