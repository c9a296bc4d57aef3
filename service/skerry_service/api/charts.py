"""What the web page draws. Each answer is small, however many steps and jobs there are."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query

from skerry.faults import SpecError
from skerry.job import JobState
from skerry_service.api.callers import Caller
from skerry_service.api.parameters import (
    Cursor,
    Limit,
    Owner,
    QueueCursor,
    Search,
    Tags,
    TheService,
)
from skerry_service.rights import Right, for_watchers, right_to
from skerry_service.store.listing import Wanted
from skerry_service.store.series import METRICS, MarkedCurves, Metric, Overview
from skerry_service.store.summaries import SummaryPage

router = APIRouter()


class JobOverview(Overview):
    may_read: bool
    """Whether this token may read the job's logs and model."""
    may_change: bool
    """Whether this token may cancel, pause and resume the job."""


async def _window(
    first: Annotated[int, Query(ge=0, lt=2**53, description="The first step.")] = 0,
    last: Annotated[int, Query(ge=0, lt=2**53, description="The last step.")] = 2**53 - 1,
    points: Annotated[int, Query(ge=2, le=4096, description="The most buckets.")] = 1000,
) -> tuple[int, int, int]:
    if last < first:
        raise SpecError.at("last", f"{last} is before first, which is {first}. Swap them.")
    return first, last, points


Window = Annotated[tuple[int, int, int], Depends(_window)]


@router.get("/jobs/{job_id}/series", tags=["outputs"])
def get_series(
    job_id: str,
    window: Window,
    service: TheService,
    metric: Annotated[
        list[Metric], Query(max_length=len(METRICS), description="Repeatable. Default: all.")
    ] = [],  # noqa: B006
) -> MarkedCurves:
    """Metrics as columns, in buckets of steps that each give their mean, lowest and highest."""
    with service.store.series.history(service.store.get(job_id)) as history:
        return history.marked_curves(metric, *window)


@router.get("/jobs/{job_id}/overview", tags=["outputs"])
def get_overview(job_id: str, window: Window, caller: Caller, service: TheService) -> JobOverview:
    """Every series and the milestones, as of one event, from which the stream can go on."""
    job = service.store.get(job_id)
    with service.store.series.history(job) as history:
        overview = history.overview(*window)
    if (right := right_to(job, caller)) < Right.READ:
        overview.milestones = [
            each.model_copy(update={"text": for_watchers(each.text)}) if each.state else each
            for each in overview.milestones
        ]
    return JobOverview(
        **dict(overview), may_read=right >= Right.READ, may_change=right >= Right.CHANGE
    )


@router.get("/summaries", tags=["jobs"])
def list_summaries(
    caller: Caller,
    service: TheService,
    state: Annotated[
        list[JobState], Query(max_length=len(JobState), description="Repeatable. Default: all.")
    ] = [],  # noqa: B006
    search: Search = "",
    owner: Owner = None,
    tag: Tags = (),
    cursor: Cursor = None,
    limit: Limit = 100,
) -> SummaryPage:
    """Jobs without their specs and plans, with their last loss. The newest first."""
    return service.store.summaries.newest(caller, Wanted(state, search, owner, tag), cursor, limit)


@router.get("/queue", tags=["jobs"])
def list_queue(
    caller: Caller, service: TheService, cursor: QueueCursor = None, limit: Limit = 100
) -> SummaryPage:
    """Jobs that wait for devices: recovering ones first, then by priority, owners' use and age."""
    return service.store.summaries.queue(caller, cursor, limit, service.scheduler.resizing_jobs)
