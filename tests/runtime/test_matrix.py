"""CI runs every job briefly, and every 20th in full. `make test-all` runs them all in full."""

import pytest

from skerry_worker.runtime.models.families import FAMILIES
from tests.runtime import matrix
from tests.runtime.models import tiny

CASES = matrix.cases()
# The third step is the first on weights that carried moments have moved. Five samples still
# outnumber the stages, and divide among no number of replicas.
BRIEF = {"steps": 3, "global_batch_size": 5}


def name(case):
    degrees = (f"{key[9]}{value}" for key, value in case.items() if key.startswith("parallel."))
    return f"{case['family']}-{''.join(degrees)}"


def test_the_matrix_holds_every_pair_and_every_family():
    assert set().union(*map(matrix.pairs_in, CASES)) == matrix.reachable_pairs()
    assert {case["family"] for case in CASES} == set(FAMILIES)


def jobs():
    for n, case in enumerate(CASES):
        marks = [pytest.mark.xdist_group(case["family"])]  # whose jobs share their reference
        if n % 20:
            yield pytest.param(case, BRIEF, id=f"{n}-{name(case)}-brief", marks=marks)
            marks = [*marks, pytest.mark.exhaustive]
        yield pytest.param(case, {}, id=f"{n}-{name(case)}", marks=marks)


@pytest.mark.parametrize(("case", "train"), list(jobs()))
def test_every_pair_of_settings_gives_the_reference_result(lab, case, train):
    sections = {"train": dict(train)}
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
