from collections import Counter

from skerry.cluster import Node
from skerry_service.planning import idle, plan
from tests.planning.cases import SMALL, cluster, job, members, unlabelled


def shape_of(planned):
    return list(Counter(rank.block for rank in planned.ranks).values())


def test_unlabelled_nodes_are_one_block():
    planned = plan(job({"data": 4}), SMALL, unlabelled(2, 2))
    assert {rank.block for rank in planned.ranks} == {"default"}


def test_gpus_per_block_cuts_one_nodes_slots():
    planned = plan(job({"data": 4}, network={"gpus_per_block": 3}), SMALL, unlabelled(8))
    assert members(planned, "shard") == [[0, 1, 2]]
    assert members(planned, "twin") == [[0, 3], [1, 3], [2, 3]]


def test_a_second_job_on_a_node_gets_the_same_shape():
    for per_block, expected in [(2, [2, 2]), (3, [3, 1]), (4, [4])]:
        spec = job({"data": 4}, network={"gpus_per_block": per_block})
        assert shape_of(plan(spec, SMALL, unlabelled(8))) == expected
        assert shape_of(plan(spec, SMALL, unlabelled((4, 8)))) == expected


def test_devices_are_counted_by_numeric_address():
    addresses = ["10.0.0.10", "10.0.0.9", "host", "10.0.0.100"]
    nodes = [Node(id=address, address=address, gpus=2, free_gpus=2) for address in addresses]
    planned = plan(job({"data": 8}, network={"gpus_per_block": 4}), SMALL, nodes)
    assert {rank.node: rank.block for rank in planned.ranks} == {
        "10.0.0.9": "default-0",
        "10.0.0.10": "default-0",
        "10.0.0.100": "default-1",
        "host": "default-1",
    }


def test_busy_devices_still_count_towards_their_block():
    spec = job({"data": 4}, network={"gpus_per_block": 4})
    planned = plan(spec, SMALL, unlabelled((0, 2), 2, 2))
    assert shape_of(planned) == [2, 2]


def test_labels_win_over_gpus_per_block_with_a_warning():
    planned = plan(job({"data": 4}, network={"gpus_per_block": 2}), SMALL, cluster([4]))
    assert shape_of(planned) == [4]
    assert [warning.split()[0] for warning in planned.warnings] == ["network.gpus_per_block"]


def test_idle_frees_everything_and_leaves_its_input_alone():
    nodes = cluster([(1, 4)])
    assert (idle(nodes)[0].free_cpus, nodes[0].free_cpus) == (4, 1)
