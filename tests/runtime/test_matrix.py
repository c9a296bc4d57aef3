"""CI runs every 20th job. `make test-all` runs them all."""

import pytest

from skerry_worker.runtime.models.families import FAMILIES
from tests.runtime import matrix
from tests.runtime.models import tiny

CASES = matrix.cases()


def name(case):
    degrees = (f"{key[9]}{value}" for key, value in case.items() if key.startswith("parallel."))
    return f"{case['family']}-{''.join(degrees)}"


def test_the_matrix_holds_every_pair_and_every_family():
    assert set().union(*map(matrix.pairs_in, CASES)) == matrix.reachable_pairs()
    assert {case["family"] for case in CASES} == set(FAMILIES)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=f"{n}-{name(case)}", marks=[pytest.mark.exhaustive] if n % 20 else [])
        for n, case in enumerate(CASES)
    ],
)
def test_every_pair_of_settings_gives_the_reference_result(lab, case):
    sections = {}
    for path, value in case.items():
        section, _, key = path.partition(".")
        if key:
            sections.setdefault(section, {})[key] = value
    count = matrix.ranks(case)
    apart = {"one": 0, "halves": count // 2, "one apart": min(1, count - 1)}[case["blocks"]]
    blocks = [count - apart, apart] if apart else [count]
    lab.assert_reference(
        lab.train(blocks=blocks, model={"config": tiny(case["family"])}, **sections)
    )
