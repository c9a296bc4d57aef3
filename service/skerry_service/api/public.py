"""The routes that need no token."""

from fastapi import APIRouter, Response

from skerry.spec.schema import job_schema_text

router = APIRouter()


@router.get("/healthz", tags=["cluster"])
async def check_health() -> dict[str, str]:
    """Answers while the server is up. It needs no token."""
    return {"status": "ok"}


@router.get("/schema/job.json", tags=["jobs"], response_model=dict[str, object])
def get_job_schema() -> Response:
    """The spec's JSON Schema, for editors. It needs no token."""
    return Response(job_schema_text(), media_type="application/json")
