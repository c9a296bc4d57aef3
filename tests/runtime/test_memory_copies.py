"""Copies of the state in memory. tests/faults kills their processes under a real supervisor."""

import os
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from skerry_worker import host_memory
from skerry_worker.runtime.checkpoint import memory
from skerry_worker.runtime.training.loop import start
from tests.runtime.lab import RankError, run_ranks
from tests.runtime.small import SmallLab

JOB = {"parallel": {"data": 2}}


@pytest.fixture(scope="module")
def lab(lab, tmp_path_factory):
    return SmallLab(tmp_path_factory.mktemp("small"), pool=lab.pool)


@pytest.fixture
def files():
    """One for each rank, as its actor would hold."""
    descriptors = [host_memory.nameless_file("test") for _ in range(2)]
    yield [f"/proc/{os.getpid()}/fd/{descriptor}" for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)


def with_memory(files, request, emit, dies_in=None, spare=None):
    """Rank 1 finds copies costly. They go through a lane, as on a GPU."""
    memory.steps_between = lambda *_: 1 + 2 * request.rank
    if spare is not None and request.rank == 1:
        memory.available_bytes = lambda: spare
    loop = start(replace(request, memory=os.open(files[request.rank], os.O_RDWR)), emit)
    copies = loop.checkpointer.memory
    copies._on_cpu = False

    def die(*_):
        if (request.rank, loop.heartbeats.step + 1) == (1, dies_in):
            copies._sealing.result()
            os.kill(os.getpid(), signal.SIGKILL)

    loop.trainer.model.layers[0].register_forward_hook(die)
    return loop.run()


def test_all_ranks_copy_as_rarely_as_the_slowest_and_save_what_they_recall(lab, files):
    job = lab.job(**JOB, train={"eval_every": 3})
    with pytest.raises(RankError) as failure:
        run_ranks(job, partial(with_memory, files, dies_in=10), patient=True)
    crashed = failure.value.run
    crashed.events = [event for event in crashed.events if event["type"] != "eval"]  # never heard
    run = lab.resume(crashed, partial(with_memory, files), **JOB, train={"eval_every": 3})
    assert [event.step for event in run.of("eval")] == [0, 3, 6, 9, 10]
    assert run.from_step == 8  # the first review comes at step 5
    assert [event.step for event in run.of("checkpoint")] == [8]
    assert not run.warnings
    lab.assert_reference(run)


def test_no_rank_takes_memory_that_its_node_cannot_spare(lab, files):
    run = lab.train(partial(with_memory, files, spare=2**20), **JOB)
    (warning,) = run.warnings
    assert "No copy of the workers' state is kept in memory, since it takes" in warning
    assert [Path(file).stat().st_size for file in files] == [0, 0]


@pytest.mark.parametrize(("cost", "steps"), [(0.4, 1), (0.6, 2), (5, 10)])
def test_copies_take_a_sixtieth_of_the_time_at_most(cost, steps):
    assert memory.steps_between([cost, 99, cost], [30, 30, 900]) == steps


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "used"),
    [
        ("0::/slurm/job/step", "slurm/job", "memory.max", "anon 300\nfile 650\nshmem 100"),
        ("4:memory:/pod", "memory", "memory.limit_in_bytes", "total_rss 400\ntotal_cache 500"),
    ],
)
def test_a_limit_above_the_process_bounds_what_is_available(
    tmp_path, monkeypatch, membership, folder, limit, used
):
    (tmp_path / folder / "step").mkdir(parents=True)
    (tmp_path / folder / "step" / "memory.max").write_text("max\n")
    (tmp_path / folder / limit).write_text("1000\n")
    (tmp_path / folder / "memory.stat").write_text(used)
    (tmp_path / "own").write_text(f"2:cpu:/\n{membership}\n")
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "MEMBERSHIP", tmp_path / "own")
    assert host_memory.available_bytes() == 600
