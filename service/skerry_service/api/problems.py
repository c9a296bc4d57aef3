"""Every error as an RFC 9457 problem document."""

import errno
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from skerry.faults import Fault, SpecError
from skerry_service.cluster import ClusterError
from skerry_service.errors import Conflict, Forbidden, NotFound, QueueFull
from skerry_service.redaction import redact

MEDIA_TYPE = "application/problem+json"
RESPONSES: dict[int | str, dict[str, Any]] = {
    "default": {
        "description": "A problem document.",
        "content": {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}},
    }
}


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[Fault] = []


def install(app: FastAPI) -> None:
    expected = (SpecError, Forbidden, NotFound, Conflict, QueueFull, ClusterError)
    for kind in (*expected, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _explain)


async def _explain(request: Request, error: Exception) -> Response:
    match error:
        case SpecError():
            return _problem(422, str(error), error.errors)
        case RequestValidationError():
            faults = [Fault(field=str(e["loc"][-1]), message=e["msg"]) for e in error.errors()]
            return _problem(422, str(SpecError(faults)), faults)
        case Forbidden():
            return _problem(403, str(error))
        case NotFound():
            return _problem(404, str(error))
        case Conflict():
            return _problem(409, str(error))
        case QueueFull():
            return _problem(429, str(error))
        case ClusterError():
            return _problem(503, redact(str(error)))
        case ClientDisconnect():
            return _problem(400, "The connection closed before the body's end. Send it again.")
        case HTTPException(status_code=404 | 405):
            detail = f"There is no route {request.method} {request.url.path}. /docs lists them."
            return _problem(error.status_code, detail, headers=error.headers)
        case HTTPException():
            return _problem(error.status_code, error.detail, headers=error.headers)
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return _problem(507, "The server's storage is full. Remove old jobs or uploads.")
    return _problem(500, "The server failed. Its log has the cause.")


def _problem(
    status: int, detail: str, errors: Sequence[Fault] = (), headers: Mapping[str, str] | None = None
) -> Response:
    problem = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail, errors=errors)
    return Response(problem.model_dump_json(), status, headers, MEDIA_TYPE)
