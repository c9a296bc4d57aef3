"""Jobs and events for tests of the store, made without a cluster."""

from pydantic import TypeAdapter

from skerry.access import ADMIN, TokenInfo
from skerry.messages.reports import SupervisorReport
from skerry_service.planning import plan
from tests.cluster import samples
from tests.planning.cases import SMALL, cluster, job

CHIEF = TokenInfo(name=ADMIN, admin=True)
SPEC = job()
PLAN = plan(SPEC, SMALL, cluster([1]))
RUNNING = {"type": "state", "state": "running"}
SUCCEEDED = {"type": "state", "state": "succeeded"}
_NUMBERED = TypeAdapter(list[tuple[int, SupervisorReport]])


def step(number, attempt=1, loss=1.0):
    return samples.step(number, attempt, loss).model_dump()


def reports(numbered):
    """A supervisor's, from pairs of a number and a dict of fields."""
    return _NUMBERED.validate_python(list(numbered))


def started(store):
    """A running job with four events. Its supervisor's next number is 2."""
    job_id = store.create(SPEC, "Waiting.").id
    store.start(job_id, PLAN.model_copy(update={"warnings": []}))
    store.relay(job_id, 1, reports([(1, RUNNING)]))
    return job_id
