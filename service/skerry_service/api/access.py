"""Tokens, and the operator's limits."""

from typing import Annotated

from fastapi import APIRouter, Depends, Response
from pydantic import BaseModel, Field, StrictBool

from skerry.access import Limits, NewToken, TokenInfo
from skerry.faults import SpecError
from skerry.job import Page
from skerry.spec.values import Priority, expects
from skerry_service.api.callers import ADMINS_ONLY
from skerry_service.api.parameters import (
    Body,
    Cursor,
    Limit,
    TheService,
    body_of,
    page_of,
    strict_model,
)
from skerry_service.api.problems import may_give

router = APIRouter(tags=["access"])


class TokenRequest(BaseModel, extra="forbid"):
    name: Annotated[
        str,
        Field(pattern=r"^[a-z0-9][a-z0-9._@-]{0,63}$"),
        expects("up to 64 lower-case letters, digits and . _ @ -, the first a letter or digit"),
    ]
    admin: StrictBool = False
    viewer: StrictBool = False
    max_priority: Annotated[Priority | None, expects("a whole number, or null")] = None
    max_devices: Annotated[
        Annotated[int, Field(strict=True, ge=1, lt=2**31)] | None,
        expects("a whole number from 1, or null"),
    ] = None


def _request(body: Body) -> TokenRequest:
    wanted = strict_model(TokenRequest, body)
    if wanted.viewer and wanted.admin:
        raise SpecError.at("viewer", "a token is an admin's or a viewer's, not both. Keep one.")
    for limit in "max_priority", "max_devices":
        if wanted.viewer and getattr(wanted, limit):
            raise SpecError.at(limit, "a viewer submits no jobs. Leave it out.")
    return wanted


@router.post(
    "/tokens",
    status_code=201,
    dependencies=ADMINS_ONLY,
    openapi_extra=body_of(
        TokenRequest.model_json_schema(), example={"name": "ada", "admin": False}
    ),
    responses=may_give(409),
)
def create_token(
    wanted: Annotated[TokenRequest, Depends(_request)], service: TheService, response: Response
) -> NewToken:
    """For admins. Only this answer holds the token."""
    response.headers["Cache-Control"] = "no-store"
    return service.store.tokens.create(**dict(wanted))


@router.get("/tokens", dependencies=ADMINS_ONLY)
def list_tokens(service: TheService, cursor: Cursor = None, limit: Limit = 1000) -> Page[TokenInfo]:
    """For admins. By name."""
    return page_of(service.store.tokens.all(), cursor, limit)


@router.delete("/tokens/{name}", dependencies=ADMINS_ONLY, responses=may_give(404, 409))
def revoke_token(name: str, service: TheService) -> TokenInfo:
    """For admins. The token's jobs go on."""
    return service.store.tokens.revoke(name)


@router.get("/limits")
async def get_limits(service: TheService) -> Limits:
    """The limits that the operator sets."""
    return service.limits
