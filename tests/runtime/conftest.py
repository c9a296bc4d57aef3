from multiprocessing import forkserver

import pytest

pytest.register_assert_rewrite("tests.runtime.lab")

from tests.runtime.lab import Lab  # noqa: E402
from tests.runtime.pool import PROCESSES, Pool  # noqa: E402


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    of_tests = ["pytest", "hypothesis"]  # a rank imports the module that holds its body
    PROCESSES.set_forkserver_preload([*of_tests, "tests.runtime.warm", "tests.runtime.crowded"])
    forkserver.ensure_running()  # now, or it would keep the variables and the network of some test
    return Lab(tmp_path_factory.mktemp("lab"), pool=Pool())


@pytest.fixture(autouse=True)
def steps(request, monkeypatch):
    if marker := request.node.get_closest_marker("steps"):
        monkeypatch.setattr(Lab, "steps", *marker.args)
