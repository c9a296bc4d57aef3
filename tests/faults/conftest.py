from pathlib import Path

import pytest

from tests.faults.lab import Lab
from tests.rigs.blocks import require_rigs, two_blocks
from tests.service.process import ServerProcess


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    require_rigs()
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
        with two_blocks() as rig, rig.inside():
            server = ServerProcess(home, "--ray-address", rig.address, "--data-root", home)
            server.command[server.command.index("skerry")] = "tests.faults.server"
            with server:
                yield Lab(server, rig)


@pytest.fixture(scope="module")
def undisturbed(lab):
    return lab.run()
