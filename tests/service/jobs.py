"""Tiny jobs, driven over plain HTTP."""

import hashlib
import json
from contextlib import suppress
from itertools import groupby

import httpx

from tests.service.process import eventually

MODEL = {
    "model_type": "llama",
    "vocab_size": 257,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = b"A skerry is a small rocky island, too small to live on.\n" * 40
ENDLESS = 10**6


class Jobs:
    def __init__(self, server, folder):
        self.server = server
        self.corpus = folder / "corpus.txt"
        self.corpus.write_bytes(TEXT)
        self._submitted = []

    @property
    def api(self):
        return self.server.api

    def spec(self, steps=3, workers=1, priority=0, **sections):
        return {
            "model": {"config": MODEL},
            "data": {"train": str(self.corpus), "seq_len": 16},
            "train": {"steps": steps},
            "resources": {"workers": workers, "priority": priority},
            **sections,
        }

    def submit(self, *arguments, **options):
        response = self.api.post("/jobs", json=self.spec(*arguments, **options))
        assert response.status_code == 201, response.text
        self._submitted.append(response.json()["id"])
        return self._submitted[-1]

    def get(self, job_id):
        return self.api.get(f"/jobs/{job_id}").raise_for_status().json()

    def until(self, job_id, condition):
        def check():
            job = self.get(job_id)
            assert condition(job) or not job["finished_at"], (job["state"], job["reason"])
            return condition(job) and job

        return eventually(check)

    def training(self, job_id, step=1):
        return self.until(job_id, lambda job: job["step"] >= step)

    def finished(self, job_id):
        return self.until(job_id, lambda job: job["finished_at"])

    def cancel(self, job_id):
        return self.api.post(f"/jobs/{job_id}/cancel").raise_for_status().json()

    def pause(self, job_id):
        self.api.post(f"/jobs/{job_id}/pause").raise_for_status()
        return self.until(job_id, lambda job: job["state"] == "paused")

    def resume(self, job_id, **changes):
        response = self.api.post(f"/jobs/{job_id}/resume", json=changes or None)
        assert response.status_code == 200, response.text
        return response.json()

    def metrics(self, job_id):
        return self.api.get(f"/jobs/{job_id}/metrics", params={"limit": 10_000}).json()["items"]

    def events(self, job_id, after=None):
        headers = {} if after is None else {"Last-Event-ID": str(after)}
        with self.api.stream("GET", f"/jobs/{job_id}/events", headers=headers) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: "):
                    yield json.loads(line.removeprefix("data: "))

    def upload(self, content):
        sha256 = hashlib.sha256(content).hexdigest()
        self.api.put(f"/files/{sha256}", content=content).raise_for_status()
        return sha256

    def free_slots(self):
        return self.api.get("/cluster").json()["free_cpus"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(httpx.TransportError):  # the test has stopped its server
            for job_id in reversed(self._submitted):
                self.api.post(f"/jobs/{job_id}/cancel")


def problem(response, status):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    document = response.json()
    assert document["status"] == status and document["title"] and document["detail"]
    return document


def faults(response):
    return {fault["field"]: fault["message"] for fault in problem(response, 422)["errors"]}


def states(events):
    """In order, without the repeats that come with a new reason."""
    return [state for state, _ in groupby(e["state"] for e in events if e["type"] == "state")]


def assert_unbroken(events):
    """No event, and no step, is missing or there twice."""
    *events, _ = events
    steps = [event["step"] for event in events if event["type"] == "step"]
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert steps == list(range(1, len(steps) + 1))
