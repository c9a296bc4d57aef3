"""Where expert groups go, and who holds the same experts."""

from skerry_service.planning import plan
from tests.planning.cases import SMALL_MIXTURE, cluster, crossing, job, members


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
