import pytest
import torch

pytest.register_assert_rewrite("tests.runtime.lab")

from tests.runtime.lab import Lab  # noqa: E402


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    torch.set_num_threads(1)
    return Lab(tmp_path_factory.mktemp("lab"))
