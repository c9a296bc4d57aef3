import pytest

from skerry_worker.models.families import FAMILIES
from tests.runtime.models import tiny


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_reference_result_with_tensor_and_pipeline(lab, family):
    lab.assert_reference(
        lab.train(model={"config": tiny(family)}, parallel={"tensor": 2, "pipeline": 2})
    )
