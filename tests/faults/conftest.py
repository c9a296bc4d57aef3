from contextlib import contextmanager

import pytest

from tests.faults.lab import Lab
from tests.rigs.blocks import require_rigs, two_blocks
from tests.service.process import ROOT, ServerProcess
from tests.spendable import Spendable


@pytest.fixture(scope="package")
def labs(tmp_path_factory):
    """Each host has a home and a temporary folder that no other sees."""

    @contextmanager
    def make():
        home, private = map(tmp_path_factory.mktemp, ("home", "private"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", ROOT)
            with two_blocks(private=private, lean=True) as rig, rig.inside():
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
