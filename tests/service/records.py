"""Jobs and events for tests of the store, made without a cluster."""

from skerry.access import ADMIN, TokenInfo
from skerry_service.planning import plan
from skerry.messages.reports import StateChange
from tests.planning.cases import SMALL, cluster, job

CHIEF = TokenInfo(name=ADMIN, admin=True)
SPEC = job()
PLAN = plan(SPEC, SMALL, cluster([1]))
RUNNING, SUCCEEDED = StateChange(state="running"), StateChange(state="succeeded")


def started(store):
    """A running job with four events. Its supervisor's next number is 2."""
    job_id = store.create(SPEC, "Waiting.").id
    store.start(job_id, PLAN.model_copy(update={"warnings": []}))
    store.relay(job_id, 1, [(1, RUNNING)])
    return job_id
