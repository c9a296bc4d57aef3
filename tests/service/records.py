"""Jobs and events for tests of the store, made without a cluster."""

from skerry.access import ADMIN, TokenInfo
from skerry_service.planning import plan
from tests.planning.cases import SMALL, cluster, job

CHIEF = TokenInfo(name=ADMIN, admin=True)
SPEC = job()
PLAN = plan(SPEC, SMALL, cluster([1]))
DATASET = dict.fromkeys(["documents", "tokens", "samples", "eval_samples", "steps"], 1)
RUNNING = {"type": "state", "state": "running"}
SUCCEEDED = {"type": "state", "state": "succeeded"}


def step(number, attempt=1, loss=1.0):
    counts = ["tokens", "in_block_bytes", "cross_block_bytes", "peak_memory_bytes"]
    rates = ["grad_norm", "lr", "step_s", "tokens_per_s", "comm_wait_s"]
    rest = dict.fromkeys(counts + rates, 1)
    return {"type": "step", "step": number, "attempt": attempt, "loss": loss, **rest}


def started(store):
    """A running job with four events. Its supervisor's next number is 2."""
    job_id = store.create(SPEC, "Waiting.").id
    store.start(job_id, PLAN.model_copy(update={"warnings": []}))
    store.relay(job_id, 1, [(1, RUNNING)])
    return job_id
