"""What several routes take."""

from typing import Annotated, Any

from fastapi import Depends, Query, Request

from skerry.faults import SpecError
from skerry.spec.syntax import MAX_BYTES
from skerry_service.api.bodies import chunks, parse_json
from skerry_service.api.examples.requests import CHANGES, SPECS
from skerry_service.service import Service


def body_of(schema: dict[str, Any], *, required: bool = True, **notes: Any) -> dict[str, Any]:
    """Routes read bodies themselves: FastAPI would, without a bound, before it knew the caller."""
    content = {"application/json": {"schema": schema, **notes}}
    return {"requestBody": {"required": required, "content": content}}


SPEC_BODY = body_of({"$ref": "#/components/schemas/JobSpec"}, examples=SPECS)
CHANGES_BODY = body_of(
    {"type": ["object", "null"], "description": "Any part of a spec."},
    required=False,
    examples=CHANGES,
)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]


async def _body(request: Request) -> bytes:
    advice = "Data belongs in an upload, and many files in a folder or a glob."
    return b"".join([chunk async for chunk in chunks(request, MAX_BYTES, advice)])


Body = Annotated[bytes, Depends(_body)]


def strict_json(body: bytes) -> Any:
    document, faults = parse_json(body)
    if faults:
        raise SpecError(faults)
    return document


def _changes(body: Body) -> Any:
    changes = strict_json(body.strip() or b"null")
    return {} if changes is None else changes


Changes = Annotated[Any, Depends(_changes)]
Limit = Annotated[int, Query(ge=1, le=10_000, description="The most items in the page.")]
Cursor = Annotated[int | None, Query(ge=0, lt=2**31, description="The last page's `next`.")]
