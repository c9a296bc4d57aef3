import pytest

from tests.service.process import ServerProcess


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """A real `skerry serve` with its own Ray and 8 slots. It may read every `tmp_path`."""
    home = tmp_path_factory.mktemp("home")
    with ServerProcess(
        home, "--slots", "8", "--data-root", tmp_path_factory.getbasetemp()
    ) as server:
        yield server
