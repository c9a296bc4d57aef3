import pytest

from skerry.messages.child import Failure
from skerry.rules.restarts import Restarts
from skerry_worker.errors import InputError, PeerError
from skerry_worker.node.actors.failure import blame, remedy
from skerry_worker.node.process.task import failure_of


class DistError(RuntimeError):
    """As in torch.distributed."""


class DistStoreError(DistError):
    pass


@pytest.mark.parametrize(
    ("error", "action"),
    [
        (InputError("data.train", "no rows."), None),
        (KeyError("text"), None),
        (RuntimeError("shapes cannot be multiplied"), None),
        (RuntimeError("CUDA error: device-side assert triggered"), None),
        (MemoryError(), None),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "restart"),
        (OSError("Stale file handle"), "restart"),
        (DistStoreError("wait timeout"), "restart"),
        (PeerError("connection reset"), "restart"),
    ],
)
def test_only_errors_that_may_pass_are_retried(error, action):
    assert remedy(failure_of(error)) == action


def test_restarts_run_out_unless_a_step_beyond_the_furthest_comes_between():
    restarts = Restarts(most=2).after_step(5).after_restart()
    assert restarts.refusal("It died") is None
    spent = restarts.after_step(5).after_restart()
    assert spent.refusal("It died") == "It died. No restart is left: recovery.max_restarts is 2."
    assert spent.after_step(6) == Restarts(2, used=0, furthest_step=6)


def test_the_cause_is_blamed_and_not_its_symptoms():
    kinds = ["peer", "environment", "dismissed", "death", "death"]
    assert blame(Failure(kind, "", rank) for rank, kind in enumerate(kinds)).rank == 3
