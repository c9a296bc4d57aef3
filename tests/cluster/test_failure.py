import pytest

from skerry_worker.errors import InputError, PeerError
from skerry_worker.node.actors.failure import Failure, blame, decide
from skerry_worker.node.process.task import describe


class DistError(RuntimeError):
    """As in torch.distributed."""


class DistStoreError(DistError):
    pass


@pytest.mark.parametrize(
    ("error", "action"),
    [
        (InputError("data.train", "no rows."), "fail"),
        (KeyError("text"), "fail"),
        (RuntimeError("shapes cannot be multiplied"), "fail"),
        (RuntimeError("CUDA error: device-side assert triggered"), "fail"),
        (MemoryError(), "fail"),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "restart"),
        (OSError("Stale file handle"), "restart"),
        (DistStoreError("wait timeout"), "restart"),
        (PeerError("connection reset"), "restart"),
    ],
)
def test_only_errors_that_may_pass_are_retried(error, action):
    failure = Failure(**describe(error))
    assert decide(failure, trained=True, restarts=0, max_restarts=3)[0] == action


@pytest.mark.parametrize(
    ("kind", "trained", "restarts", "decision"),
    [
        ("death", True, 2, ("restart", 3)),
        ("death", False, 3, ("give up", 3)),
        ("node", True, 0, ("move", 1)),
        ("node", True, 3, ("give up", 3)),
        ("node", False, 3, ("move", 3)),
    ],
)
def test_restarts_run_out_but_not_by_waiting_for_a_node(kind, trained, restarts, decision):
    assert decide(Failure(kind, ""), trained=trained, restarts=restarts, max_restarts=3) == decision


def test_the_cause_is_blamed_and_not_its_symptoms():
    kinds = ["peer", "environment", "dismissed", "death", "death"]
    assert blame(Failure(kind, "", rank) for rank, kind in enumerate(kinds)).rank == 3
