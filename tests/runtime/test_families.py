import pytest

from skerry_worker.runtime.models.families import FAMILIES
from tests.runtime.models import tiny

pytestmark = pytest.mark.steps(4)
# Other tests split GPT-2, GPT-NeoX, Phi, Phi-3, OLMo 2 and Llama.
QUICK = {"gemma2", "gemma3_text", "granite", "mistral", "qwen3"}


@pytest.mark.parametrize(
    "family",
    [pytest.param(f, marks=[] if f in QUICK else [pytest.mark.exhaustive]) for f in FAMILIES],
)
def test_each_family_gives_the_reference_result_with_tensor_and_pipeline(lab, family):
    lab.assert_reference(
        lab.train(model={"config": tiny(family)}, parallel={"tensor": 2, "pipeline": 2})
    )
