from collections import Counter
from dataclasses import replace
from functools import partial

from hypothesis import given, settings
from hypothesis import strategies as st

from skerry_service.planning import plan
from skerry_service.scheduling.queue import (
    MAX_OVERTAKEN,
    Refuse,
    Running,
    Start,
    Wait,
    Waiting,
    decide,
)
from tests.planning.cases import LLAMA_70B, SMALL, cluster, job

SLOTS = 4
LONG = 10**6


def waiting(number, workers, steps=10, priority=0, overtaken=0, shape=SMALL, device="auto"):
    place = partial(plan, job(workers=workers, resources={"device": device}), shape)
    return Waiting(f"j{number}", priority, number, steps, overtaken, place)


def running(workers, steps):
    return Running(plan(job(workers=workers), SMALL, cluster([SLOTS])), steps)


def decisions(queue, busy=()):
    free = SLOTS - sum(len(run.plan.ranks) for run in busy)
    return list(decide(queue, busy, cluster([(free, SLOTS)])))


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
    busy = [Running(plan(job(), SMALL, [node]), 10)]
    node = node.model_copy(update={"free_gpus": 1, "cpus": 8, "free_cpus": 8})
    queue = [waiting(1, 2, overtaken=MAX_OVERTAKEN), waiting(2, 1, LONG, device="cpu")]
    assert [type(decision) for decision in decide(queue, busy, [node])] == [Wait, Start]


def test_a_job_that_can_no_longer_fit_in_memory_is_refused():
    [decision] = decide([waiting(1, 1, shape=LLAMA_70B)], [], cluster([4], host_gib=1))
    assert isinstance(decision, Refuse) and "memory" in decision.reason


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
                busy.append(Running(decision.plan, 1000))
                large = replace(large, overtaken=large.overtaken + 1)
    raise AssertionError("the large job starved")
