"""What a job puts out: events, metrics, logs and the model."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Header, Query, Response
from fastapi.responses import StreamingResponse
from sse_starlette import EventSourceResponse

from skerry.events import ChangeEvent, EvalEvent, SampleEvent, StepEvent
from skerry.job import Artifact, LogPage, Page
from skerry_service.api.callers import Caller
from skerry_service.api.parameters import Cursor, Limit, TheService, page_of
from skerry_service.api.ranges import FILE_RESPONSES, IfRange, Wanted, file_headers, send_file
from skerry_service.api.stream import as_allowed, event_frames
from skerry_service.cluster.logs import read_logs
from skerry_service.exports.spreadsheet import csv_chunks
from skerry_service.exports.tensorboard import event_chunks
from skerry_service.rights import Right, right_to
from skerry_service.store import findings
from skerry_service.store.steps import read_steps

CSV, BINARY = "text/csv", "application/octet-stream"

# OpenAPI 3.1 has no word for a stream's items. Some tools read this as the text, others as a frame.
_FRAMES = {
    "type": ["string", "object"],
    "required": ["event", "data"],
    "properties": {
        "id": {"type": "string", "description": "The event's `seq`."},
        "event": {"type": "string", "description": "Its `type`."},
        "data": {
            "type": "string",
            "contentMediaType": "application/json",
            "contentSchema": {"$ref": "#/components/schemas/Event"},
        },
    },
}

router = APIRouter(prefix="/jobs/{job_id}", tags=["outputs"])


@router.get(
    "/events",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {"schema": _FRAMES}}}},
)
def stream_events(
    job_id: str,
    caller: Caller,
    service: TheService,
    last_event_id: Annotated[int, Header(ge=0, lt=2**63)] = 0,
) -> EventSourceResponse:
    """Server-sent events: those after `Last-Event-ID`, then live ones, then `end`.

    Each `data` is an `Event`. If the stream closes without `end`, connect again with the last `id`.
    """
    job = service.store.get(job_id)

    def right() -> Right:
        now = service.store.listing.get(job.id) or job  # a resume can make it private
        return right_to(now, caller) if service.store.tokens.stands(caller) else Right.NONE

    frames = event_frames(service.store, service.feed, job.id, last_event_id)
    return EventSourceResponse(as_allowed(frames, right), sep="\n", ping=10, send_timeout=300)


@router.get("/metrics")
def list_metrics(
    job_id: str, service: TheService, cursor: Cursor = None, limit: Limit = 1000
) -> Page[StepEvent]:
    """Each step once, in order; of a step that was redone, the latest attempt."""
    events = service.store.metrics(job_id, cursor or 0, limit + 1)
    steps = [StepEvent.model_validate_json(event.json) for event in events[:limit]]
    return Page(items=steps, next=str(steps[-1].step) if len(events) > limit else None)


@router.get(
    "/metrics.csv", response_class=StreamingResponse, responses={200: {"content": {CSV: {}}}}
)
def export_csv(job_id: str, service: TheService) -> StreamingResponse:
    """A row for each step so far, with the held-out loss. No cell can be a formula."""
    job = service.store.get(job_id)
    sources = [name for each in findings.evaluations(service.store, job) for name in each.sources]
    return _attachment(csv_chunks(read_steps(service.store, job), sources), CSV, f"{job.id}.csv")


@router.get(
    "/metrics.tfevents",
    response_class=StreamingResponse,
    responses={200: {"content": {BINARY: {}}}},
)
def export_tensorboard(job_id: str, service: TheService) -> StreamingResponse:
    """Each step so far, and the held-out loss, as a TensorBoard event file."""
    job = service.store.get(job_id)
    chunks = event_chunks(job.created_at, read_steps(service.store, job))
    return _attachment(chunks, BINARY, f"events.out.tfevents.{job.id}")


@router.get("/evaluations")
def list_evaluations(
    job_id: str, service: TheService, cursor: Cursor = None, limit: Limit = 1000
) -> Page[EvalEvent]:
    """The held-out losses, by step; of a step that was redone, the latest."""
    return page_of(findings.evaluations(service.store, service.store.get(job_id)), cursor, limit)


@router.get("/samples")
def list_samples(
    job_id: str,
    service: TheService,
    step: Annotated[int | None, Query(ge=0, lt=2**53, description="Only this step's.")] = None,
    cursor: Cursor = None,
    limit: Limit = 1000,
) -> Page[SampleEvent]:
    """How the model continued `train.sample_prompts`, by step and in the prompts' order."""
    found = findings.samples(service.store, service.store.get(job_id))
    return page_of([each for each in found if step in (None, each.step)], cursor, limit)


@router.get("/changes")
def list_changes(
    job_id: str, service: TheService, cursor: Cursor = None, limit: Limit = 1000
) -> Page[ChangeEvent]:
    """What each resume has changed in the job's spec, the oldest first."""
    return page_of(findings.changes(service.store, service.store.get(job_id)), cursor, limit)


@router.get("/logs")
def list_logs(
    job_id: str,
    service: TheService,
    rank: Annotated[int | None, Query(ge=0, lt=2**31)] = None,
    cursor: str | None = None,
    limit: Limit = 1000,
) -> LogPage:
    """The workers' output, during the job and after it."""
    return read_logs(service.storage.uri, service.store.get(job_id).id, rank, cursor, limit)


@router.get("/artifacts")
def list_artifacts(
    job_id: str, service: TheService, cursor: Cursor = None, limit: Limit = 1000
) -> Page[Artifact]:
    """The job's traces and, once it has succeeded, the files of the exported model."""
    return page_of(service.artifacts(job_id), cursor, limit)


@router.get("/artifacts/{path:path}", response_class=StreamingResponse, responses=FILE_RESPONSES)
def download_artifact(
    job_id: str, path: str, service: TheService, wanted: Wanted = None, if_range: IfRange = None
) -> StreamingResponse:
    """One of the listed files, or a part of it."""
    artifact = service.artifact(job_id, path)
    return send_file(artifact, wanted, if_range, partial(service.read_artifact, job_id, artifact))


@router.head("/artifacts/{path:path}", response_class=Response)
def find_artifact(job_id: str, path: str, service: TheService) -> Response:
    """The headers of its download, with its length."""
    return Response(headers=file_headers(service.artifact(job_id, path).size))


def _attachment(chunks: Iterator[str | bytes], media_type: str, name: str) -> StreamingResponse:
    headers = {
        "Content-Disposition": f'attachment; filename="{name}"',
        "X-Content-Type-Options": "nosniff",
    }
    return StreamingResponse(chunks, headers=headers, media_type=media_type)
