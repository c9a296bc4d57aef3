"""What several routes take."""

from typing import Annotated, Any

from fastapi import Depends, Query, Request
from fastapi.concurrency import run_in_threadpool

from skerry.spec import JobSpec
from skerry_service.api.bodies import chunks, parse_json
from skerry_service.service import Service

MAX_SPEC_BYTES = 2**20

SPEC_BODY: dict[str, Any] = {
    "requestBody": {
        "required": True,
        "content": {"application/json": {"schema": {"$ref": "#/components/schemas/JobSpec"}}},
    }
}


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]


async def _spec(request: Request, service: TheService) -> JobSpec:
    body = b"".join([chunk async for chunk in chunks(request, MAX_SPEC_BYTES)])
    return await run_in_threadpool(lambda: service.admission.parse(*parse_json(body)))


Spec = Annotated[JobSpec, Depends(_spec)]
Limit = Annotated[int, Query(ge=1, le=10_000, description="The most items in the page.")]
Cursor = Annotated[int | None, Query(ge=0, lt=2**31, description="The last page's `next`.")]
