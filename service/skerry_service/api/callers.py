"""Who is asking, and whether they may."""

from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from skerry.access import TokenInfo
from skerry_service.api.parameters import TheService
from skerry_service.errors import Forbidden
from skerry_service.service import check_owner

_SCHEME = HTTPBearer(
    scheme_name="token",
    description="The one in the server's `SKERRY_HOME/token`, or one from `skerry token create`.",
    auto_error=False,
)
Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(_SCHEME)]


async def identify(given: Bearer, request: Request, service: TheService) -> TokenInfo:
    caller = service.store.tokens.holder(given.credentials) if given else None
    if caller is None:
        raise HTTPException(
            401,
            "Send `Authorization: Bearer TOKEN`, with a token from `skerry token create` or the "
            "one in the server's SKERRY_HOME/token. Skerry's clients read it from SKERRY_TOKEN.",
            {"WWW-Authenticate": "Bearer"},
        )
    if not request.app.state.rates.allow(caller.name):
        raise HTTPException(
            429,
            f"{caller.name} is over the limit of {service.limits.requests_per_s:,} requests a "
            "second. Slow down, or ask the operator to raise --max-rate.",
            {"Retry-After": "1"},
        )
    return caller


Caller = Annotated[TokenInfo, Depends(identify)]


async def _admin(caller: Caller) -> None:
    if not caller.admin:
        raise Forbidden(f"Only an admin may manage tokens, and {caller.name} is none.")


def _owner(job_id: str, caller: Caller, service: TheService) -> None:
    job = service.store.get(job_id)
    check_owner(caller, job.owner, f"Job {job.id}")


ADMINS_ONLY = [Depends(_admin)]
OWNER_ONLY = [Depends(_owner)]
