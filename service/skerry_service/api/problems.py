"""Every error as an RFC 9457 problem document."""

import logging
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import compile_path

from skerry.faults import Fault, SpecError
from skerry.redaction import redact
from skerry.retries import is_passing
from skerry.storage import StorageError
from skerry_service.cluster import ClusterError
from skerry_service.errors import Conflict, Forbidden, NotFound, QueueFull

MEDIA_TYPE = "application/problem+json"
_FAILED = "The server failed. Its log has the cause."
_NO_WRITES = "The server's storage takes no writes ({}). If it is full, remove old jobs or uploads."
_BAD_FIELD = Fault(field="optimizer.beta", message="unknown key. Did you mean betas?")
_KINDS = {  # what each status means, and an example's detail
    401: ("The token is missing, wrong or revoked.", "Send `Authorization: Bearer TOKEN`."),
    403: ("The token may not do this.", "Only an admin may do this, and ada is none."),
    404: ("There is no such thing.", "There is no job 'job-0'. `skerry ls` lists the jobs."),
    409: ("It does not suit the present state.", "Job job-4f1c9a07be is running. Cancel it first."),
    413: ("The body is too large.", "The body is over the limit of 1,048,576 bytes."),
    416: ("The range is outside the file.", "The range holds none of the file's 512 bytes."),
    422: ("Bad input. `errors` lists each field at fault.", str(_BAD_FIELD)),
    429: (
        "With `Retry-After`, the token asks too often. Without, its owner's queue is full.",
        "ada is over the limit of 500 requests a second.",
    ),
    500: ("A fault of the server.", _FAILED),
    503: (
        "Ray or the storage does not answer. Try again.",
        "Ray's head has died, and is being started again.",
    ),
    507: ("The storage is full, or read-only.", _NO_WRITES.format("No space left on device")),
}


class Problem(BaseModel, use_attribute_docstrings=True):
    """An RFC 9457 problem document."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    """What is wrong, and what to do."""
    errors: list[Fault] = []


def described(status: int) -> dict[str, Any]:
    """As a response of the OpenAPI document."""
    meaning, detail = _KINDS[status]
    example = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail)
    example.errors = [_BAD_FIELD] if status == 422 else []
    content = {"schema": {"$ref": "#/components/schemas/Problem"}, "example": example.model_dump()}
    return {"description": meaning, "content": {MEDIA_TYPE: content}}


def may_give(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """A route's `responses`. Those that follow from its parameters and body are added for it."""
    return {status: described(status) for status in statuses}


RESPONSES = may_give(401, 429, 500)
"""Of every route that needs a token."""


def install(app: FastAPI) -> None:
    expected = (SpecError, Forbidden, NotFound, Conflict, QueueFull, ClusterError)
    for kind in (
        *expected,
        StorageError,
        OperationalError,
        RequestValidationError,
        HTTPException,
        ClientDisconnect,
        Exception,
    ):
        app.add_exception_handler(kind, _explain)


async def _explain(request: Request, error: Exception) -> Response:
    match error:
        case SpecError():
            return _problem(422, str(error), error.errors)
        case RequestValidationError():
            faults = [Fault(field=_parameter(e["loc"]), message=e["msg"]) for e in error.errors()]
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
            allow = _allow(request) if error.status_code == 405 else None
            return _problem(error.status_code, detail, headers=allow or error.headers)
        case HTTPException():
            return _problem(error.status_code, error.detail, headers=error.headers)
        case StorageError() if is_passing(error):
            return _problem(503, redact(f"The server's storage does not answer: {error}"))
        case StorageError():
            return _problem(507, redact(_NO_WRITES.format(error)))
        case OperationalError() if "disk is full" in str(error.orig):  # SQLite's
            return _problem(507, _NO_WRITES.format(error.orig))
        case OperationalError():  # the others are logged where they go unhandled
            logging.getLogger(__name__).error("The database failed", exc_info=error)
    return _problem(500, _FAILED)


def _parameter(location: Sequence[str | int]) -> str:
    """A repeated parameter's location ends with the item's index."""
    return next(part for part in reversed(location) if isinstance(part, str))


def _allow(request: Request) -> dict[str, str]:
    """Starlette would name only the methods of the path's first route."""
    paths = request.app.openapi()["paths"]
    for path in sorted(paths, key=lambda path: path.count("{")):
        if compile_path(path)[0].match(request.url.path):
            return {"Allow": ", ".join(sorted(paths[path])).upper()}
    return {}


def _problem(
    status: int, detail: str, errors: Sequence[Fault] = (), headers: Mapping[str, str] | None = None
) -> Response:
    problem = Problem(
        title=HTTPStatus(status).phrase, status=status, detail=detail, errors=[*errors]
    )
    return Response(problem.model_dump_json(), status, headers, MEDIA_TYPE)
