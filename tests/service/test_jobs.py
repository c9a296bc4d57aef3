"""Jobs from submission to their end, on real Ray."""

import asyncio
import json
import os
import signal

import httpx
import psutil
import pytest
from huggingface_hub import model_info

from tests.service.jobs import ENDLESS, MODEL, TEXT, Jobs, faults, problem, states
from tests.service.process import alive


def processes(job):
    return [psutil.Process(worker["pid"]) for worker in job["workers"]]


@pytest.fixture(scope="module")
def done(service, tmp_path_factory):
    """A job that has succeeded, and its events as they were streamed live."""
    with Jobs(service, tmp_path_factory.mktemp("done")) as jobs:
        data = {"train": f"upload://{jobs.upload(TEXT)}/a.txt", "eval": 0.1, "seq_len": 16}
        job_id = jobs.submit(steps=5, workers=2, data=data)
        events = list(jobs.events(job_id))
        return jobs.get(job_id), events


def test_events_tell_a_jobs_story_in_order(done):
    job, (*events, end) = done
    assert (job["state"], job["step"], job["steps"], job["attempt"]) == ("succeeded", 5, 5, 1)
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert [e["type"] for e in events if e["type"] not in ("warning", "checkpoint")] == [
        *("state", "data", "plan", "state", "state", "eval"),
        *["step"] * 5,
        *("eval", "state"),
    ]
    assert states(events) == ["queued", "starting", "running", "succeeded"]
    assert (end["type"], end["state"]) == ("end", "succeeded") and "seq" not in end


def test_a_stream_resumes_after_the_last_event_id(jobs, done):
    job, (*events, _) = done
    assert list(jobs.events(job["id"], after=4))[:-1] == events[4:]
    assert [event["type"] for event in jobs.events(job["id"], after=len(events))] == ["end"]


def test_metrics_are_the_step_events_in_pages(jobs, done):
    job, events = done
    path = f"/jobs/{job['id']}/metrics"
    first = jobs.api.get(path, params={"limit": 3}).json()
    second = jobs.api.get(path, params={"limit": 3, "cursor": first["next"]}).json()
    assert first["items"] + second["items"] == [e for e in events if e["type"] == "step"]
    assert second["next"] is None


def test_artifacts_are_the_export_and_nothing_else(jobs, done, service):
    job_id = done[0]["id"]
    export, path = service.storage / "jobs" / job_id / "model", f"/jobs/{job_id}/artifacts"
    (export / "link").symlink_to(jobs.corpus)
    (export / ".draft-of-a-killed-worker").mkdir()
    (export / ".draft-of-a-killed-worker/new").write_text("half of the weights")
    listed = {item["path"] for item in jobs.api.get(path).json()["items"]}
    assert "config.json" in listed and "link" not in listed and "draft" not in str(listed)
    for name in listed:
        assert jobs.api.get(f"{path}/{name}").content == (export / name).read_bytes()
    for name in ("link", "%2e%2e/%2e%2e/%2e%2e/layout.json", str(jobs.corpus), "*.json"):
        problem(jobs.api.get(f"{path}/{name}"), 404)


def test_a_job_that_has_succeeded_cannot_be_cancelled(jobs, done):
    assert (
        "already succeeded"
        in problem(jobs.api.post(f"/jobs/{done[0]['id']}/cancel"), 409)["detail"]
    )


def test_two_jobs_run_at_once_with_their_own_settings_and_a_huge_one_blocks_neither(jobs):
    huge = jobs.submit(workers=64, priority=9)
    assert jobs.get(huge)["reason"] == "The job needs 64 CPU slots, and the cluster has 8."
    rates = [1e-3, 2e-3]
    ids = [jobs.submit(ENDLESS, 2, optimizer={"lr": lr, "schedule": "constant"}) for lr in rates]
    ranks = [process for job_id in ids for process in processes(jobs.training(job_id))]
    assert len(set(ranks)) == 4 and jobs.free_slots() == 4
    assert [jobs.api.get(f"/jobs/{id}/metrics").json()["items"][0]["lr"] for id in ids] == rates

    os.kill(ranks[-1].pid, signal.SIGSTOP)  # a cancel ends a job whose rank is stuck, too
    assert [jobs.cancel(job_id)["state"] for job_id in ids] == ["cancelled"] * 2
    assert jobs.free_slots() == 8 and not any(map(alive, ranks))
    assert jobs.get(huge)["state"] == "queued"


def test_waiting_jobs_know_their_place_and_can_be_cancelled_queued_or_starting(jobs):
    holder = jobs.submit(ENDLESS, priority=1)
    jobs.training(holder)
    low, high = jobs.submit(ENDLESS, 8), jobs.submit(ENDLESS, 8, priority=1)
    reason = jobs.until(low, lambda job: "Place 2" in job["reason"])["reason"]
    assert "needs 8 CPU slots" in reason and "7 of 8 free" in reason
    plan = jobs.api.post("/plans", json=jobs.spec(workers=8)).json()
    assert "would have to wait" in plan["warnings"][-1]

    assert jobs.finished(jobs.submit(steps=1))["state"] == "succeeded"  # it fills the gap
    assert jobs.cancel(low)["state"] == jobs.cancel(low)["state"] == "cancelled"
    assert set(states(jobs.events(low))) == {"queued", "cancelled"}

    jobs.api.post(f"/jobs/{holder}/cancel")
    next(event for event in jobs.events(high) if event.get("state") == "starting")
    assert jobs.cancel(high)["state"] == "cancelled" and jobs.free_slots() == 8


def test_a_workers_exception_is_the_reason_and_its_log_outlives_it(jobs, service):
    job_id = jobs.submit(model={"config": {**MODEL, "attention_dropout": -1.0}})
    job = jobs.finished(job_id)
    assert job["state"] == "failed" and jobs.free_slots() == 8
    assert "rank 0" in job["reason"].lower() and "dropout" in job["reason"]
    lines = jobs.api.get(f"/jobs/{job_id}/logs", params={"rank": 0}).json()["items"]
    assert any("Traceback" in line["text"] for line in lines)
    problem(jobs.api.get(f"/jobs/{job_id}/logs", params={"cursor": "nonsense"}), 422)

    assert jobs.api.delete(f"/jobs/{job_id}").status_code == 204
    assert not (service.storage / "jobs" / job_id).exists()
    problem(jobs.api.get(f"/jobs/{job_id}"), 404)


def test_a_broken_line_fails_the_job_before_it_takes_a_device(jobs):
    rows = jobs.upload(json.dumps({"text": "fine"}).encode() + b"\n{broken\n")
    job = jobs.finished(jobs.submit(data={"train": f"upload://{rows}/rows.jsonl"}))
    assert (job["state"], job["attempt"]) == ("failed", 0)
    assert "rows.jsonl, line 2" in job["reason"]


def test_200_streams_each_get_every_event(jobs, service):
    async def read(response):
        return [line async for line in response.aiter_lines() if line.startswith("id: ")]

    async def main(job_id):
        limits = httpx.Limits(max_connections=None)
        options = {"headers": jobs.api.headers, "timeout": 60, "trust_env": False}
        async with httpx.AsyncClient(limits=limits, **options) as client:
            request = client.build_request("GET", f"{service.url}/v1/jobs/{job_id}/events")
            streams = await asyncio.gather(*(client.send(request, stream=True) for _ in range(200)))
            jobs.training(job_id, step=jobs.get(job_id)["step"] + 20)
            jobs.cancel(job_id)
            return await asyncio.gather(*map(read, streams))

    job_id = jobs.submit(ENDLESS)
    seen = asyncio.run(main(job_id))
    *_, last, _ = jobs.events(job_id)
    assert seen == [[f"id: {seq}" for seq in range(1, last["seq"] + 1)]] * 200


def test_a_hub_model_is_pinned_to_a_commit_and_its_key_still_finds_the_job(jobs):
    spec, key = jobs.spec(model={"name": "distilbert/distilgpt2"}), {"Idempotency-Key": "pinned"}
    spec["resources"]["workers"] = 64  # so that it never starts
    job = jobs.api.post("/jobs", json=spec, headers=key).raise_for_status().json()
    jobs.cancel(job["id"])
    assert job["spec"]["model"]["revision"] == model_info("distilbert/distilgpt2").sha
    assert jobs.api.post("/jobs", json=spec, headers=key).json()["id"] == job["id"]
    spec["model"] = {"config": MODEL, "revision": "main"}
    assert "Hugging Face id" in faults(jobs.api.post("/jobs", json=spec))["model.revision"]
