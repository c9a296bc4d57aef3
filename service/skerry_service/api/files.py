"""Uploads, named by their content."""

import re
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response
from fastapi.concurrency import run_in_threadpool

from skerry.faults import SpecError
from skerry.job import Page
from skerry_service.api.bodies import chunks
from skerry_service.api.callers import Caller
from skerry_service.api.examples import requests
from skerry_service.api.parameters import Body, TheService, body_of, strict_json
from skerry_service.api.problems import may_give
from skerry_service.errors import NotFound
from skerry_service.sources import SHA256
from skerry_service.storage import CHUNK_BYTES

SPLIT_IT = "Split the file, or ask the operator to raise --max-upload."

Sha256 = Annotated[str, Path(pattern=f"^{SHA256}$", description="In lower-case hexadecimal.")]
_FILE = {
    "text/plain": {"schema": {"type": "string"}, "example": requests.CORPUS},
    "application/octet-stream": {"schema": {"type": "string", "format": "binary"}},
}
_HASHES = {"type": "array", "items": {"type": "string", "pattern": f"^{SHA256}$"}}

router = APIRouter(prefix="/files", tags=["files"])


@router.put(
    "/{sha256}",
    status_code=201,
    response_class=Response,
    openapi_extra={"requestBody": {"content": _FILE}},
    responses=may_give(507),
)
async def upload_file(
    sha256: Sha256, request: Request, caller: Caller, service: TheService
) -> None:
    """The body is the file, of any type. It is kept only if it arrives whole and has this hash."""
    incoming = await run_in_threadpool(service.storage.receive, sha256)
    try:
        pending = bytearray()  # one hop to a thread for many packets
        async for chunk in chunks(request, service.limits.upload_bytes, SPLIT_IT):
            pending += chunk
            if len(pending) >= CHUNK_BYTES:
                await run_in_threadpool(incoming.write, bytes(pending))
                pending.clear()
        await run_in_threadpool(incoming.write, bytes(pending))
        await run_in_threadpool(incoming.commit)
    finally:
        await run_in_threadpool(incoming.close)
    await run_in_threadpool(service.store.uploaders.note, sha256, caller.name)


@router.post("/missing", openapi_extra=body_of(_HASHES, example=[requests.SHA256]))
def find_missing(body: Body, service: TheService) -> Page[str]:
    """Those of a list of hashes that are yet to be uploaded."""
    hashes = strict_json(body)
    if not isinstance(hashes, list) or not all(
        isinstance(each, str) and re.fullmatch(SHA256, each) for each in hashes
    ):
        raise SpecError.at("body", "expected a list of SHA-256 hashes in lower-case hexadecimal.")
    return Page(items=[each for each in hashes if service.storage.upload_size(each) is None])


@router.head("/{sha256}", response_class=Response, responses=may_give(404))
def find_file(sha256: Sha256, service: TheService) -> Response:
    """200 with the file's length, or 404."""
    size = service.storage.upload_size(sha256)
    if size is None:
        raise NotFound(f"There is no upload {sha256}.")
    return Response(headers={"Content-Length": str(size)})


@router.delete("/{sha256}", status_code=204, responses=may_give(403, 404, 409, 507))
def delete_file(sha256: Sha256, caller: Caller, service: TheService) -> None:
    """For whoever first sent the file, and admins. Refused while an unfinished job needs it."""
    service.delete_upload(sha256, caller)
