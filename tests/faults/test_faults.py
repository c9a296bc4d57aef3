"""Four ranks in two blocks, unless a test says otherwise. Ranks 2 and 3 are twins of 0 and 1."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.faults.lab import Fault
from tests.rigs.blocks import host_of
from tests.service.process import alive, eventually


def kill(run, process):
    process.kill()


def freeze(run, process):
    process.suspend()


def stall(run, process):
    eventually(lambda: not alive(process))


def break_code(run, process):
    (run.folder / "bug").touch()


def cancel(run, process):
    run.until(lambda job: job.state == "recovering")
    run.job.cancel()


def kill_supervisor(run, process):
    (supervisor,) = run.lab.rig.processes("ray::Supervisor")
    supervisor.kill()


def freeze_supervisor(run, process):
    (supervisor,) = run.lab.rig.processes("ray::Supervisor")
    supervisor.suspend()


def test_workers_killed_anywhere_in_a_step_cost_no_finished_step(lab, undisturbed):
    faults = [
        Fault(kill, rank=1, moment="forward", step=3),
        Fault(kill, rank=0, moment="backward", step=5),
        Fault(kill, rank=2, moment="update", step=7),
        Fault(kill, rank=3, moment="save", step=10),
    ]
    run = lab.run(*faults)
    assert run.result() == undisturbed.result()
    assert run.steps_redone() == 0
    assert [event.step for event in run.events("eval")] == [0, 12, 24]
    for fault, recovery in zip(faults, run.events("recovery"), strict=True):
        node = run.job.plan.ranks[fault.rank].node
        assert recovery.cause.startswith(f"rank {fault.rank} on {node} died")
        assert recovery.rank == fault.rank
        assert recovery.from_step >= fault.step - 1
    assert run.job.attempt == 5


def test_without_twins_a_job_goes_on_from_memory_or_else_from_its_checkpoint(lab):
    def kill_fork_server(run, process):
        process.parent().kill()

    def kill_actor(run, process):
        actor_beside(lab, process).kill()

    def kill_all_that_holds_its_memory(run, process):
        next(e for e in run.job.events() if e.type == "checkpoint" and e.step == 20)
        run.until(lambda job: job.step == 23)
        (server := process.parent()).suspend()
        (actor := actor_beside(lab, process)).kill()
        eventually(lambda: not alive(actor))
        server.kill()

    faults = [
        Fault(kill, rank=1, moment="backward", step=3),
        Fault(kill, rank=0, moment="update", step=6),
        Fault(kill, rank=1, moment="copy", step=8),
        Fault(kill_fork_server, rank=0, moment="forward", step=13),
        Fault(kill_actor, rank=1, moment="forward", step=16),
        Fault(kill_all_that_holds_its_memory, rank=1, moment="backward", step=24),
    ]
    layout = {"parallel": {"pipeline": 2}, "network": {"placement": "spread"}}
    run = lab.run(*faults, **layout, recovery={"max_restarts": 2})
    assert run.result() == lab.run(**layout).result()
    assert [event.from_step for event in run.events("recovery")] == [2, 5, 7, 12, 15, 20]
    assert 3 <= run.steps_redone() <= 4  # rank 0 may have told of the step whose copy was torn


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "layout",
    [
        {"distopt": {"bucket_cap_mb": 0.05, "cross_block_dtype": "int8"}},
        {"distopt": {"bucket_cap_mb": 0.05, "cross_block_dtype": "int4", "shard": "all"}},
        {"parallel": {"data": 2}, "network": {"placement": "require_one_block"}},
        {"parallel": {"data": 2}, "distopt": {"shard_params": True}},
        {"parallel": {"tensor": 2, "data": 1}},
        {"parallel": {"data": 1}, "lora": {}},
    ],
)
def test_a_killed_worker_costs_no_finished_step_in_any_layout(lab, layout):
    run = lab.run(Fault(kill, rank=0, moment="backward", step=7), **layout)
    assert run.result() == lab.run(**layout).result()
    assert ([event.from_step for event in run.events("recovery")], run.steps_redone()) == ([6], 0)


@pytest.mark.exhaustive
def test_a_pause_during_a_restart_saves_what_only_memory_holds(lab):
    def pause(run, process):
        with ThreadPoolExecutor() as threads:
            pausing = threads.submit(run.job.pause)
            time.sleep(2)  # for the request to reach the supervisor
            (run.folder / "0-start-2").rename(run.folder / "passed")
            pausing.result()
        run.until(lambda job: job.state == "paused")
        run.job.resume()
        (run.folder / "passed").rename(run.folder / "0-start-2")

    faults = Fault(kill, rank=1, moment="forward", step=8), Fault(pause, 0, "start", step=2)
    run = lab.run(*faults, parallel={"pipeline": 2})
    assert run.curve() and run.steps_redone() == 0
    assert 8 in [event.step for event in run.events("checkpoint")]


def actor_beside(lab, process):
    (actor,) = (a for a in lab.rig.processes("ray::Rank") if host_of(a) == host_of(process))
    return actor


def test_a_frozen_rank_is_named_with_the_collective(lab, undisturbed):
    run = lab.run(Fault(freeze, rank=2, moment="backward", step=5))
    assert run.result() == undisturbed.result()
    (recovery,) = run.events("recovery")
    assert recovery.cause.startswith("rank 2 on 10.0.0.20 hung: its process has been stopped")
    assert "group of ranks 2, 3" in recovery.cause
    assert (recovery.rank, recovery.from_step) == (2, 4)


def test_a_rank_that_beats_and_never_arrives_is_named(lab, undisturbed):
    fault = Fault(stall, rank=1, moment="forward", step=5)
    run = lab.run(fault, recovery={"hang_timeout_s": 4})
    assert run.result() == undisturbed.result()
    (recovery,) = run.events("recovery")
    assert recovery.cause.startswith("rank 1 on 10.0.0.11 hung: it has not advanced")
    assert "rank 0 waits in reduce_scatter in the shard group of ranks 0, 1" in recovery.cause
    assert recovery.from_step == 4


def test_a_bug_is_not_retried(lab):
    job = lab.run(Fault(break_code, rank=3, moment="forward", step=2)).job
    assert (job.state, job.attempt) == ("failed", 1)
    assert job.reason == "rank 3 on 10.0.0.21 failed: IndexError: a bug"


def test_ranks_rescue_their_state_when_the_supervisor_is_killed(lab, undisturbed):
    run = lab.run(Fault(kill_supervisor, rank=0, moment="forward", step=5))
    assert run.result() == undisturbed.result()
    (recovery,) = run.events("recovery")
    assert "supervisor" in recovery.cause and recovery.from_step >= 4
    assert run.steps_redone() == 0


@pytest.mark.exhaustive
def test_a_frozen_supervisor_is_replaced(lab, undisturbed):
    run = lab.run(Fault(freeze_supervisor, rank=0, moment="forward", step=5))
    assert run.result() == undisturbed.result()
    assert "supervisor" in run.events("recovery")[0].cause
    eventually(lambda: not lab.rig.processes("ray::Supervisor"), timeout=30)


def test_a_job_keeps_its_curve_through_a_killed_server(lab, undisturbed):
    def kill_server(run, process):
        with lab.server_away():
            pass

    patient = {"hang_timeout_s": 600}  # the rank stands still until the server has started
    run = lab.run(Fault(kill_server, rank=0, moment="backward", step=5), recovery=patient)
    assert run.result() == undisturbed.result()
    assert (run.job.attempt, run.steps_redone()) == (1, 0)


@pytest.mark.exhaustive
def test_a_recovering_job_waits_for_an_interface_to_come_back(lab, undisturbed):
    def flap(run, process):
        lab.rig.run("ip", "link", "set", "ib0", "down", host="a1")
        try:
            kill_supervisor(run, process)
            kill(run, process)
            run.until(lambda job: "ib0" in (job.reason or ""))
        finally:
            lab.rig.run("ip", "link", "set", "ib0", "up", host="a1")

    run = lab.run(Fault(flap, rank=0, moment="forward", step=5))
    assert run.result() == undisturbed.result()


def test_a_cancel_while_recovering_frees_everything(lab):
    run = lab.run(
        Fault(kill, rank=1, moment="forward", step=2),
        Fault(cancel, rank=0, moment="start", step=2),
    )
    assert run.job.state == "cancelled"
    assert_nothing_is_held(lab)


@pytest.mark.parametrize("every", [1, pytest.param(4, marks=pytest.mark.exhaustive)])
def test_an_elastic_job_outlasts_a_short_cut_with_no_restart(lab, undisturbed, every):
    def cut(run, process):
        run.until(lambda job: job.step)
        with lab.rig.cut():
            (run.folder / "0-forward-5").rename(run.folder / "passed")
            run.until(lambda job: "block b (10.0.0.20, 10.0.0.21)" in (job.reason or ""))
            assert run.job.state == "recovering"
        (run.folder / "passed").rename(run.folder / "0-forward-5")

    def await_running(run, process):  # or the last steps may be over before block b has answered
        run.until(lambda job: job.state == "running")

    elastic = {"parallel": {"data": "auto"}, "resources": {"workers": 4}}
    if every > 1:
        elastic["distopt"] = {"cross_block_every": every, "cross_block_warmup": 2}
        undisturbed = lab.run(**elastic)
    faults = Fault(cut, 0, "forward", step=5), Fault(await_running, 0, "forward", step=20)
    run = lab.run(*faults, recovery={"max_restarts": 0}, **elastic)
    assert run.result() == undisturbed.result()
    assert (run.job.attempt, run.steps_redone(), run.events("recovery")) == (1, 0, [])
    assert [event.state for event in run.events("state")][-2:] == ["running", "succeeded"]
    eventually(lambda: not lab.client.cluster().unreachable)


def test_a_job_waits_through_a_cut_uplink(lab, undisturbed):
    def cut(run, process):
        run.until(lambda job: job.step == 4)
        far = [psutil.Process(worker.pid) for worker in run.job.workers if worker.block == "b"]
        with lab.rig.cut():
            (run.folder / "0-forward-5").rename(run.folder / "passed")
            eventually(lambda: len(lab.client.cluster().unreachable) == 2)
            eventually(lambda: not any(map(alive, far)))
            run.until(lambda job: "10.0.0.20" in (job.reason or ""))
        (run.folder / "passed").rename(run.folder / "0-forward-5")

    run = lab.run(Fault(cut, rank=0, moment="forward", step=5))
    assert run.result() == undisturbed.result()
    (recovery,) = run.events("recovery")
    assert "unreachable" in recovery.cause and "block b" in recovery.cause
    assert (recovery.from_step, run.steps_redone()) == (4, 0)
    assert_nothing_is_held(lab)


def test_an_auto_job_goes_on_without_a_killed_node(labs, lab, undisturbed, request):
    request.addfinalizer(labs.close)  # the node does not come back

    def kill_node(run, process):
        for pid in lab.rig.run("ip", "netns", "pids", "b1").split():
            with suppress(psutil.NoSuchProcess):
                psutil.Process(int(pid)).kill()

    fault = Fault(kill_node, rank=3, moment="backward", step=5)
    run = lab.run(fault, parallel={"data": "auto"}, resources={"workers": 4})
    assert run.follows(undisturbed, 5, 14)
    (recovery,) = run.events("recovery")
    assert recovery.cause.startswith("rank 3 on 10.0.0.21 was lost with its node")
    assert (recovery.from_step, run.steps_redone(), run.job.plan.parallel.data) == (4, 0, 3)
    assert [(e.step, e.workers_before, e.workers) for e in run.events("resize")] == [(4, 4, 3)]
    assert_nothing_is_held(lab)


def assert_nothing_is_held(lab):
    def all_free():
        cluster = lab.client.cluster()
        return cluster.free_cpus == cluster.cpus

    eventually(all_free)
    eventually(lambda: not lab.rig.leftovers())
