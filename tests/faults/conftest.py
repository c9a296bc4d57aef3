from contextlib import contextmanager

import pytest

from tests.faults.lab import Lab
from tests.rigs.blocks import require_rigs, two_blocks
from tests.service.process import ROOT, ServerProcess
from tests.spendable import Spendable


@pytest.fixture(scope="module")
def labs(tmp_path_factory):
    @contextmanager
    def make():
        home = tmp_path_factory.mktemp("home")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", ROOT)
            with two_blocks() as rig, rig.inside():
                options = "--ray-address", rig.address, "--data-root", home
                with ServerProcess(home, *options, tasks="tests.faults.tasks") as server:
                    yield Lab(server, rig)

    require_rigs()
    with Spendable(make) as labs:
        yield labs


@pytest.fixture
def lab(labs):
    return labs.get()


@pytest.fixture
def undisturbed(lab):
    return lab.undisturbed
