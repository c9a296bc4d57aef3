import pytest
import torch

from tests.runtime.lab import Lab


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    torch.set_num_threads(1)
    return Lab(tmp_path_factory.mktemp("lab"))
