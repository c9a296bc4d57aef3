"""Jobs as routes send them. Reads are put together from the listing's JSON."""

from fastapi.concurrency import run_in_threadpool
from pydantic_core import to_json

from skerry.access import TokenInfo
from skerry.job import JobInfo
from skerry_service.errors import NoSuchJob
from skerry_service.rights import Right, json_for_watchers, right_to
from skerry_service.service import Service
from skerry_service.store import Job
from skerry_service.store.listing import Entry, Wanted
from skerry_service.store.transitions import FINISHED


def job_info(service: Service, job: Job) -> JobInfo:
    return job.info().model_copy(update={"dashboard_url": _dashboard_url(service, job)})


async def page_json(
    service: Service, caller: TokenInfo, wanted: Wanted, cursor: int | None, limit: int
) -> bytes:
    """A `Page[JobInfo]`."""
    page = service.store.listing.page(caller, wanted, cursor, limit)
    items = await _objects(service, caller, page.entries)
    return b"".join([b'{"items":[', *items, b'],"next":', to_json(page.next), b"}"])


async def job_json(service: Service, caller: TokenInfo, job_id: str) -> bytes:
    """A `JobInfo`, from the same source as a page, so that neither is ever behind the other."""
    entry = service.store.listing.get(job_id)
    if entry and (pieces := await _objects(service, caller, [entry])):
        return b"".join(pieces)
    raise NoSuchJob(job_id)


async def _objects(service: Service, caller: TokenInfo, entries: list[Entry]) -> list[bytes]:
    """With commas between them. In pieces, so that a large page is copied once."""
    listing = service.store.listing
    found = listing.at_hand(entries)
    if missing := [entry for entry in entries if entry not in found]:
        found |= await run_in_threadpool(listing.load, missing)
    pieces: list[bytes] = []
    for entry in entries:
        if rendered := found.get(entry):
            link = b',"dashboard_url":%b,' % to_json(_dashboard_url(service, entry))
            progress = rendered.progress
            if right_to(entry, caller) < Right.READ:
                progress = json_for_watchers(progress)
            pieces += b",{" if pieces else b"{", progress, link, rendered.setup, b"}"
    return pieces


def _dashboard_url(service: Service, job: Job | Entry) -> str | None:
    """It changes with Ray, not with the job, so it is never stored."""
    return service.cluster.links.to_job(job.id, finished=job.state in FINISHED)
