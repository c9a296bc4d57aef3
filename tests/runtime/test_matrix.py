"""CI runs its jobs briefly, and every 20th in full. `make test-all` runs them all in full."""

import pytest

from skerry.rules.cohorts import cohorts
from tests.runtime import matrix
from tests.runtime.models import tiny

CASES = matrix.cases()
# The third step is the first on weights that carried moments have moved. Five samples still
# outnumber the stages, and divide among no number of replicas.
BRIEF = {"steps": 3, "global_batch_size": 5}
# In three steps the blocks part, send a fragment, and apply it.
RARE = {"cross_block_warmup": 1, "cross_block_delay": 1, "cross_block_dtype": "fp32"}
EMBEDDINGS = {"gpt2": "*.wte.*", "gpt_neox": "*.embed_in.*"}


def name(case):
    degrees = (f"{key[9]}{value}" for key, value in case.items() if key.startswith("parallel."))
    features = ("lora", "model.freeze", "model.add_tokens", "distopt.shard_params")
    used = (feature.rpartition(".")[2] for feature in features if case[feature])
    rare = ["rare"] * (case["distopt.cross_block_every"] > 1)
    dpo = ["dpo"] * (case["objective"] == "dpo")
    return "-".join([case["family"], "".join(degrees), *used, *rare, *dpo])


def test_the_matrix_holds_every_pair():
    assert set().union(*map(matrix.pairs_in, CASES)) == set(matrix.pairs())


def jobs():
    for n, case in enumerate(CASES):
        marks = [pytest.mark.xdist_group(case["family"])]  # whose jobs may share their reference
        if n % 20:
            yield pytest.param(case, BRIEF, id=f"{n}-{name(case)}-brief", marks=marks)
            marks = [*marks, pytest.mark.exhaustive]
        yield pytest.param(case, {}, id=f"{n}-{name(case)}", marks=marks)


@pytest.mark.parametrize(("case", "train"), list(jobs()))
def test_every_pair_of_settings_gives_the_reference_result(lab, case, train):
    sections, family = {"objective": case["objective"], "train": dict(train)}, case["family"]
    for path, value in case.items():
        section, _, key = path.partition(".")
        if key:
            sections.setdefault(section, {})[key] = value
    # All below the second layer, so that a pipeline's first stage has nothing to learn.
    frozen = [EMBEDDINGS.get(family, "*.embed_tokens.*"), "*.0.*"]
    sections["model"] = {
        "config": tiny(family),
        "freeze": frozen * case["model.freeze"],
        "add_tokens": ["north", "<unused>"] * case["model.add_tokens"],
    }
    if case["objective"] == "dpo":
        sections["optimizer"] = {"clip_grad_norm": 0.1}
    if case["lora"]:
        sections |= {"lora": {"r": 3}, "optimizer": {"clip_grad_norm": 0.01}}
    if is_rare := case["distopt.cross_block_every"] > 1:
        sections["distopt"] |= RARE
    count = matrix.ranks(case)
    apart = {"one": 0, "halves": count // 2, "one apart": min(1, count - 1)}[case["blocks"]]
    blocks = [count - apart, apart] if apart else [count]
    run = lab.train(blocks=blocks, **sections)
    assert len(cohorts(run.job.spec, run.job.plan)) == 1 + is_rare
    lab.assert_reference(run)
