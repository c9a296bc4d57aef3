"""What several routes take."""

from typing import Annotated, Any

from fastapi import Depends, Query, Request

from skerry.faults import SpecError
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
CHANGES_BODY: dict[str, Any] = {
    "requestBody": {
        "content": {
            "application/json": {"schema": {"type": "object"}, "example": {"parallel": {"data": 4}}}
        }
    }
}


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]


async def _body(request: Request) -> bytes:
    return b"".join([chunk async for chunk in chunks(request, MAX_SPEC_BYTES)])


Body = Annotated[bytes, Depends(_body)]


def _spec(body: Body, service: TheService) -> JobSpec:
    return service.admission.parse(*parse_json(body))


def _changes(body: Body) -> Any:
    changes, faults = parse_json(body.strip() or b"null")
    if faults:
        raise SpecError(faults)
    return {} if changes is None else changes


Changes = Annotated[Any, Depends(_changes)]
Spec = Annotated[JobSpec, Depends(_spec)]
Limit = Annotated[int, Query(ge=1, le=10_000, description="The most items in the page.")]
Cursor = Annotated[int | None, Query(ge=0, lt=2**31, description="The last page's `next`.")]
