"""A look at a spec's data."""

from typing import Annotated

from fastapi import APIRouter, Query

from skerry.preview import MAX_SAMPLES, SAMPLES, DataPreview
from skerry_service.api.callers import Caller, Spec
from skerry_service.api.parameters import SPEC_BODY, TheService
from skerry_service.api.problems import may_give

router = APIRouter(tags=["jobs"])


@router.post("/previews", openapi_extra=SPEC_BODY, responses=may_give(503))
def preview_data(
    spec: Spec,
    caller: Caller,
    service: TheService,
    samples: Annotated[int, Query(ge=0, le=MAX_SAMPLES, description="Of each source.")] = SAMPLES,
) -> DataPreview:
    """The first samples of each source, with their targets marked. No job is made."""
    service.admission_for(caller).uploads(spec)  # refuses what the spec may not reach
    try:
        return service.cluster.preview(spec, samples)
    finally:
        service.admission.confine(spec, has_data=False)  # a link may have changed meanwhile
