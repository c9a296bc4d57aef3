"""The tree that carries control, on real gloo groups."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

from skerry_worker.errors import PeerError
from skerry_worker.runtime.comm import control
from skerry_worker.runtime.comm.control import ControlGroup
from skerry_worker.runtime.training.loop import start


def on_threads(size, body, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, groups = (
        dist.HashStore(),
        [ControlGroup("world", list(range(size)), n) for n in range(size)],
    )

    def run(group):
        group.connect(store, timedelta(seconds=120))
        return body(group)

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(run, groups))


def test_a_thousand_ranks_need_four_levels_and_few_connections(monkeypatch):
    joined = Counter()

    def small_group(store, place, size, timeout):
        joined[store, size] += 1
        return size

    monkeypatch.setattr(dist, "PrefixStore", lambda name, _: name)
    monkeypatch.setattr(dist, "ProcessGroupGloo", small_group)
    groups = [ControlGroup("world", list(range(1000)), index) for index in range(1000)]
    for group in groups:
        group.connect(None, None)
    assert all(members == size for (_, size), members in joined.items())
    assert max(len(group._levels) for group in groups) == 4
    assert max(sum(size - 1 for size in group._levels) for group in groups) == 22


@pytest.mark.parametrize("size", [1, 9, 70])
def test_ranks_agree_through_up_to_three_levels(monkeypatch, size):
    def body(group):
        group.all_reduce(total := torch.tensor([group.index, 0.1], dtype=torch.float64))
        return total.tolist(), group.from_first(lambda: "x" * 999), group.gather([group.index])

    first, *others = on_threads(size, body, monkeypatch)
    assert first == (
        pytest.approx([sum(range(size)), size / 10]),
        "x" * 999,
        [[n] for n in range(size)],
    )
    assert all(other == (*first[:2], None) for other in others)


def test_a_failure_in_one_leaf_reaches_every_rank(monkeypatch):
    def body(group):
        try:
            if group.index < 19:
                group.barrier()
        except PeerError:
            return True
        finally:
            group.sever()

    assert on_threads(20, body, monkeypatch) == [True] * 19 + [None]


def test_a_job_on_a_deep_tree_gives_the_reference_result_and_no_rank_knows_every_other(lab):
    sections = {"parallel": {"pipeline": 6}, "train": {"steps": 3}, "checkpoint": {"every": 2}}
    run = lab.train(_on_a_binary_tree, **sections)
    lab.assert_reference(run)
    store, world, pipeline, edges = 1, 1, 1, 2
    assert run.results[5] == store + world + pipeline + edges + 1  # and the tied embedding


def _on_a_binary_tree(request, emit):
    control.FAN_OUT = 2
    loop = start(request, emit)
    connections = [c for c in psutil.Process().net_connections("tcp") if c.raddr]
    loop.run()
    return len(connections)
