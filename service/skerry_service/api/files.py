"""Uploads, named by their content."""

from typing import Annotated

from fastapi import APIRouter, Path, Request, Response
from fastapi.concurrency import run_in_threadpool

from skerry_service.api.bodies import chunks
from skerry_service.api.parameters import TheService
from skerry_service.errors import NotFound
from skerry_service.sources import SHA256
from skerry_service.storage import CHUNK_BYTES

MAX_UPLOAD_BYTES = 2**40

Sha256 = Annotated[str, Path(pattern=f"^{SHA256}$", description="In lower-case hexadecimal.")]

router = APIRouter(prefix="/files", tags=["files"])


@router.put(
    "/{sha256}",
    status_code=201,
    response_class=Response,
    openapi_extra={"requestBody": {"content": {"application/octet-stream": {}}}},
)
async def upload_file(sha256: Sha256, request: Request, service: TheService) -> None:
    """The body is the file. It is kept only if it arrives whole and has this hash."""
    incoming = await run_in_threadpool(service.storage.receive, sha256)
    try:
        pending = bytearray()  # one hop to a thread for many packets
        async for chunk in chunks(request, MAX_UPLOAD_BYTES):
            pending += chunk
            if len(pending) >= CHUNK_BYTES:
                await run_in_threadpool(incoming.write, bytes(pending))
                pending.clear()
        await run_in_threadpool(incoming.write, bytes(pending))
        await run_in_threadpool(incoming.commit)
    finally:
        await run_in_threadpool(incoming.close)


@router.head("/{sha256}", response_class=Response)
def find_file(sha256: Sha256, service: TheService) -> Response:
    """200 with the file's length, or 404."""
    size = service.storage.upload_size(sha256)
    if size is None:
        raise NotFound(f"There is no upload {sha256}.")
    return Response(headers={"Content-Length": str(size)})


@router.delete("/{sha256}", status_code=204)
def delete_file(sha256: Sha256, service: TheService) -> None:
    """Refused while an unfinished job needs the file."""
    service.delete_upload(sha256)
