from collections import Counter
from dataclasses import replace
from functools import cache, partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skerry_service.planning import plan
from skerry_service.scheduling.claims import Running, Waiting
from skerry_service.scheduling.queue import MAX_OVERTAKEN, Grow, Preempt, Start, Wait, decide
from skerry_service.store.turns import Precedence
from tests.planning.cases import LLAMA_70B, SMALL, cluster, job

SLOTS = 4
LONG = 10**6


@cache
def sized(workers, device="auto"):
    return job(workers=workers, resources={"device": device})


def waiting(number, workers, steps=10, priority=0, overtaken=0, shape=SMALL, device="auto"):
    place = partial(plan, sized(workers, device), shape)
    return Waiting(f"j{number}", priority, number, steps, overtaken, place)


def running(workers, steps=LONG, priority=0, number=0, nodes=None, leaving=False):
    placed = plan(sized(workers), SMALL, nodes or cluster([8]))
    return Running(f"r{number}", priority, number, steps, placed, leaving)


def decisions(queue, busy=(), slots=SLOTS):
    free = slots - sum(len(run.plan.ranks) for run in busy)
    return list(decide(queue, busy, cluster([(free, slots)])))


def preempted(queue, busy, slots=8):
    return sorted(d.id for d in decisions(queue, busy, slots) if isinstance(d, Preempt))


def starts(queue, busy=()):
    return [decision.id for decision in decisions(queue, busy) if isinstance(decision, Start)]


def test_jobs_start_by_priority_then_age():
    assert starts([waiting(1, 2), waiting(2, 2), waiting(3, 2, priority=1)]) == ["j3", "j1"]


def test_a_waiting_job_is_told_its_place_and_what_it_lacks():
    first, second = decisions([waiting(1, 4), waiting(2, 2)], [running(3, 10)])
    assert first.reason.startswith("Place 1 ") and second.reason.startswith("Place 2 ")
    assert "needs 4 CPU slots" in first.reason and "1 of 4 free" in first.reason


def test_a_job_larger_than_the_cluster_takes_no_place_and_blocks_nobody():
    huge, small = decisions([waiting(1, 8, overtaken=MAX_OVERTAKEN), waiting(2, 4, LONG)])
    assert huge == Wait("j1", "The job needs 8 CPU slots, and the cluster has 4.", "cpu", 8)
    assert isinstance(small, Start)


def test_a_short_job_fills_a_gap_but_a_long_one_does_not():
    queue = [waiting(1, 4), waiting(2, 1, LONG), waiting(3, 1, steps=1)]
    _, long, short = decisions(queue, [running(2, 1000)])
    assert "kept for j1" in long.reason
    assert short.overtakes == "j1"


def test_long_jobs_take_only_what_the_first_in_line_will_not_need():
    queue = [waiting(1, 3), waiting(2, 1, LONG), waiting(3, 1, LONG)]
    assert starts(queue, [running(2, 10)]) == ["j2"]


def test_devices_are_not_kept_for_a_job_that_waits_on_other_users_of_the_cluster():
    _, small = decide([waiting(1, 4), waiting(2, 1, LONG)], [], cluster([(3, 4)]))
    assert isinstance(small, Start)


def test_a_wait_for_gpus_holds_up_no_job_on_cpus():
    [node] = cluster([2], gpu_gib=80)
    busy = [running(1, 10, nodes=[node])]
    node = node.model_copy(update={"free_gpus": 1, "cpus": 8, "free_cpus": 8})
    queue = [waiting(1, 2, overtaken=MAX_OVERTAKEN), waiting(2, 1, LONG, device="cpu")]
    assert [type(decision) for decision in decide(queue, busy, [node])] == [Wait, Start]


def test_a_job_that_no_longer_fits_in_memory_waits_for_its_nodes_and_blocks_nobody():
    queue = [waiting(1, 1, shape=LLAMA_70B), waiting(2, 4, LONG)]
    large, small = decide(queue, [], cluster([4], host_gib=16))
    assert "memory" in large.reason and isinstance(small, Start)


def test_a_recovering_job_goes_first_but_keeps_nothing_from_a_higher_priority():
    recovering = replace(waiting(9, 3, overtaken=MAX_OVERTAKEN), precedence=Precedence.RECOVERING)
    assert starts([waiting(1, 3), waiting(2, 3, priority=1), recovering]) == ["j9"]
    assert starts([waiting(1, 1), waiting(2, 1, priority=1), recovering], [running(2)]) == ["j2"]


def test_a_small_job_grows_into_free_devices_only_and_by_enough():
    def kinds(least, *others):
        small = replace(waiting(0, 4, priority=1), precedence=Precedence.RESIZING, grows_to=least)
        busy = [replace(running(2, priority=1), id=small.id), *others]
        return [type(decision) for decision in decisions([small, waiting(1, 1)], busy)]

    assert kinds(4) == [Grow, Wait]
    assert kinds(5) == [Start]
    assert kinds(3, running(2, number=2)) == [Wait]


@pytest.mark.parametrize(
    ("wanted", "busy", "expected"),
    [
        pytest.param(4, [(2, 0), (2, 0), (4, 1)], ["r2"], id="fewest"),
        pytest.param(2, [(2, 1), (4, 0), (2, 1)], ["r1"], id="lowest"),
        pytest.param(2, [(4, 0), (2, 0), (2, 0)], ["r2"], id="youngest"),
        pytest.param(5, [(4, 1), (1, 0), (3, 1)], ["r0", "r1"], id="lowest of the fewest"),
        pytest.param(4, [(3, 0), (3, 0)], ["r1"], id="free devices count"),
        pytest.param(6, [(4, 0), (4, 2)], [], id="not enough"),
        pytest.param(9, [(8, 0)], [], id="larger than the cluster"),
    ],
)
def test_who_yields_to_a_higher_priority(wanted, busy, expected):
    busy = [running(size, priority=level, number=n) for n, (size, level) in enumerate(busy)]
    assert preempted([waiting(9, wanted, priority=2)], busy) == expected


def test_nobody_else_yields_or_starts_while_a_preempted_job_saves():
    busy = [running(3, number=1, leaving=True), running(3, number=2)]
    high, low = decisions([waiting(8, 5, priority=1), waiting(9, 1, steps=1)], busy, slots=8)
    assert "are saving" in high.reason and isinstance(low, Wait)


def test_two_urgent_jobs_do_not_count_on_the_same_devices():
    busy = [running(4, number=1), running(4, number=2)]
    assert preempted([waiting(8, 4, priority=1), waiting(9, 4, priority=1)], busy) == ["r1", "r2"]
    assert preempted([waiting(8, 2, priority=1), waiting(9, 2, priority=1)], busy) == ["r2"]


def test_a_job_in_a_block_that_would_not_do_is_left_alone():
    nodes = cluster([3], [4])
    busy = [running(3, number=3, nodes=nodes[:1])]
    busy += [running(2, number=number, nodes=nodes[1:]) for number in (1, 2)]
    place = partial(plan, job(workers=4, network={"placement": "require_one_block"}), SMALL)
    made = decide([Waiting("j", 1, 9, 1, 0, place)], busy, cluster([(0, 3)], [(0, 4)]))
    assert {d.id for d in made if isinstance(d, Preempt)} == {"r1", "r2"}


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    free=st.lists(st.integers(0, 3), min_size=1, max_size=3),
    asks=st.lists(st.tuples(st.integers(1, 8), st.integers(1, 99), st.integers(0, 2)), max_size=6),
)
def test_each_job_gets_one_decision_and_no_device_is_given_twice(free, asks):
    nodes = cluster(*[[(count, 3)] for count in free])
    queue = [waiting(number, *ask) for number, ask in enumerate(asks)]
    made = list(decide(queue, [], nodes))
    assert sorted(decision.id for decision in made) == [entry.id for entry in queue]
    assert made == list(decide(queue[::-1], [], nodes))
    taken = Counter(rank.node_id for d in made if isinstance(d, Start) for rank in d.plan.ranks)
    assert all(taken[node.id] <= node.free_cpus for node in nodes)


@settings(derandomize=True, deadline=None, max_examples=15, database=None)
@given(size=st.integers(2, SLOTS), random=st.randoms(use_true_random=True))
def test_a_large_job_starts_however_wrong_the_estimates_of_endless_small_ones(size, random):
    large, busy = waiting(0, size), [running(1, 1000) for _ in range(SLOTS)]
    for turn in range(1, MAX_OVERTAKEN + SLOTS + 1):
        busy.pop(random.randrange(len(busy)))  # any job may end next, whatever it promised
        small = [waiting(turn * SLOTS + n, 1, random.choice([0, 1, 10])) for n in range(SLOTS)]
        for decision in decisions([large, *small], busy):
            if isinstance(decision, Start):
                if decision.id == large.id:
                    return
                busy.append(Running(decision.id, 0, turn, 1000, decision.plan))
                large = replace(large, overtaken=large.overtaken + 1)
    raise AssertionError("the large job starved")
