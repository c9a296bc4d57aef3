"""Pause, resume and preemption, on real Ray."""

import psutil
import pytest

from tests.service.jobs import ENDLESS, assert_unbroken, faults, problem, states
from tests.service.process import alive

STEADY = {"optimizer": {"lr": 1e-4, "schedule": "constant"}}
"""So that the curve does not depend on the job's length."""


def curve(jobs, job_id):
    return [(event["loss"], event["grad_norm"]) for event in jobs.metrics(job_id)]


def test_a_job_that_is_preempted_paused_and_resumed_in_another_layout_keeps_its_curve(jobs):
    job_id = jobs.submit(ENDLESS, 2, **STEADY)
    ranks = [psutil.Process(worker["pid"]) for worker in jobs.training(job_id)["workers"]]
    urgent = jobs.submit(ENDLESS, 7, priority=1)
    waiting = jobs.until(job_id, lambda job: job["state"] == "queued")
    assert f"preempted by {urgent}" in waiting["reason"] and not any(map(alive, ranks))
    jobs.until(urgent, lambda job: job["state"] != "queued")
    jobs.cancel(urgent)

    jobs.training(job_id, step=waiting["step"] + 1)
    paused = jobs.pause(job_id)
    assert jobs.pause(job_id) == paused and jobs.free_slots() == 8
    *events, end = jobs.events(job_id)
    saved = [event["step"] for event in events if event["type"] == "checkpoint"]
    assert end["state"] == "paused" and {waiting["step"], paused["step"]} <= set(saved)

    last = paused["step"] + 10
    whole = jobs.submit(last, 2, **STEADY)
    assert jobs.finished(whole)["state"] == "succeeded"
    jobs.corpus.unlink()  # the job has its own tokens
    jobs.resume(job_id, parallel={"data": 2, "tensor": 2}, train={"steps": last})
    events = list(jobs.events(job_id))
    assert_unbroken(events)
    lap = ["queued", "starting", "running"]
    assert states(events) == [*lap, *lap, "paused", *lap, "succeeded"]
    job = jobs.get(job_id)
    assert (len(job["workers"]), job["attempt"], job["steps"]) == (4, 3, last)
    found, expected = curve(jobs, job_id), curve(jobs, whole)
    assert found[:-10] == expected[:-10]
    assert found[-10:] == [pytest.approx(pair, rel=1e-4) for pair in expected[-10:]]
    assert "succeeded" in problem(jobs.api.post(f"/jobs/{job_id}/resume"), 409)["detail"]
    assert "succeeded" in problem(jobs.api.post(f"/jobs/{job_id}/pause"), 409)["detail"]


def test_a_cancelled_job_goes_on_from_its_checkpoint_and_delete_removes_that(jobs, service):
    job_id = jobs.submit(ENDLESS, checkpoint={"every": 5})
    next(event for event in jobs.events(job_id) if event["type"] == "checkpoint")
    assert "pause it first" in problem(jobs.api.post(f"/jobs/{job_id}/resume"), 409)["detail"]
    cancelled, before = jobs.cancel(job_id), curve(jobs, job_id)

    def refusal(**changes):
        return list(faults(jobs.api.post(f"/jobs/{job_id}/resume", json=changes)))

    assert refusal(train={"seed": 1}, name="other") == ["train.seed"]
    assert refusal(train={"steps": 1}) == ["train.steps"]
    assert refusal(parallel={"tensor": 4}) == ["parallel.tensor"]
    assert jobs.get(job_id) == cancelled

    assert jobs.resume(job_id)["finished_at"] is None
    jobs.training(job_id, step=cancelled["step"] + 10)
    last = jobs.cancel(job_id)["step"]
    metrics = jobs.metrics(job_id)
    assert [event["step"] for event in metrics] == list(range(1, last + 1))
    assert (metrics[4]["attempt"], metrics[-1]["attempt"]) == (1, 2)
    assert curve(jobs, job_id)[: len(before)] == before

    folder = service.storage / "jobs" / job_id
    assert any((folder / "checkpoints").iterdir())
    jobs.api.delete(f"/jobs/{job_id}").raise_for_status()
    assert not folder.exists()


def test_a_job_whose_checkpoints_are_away_fails_and_goes_on_once_they_are_back(jobs, service):
    job_id = jobs.submit(ENDLESS)
    jobs.training(job_id)
    step, folder = jobs.pause(job_id)["step"], service.storage / "jobs" / job_id / "checkpoints"
    away = folder.rename(folder.with_name("away"))
    jobs.resume(job_id)
    failed = jobs.finished(job_id)
    assert (failed["state"], failed["step"]) == ("failed", step)
    assert f"That of step {step} is gone" in failed["reason"]
    away.rename(folder)
    jobs.resume(job_id, train={"steps": step + 1})
    assert_unbroken(list(jobs.events(job_id)))


def test_a_job_that_failed_on_its_data_reads_it_again_and_can_be_paused_while_it_starts(jobs):
    rows = jobs.corpus.with_name("rows.jsonl")
    rows.write_text("{broken\n")
    job_id = jobs.submit(ENDLESS, data={"train": str(rows), "seq_len": 16})
    assert jobs.finished(job_id)["state"] == "failed"
    rows.write_text('{"text": "The line is mended, and long enough for a sample."}\n')
    jobs.resume(job_id)
    next(event for event in jobs.events(job_id) if event.get("state") == "starting")
    assert jobs.pause(job_id)["workers"] == [] and jobs.free_slots() == 8


def test_cancel_frees_a_job_that_is_recovering(jobs):
    job_id = jobs.submit(ENDLESS, 2)
    ranks = [psutil.Process(worker["pid"]) for worker in jobs.training(job_id)["workers"]]
    ranks[1].kill()
    next(event for event in jobs.events(job_id) if event.get("state") == "recovering")
    assert jobs.cancel(job_id)["state"] == "cancelled"
    assert jobs.free_slots() == 8 and not any(map(alive, ranks))
