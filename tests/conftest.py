import gc
import os

import pytest

from tests.service.process import PACED, ServerProcess

pytest_plugins = ["tests.schedule"]
# Tests run side by side, where a thread of torch spins while it waits for one that has no core.
os.environ["OMP_NUM_THREADS"] = "1"
# All that they start inherits this. A thread that wakes then leaves the running one its turn and
# its caches, which saves a tenth of the CPU time.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spares the garbage collector the million objects of torch and transformers."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """A real `skerry serve` with its own Ray and 8 slots. It may read every `tmp_path`."""
    home = tmp_path_factory.mktemp("home")
    options = "--slots", "8", "--data-root", tmp_path_factory.getbasetemp()
    with ServerProcess(home, *options, tasks=PACED) as server:
        yield server
