"""Where expert groups go, and who holds the same experts."""

from dataclasses import replace

import pytest

from skerry.faults import SpecError
from skerry_service.planning import Shortage, plan
from tests.planning.cases import MIXTURE_30B, SMALL, SMALL_MIXTURE, cluster, crossing, job, members


def test_expert_groups_are_consecutive_copies_in_a_block():
    chosen = plan(job({"data": 6, "expert": 2}), SMALL_MIXTURE, cluster([5], [3]))
    assert members(chosen, "expert") == [[0, 1], [2, 3], [4, 5]]
    assert members(chosen, "expert_shard") == [[0, 2], [1, 3]]
    assert members(chosen, "expert_twin") == [[0, 4], [2, 4], [1, 5], [3, 5]]
    assert crossing(chosen) == {"twin", "expert_twin"}


def test_the_pipeline_crosses_blocks_where_an_expert_group_would():
    chosen = plan(job({"pipeline": 2, "expert": 2}), SMALL_MIXTURE, cluster([2], [2]))
    assert members(chosen, "expert") == [[0, 1], [2, 3]]
    assert crossing(chosen) == {"pipeline"}


def test_each_rank_holds_its_own_experts_and_all_cross_blocks_once():
    shape, nodes = SMALL_MIXTURE, cluster([3], [3])
    chosen = plan(job({"data": 6, "expert": 3}), shape, nodes)
    expert = shape.layers * shape.kinds[0].expert_weights.held
    dense = shape.parameters - 8 * expert
    expected = [dense * (8 + 8 / 3) + 16 * held * expert for held in (2, 3, 3)]
    assert [rank.state_bytes for rank in chosen.ranks[:3]] == pytest.approx(expected)
    assert chosen.cross_block_bytes == 8 * shape.parameters


def test_only_the_chosen_experts_count_as_arithmetic():
    unchosen = 48 * 120 * MIXTURE_30B.kinds[0].expert_weights.held
    multiplied = MIXTURE_30B.parameters - unchosen - MIXTURE_30B.embedding.held
    assert MIXTURE_30B.flops_per_token(0) == 6 * multiplied


def test_auto_divides_a_large_mixtures_experts_and_leaves_a_dense_model_alone():
    spec = job("auto", workers=16, seq_len=4096, batch=64)
    nodes = cluster([8], [8], gpu_gib=140)
    chosen = plan(spec, MIXTURE_30B, nodes)
    assert chosen.parallel.expert > 1 and "expert" not in crossing(chosen)
    assert plan(spec, SMALL, nodes).parallel.expert == 1


@pytest.mark.parametrize(
    ("parallel", "shape", "words"),
    [
        ({"expert": 2}, SMALL, "parallel.expert: this llama model has no experts"),
        ({"expert": 2}, replace(SMALL_MIXTURE, splittable=False), "no expert parallelism for"),
        ({"expert": 9}, SMALL_MIXTURE, "9 is more ranks than the model's 8 experts. Write 8"),
        ({"expert": 4, "tensor": 3}, SMALL_MIXTURE, "4 x parallel.tensor 3 is more .* Write 2"),
        ({"tensor": 4}, replace(SMALL_MIXTURE, experts=3), "parallel.tensor: 4 is more than"),
    ],
)
def test_ranks_without_an_expert_are_refused(parallel, shape, words):
    with pytest.raises(SpecError, match=words):
        plan(job(parallel), shape, cluster([16]))


@pytest.mark.parametrize(("blocks", "ever"), [([[3], [3]], False), ([[(2, 4)], [(2, 4)]], True)])
def test_an_expert_group_waits_for_one_block(blocks, ever):
    with pytest.raises(Shortage, match="expert") as shortage:
        plan(job({"expert": 4}), SMALL_MIXTURE, cluster(*blocks))
    assert shortage.value.ever == ever
