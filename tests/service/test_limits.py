"""Low limits are kept, and the default ones hinder no real use.

test_fuzz.py, whose server takes options, checks that those of `skerry serve` set them.
"""

import hashlib
import os
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from skerry import ApiError, Client, SpecError
from skerry_service.api.rates import Rates
from skerry_service.server import StartError, _uri_prefix
from tests.service.jobs import Jobs, faults, problem
from tests.service.process import ServerProcess
from tests.web.stage import staged

TOO_MANY = 64


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    limits = {"upload_bytes": 10_000, "requests_per_s": 3, "queued_jobs": 2}
    with staged(tmp_path_factory.mktemp("home"), **limits) as stage:
        for _ in range(2):
            stage.queue(owner="full")
        yield stage


@pytest.fixture
def jobs(strict, tmp_path):
    return Jobs(strict, tmp_path)


def new_token(server, name):
    return server.api.post("/tokens", json={"name": name}).json()["token"]


def test_an_upload_may_reach_its_limit_and_not_pass_it(jobs):
    assert jobs.upload(b"a" * 10_000)
    file = f"/files/{hashlib.sha256(content := b'a' * 10_001).hexdigest()}"
    for body in (content, iter([content])):
        assert "--max-upload" in problem(jobs.api.put(file, content=body), 413)["detail"]
    assert not list(Path(jobs.server.storage.uri, "incoming").iterdir())


def test_the_sdk_refuses_a_file_that_is_too_large_before_it_reads_it(strict, jobs):
    os.truncate(jobs.corpus, 2**40)
    with Client(strict.url, strict.token) as client, pytest.raises(SpecError) as refusal:
        client.submit(jobs.spec())
    assert f"{jobs.corpus} has {2**40:,} bytes, and the service takes 10,000" in str(refusal.value)
    jobs.corpus.unlink()


def test_only_schemes_that_workers_read_can_be_allowed():
    assert [_uri_prefix(uri) for uri in ("s3", "hf://", "s3://a/")] == ["s3://", "hf://", "s3://a/"]
    for uri in ("file://", "https://", "s3://a*"):
        with pytest.raises(StartError, match="--allow-uri"):
            _uri_prefix(uri)


def test_a_token_that_asks_too_often_is_slowed_and_no_other(strict):
    headers = {"Authorization": f"Bearer {(token := new_token(strict, 'hasty'))}"}
    with Client(strict.url, token) as client:
        answers = (strict.api.get("/limits", headers=headers) for _ in range(300))
        count, refusal = next((n, answer) for n, answer in enumerate(answers) if answer.is_error)
        assert count >= 30 and refusal.headers["Retry-After"] == "1"
        assert "--max-rate" in problem(refusal, 429)["detail"]
        assert client.jobs("failed") == []  # the SDK waits its turn
    assert strict.api.get("/limits").json()["requests_per_s"] == 3


def test_a_rate_allows_a_burst_and_then_its_pace_however_long_the_rest_was():
    now = 0.0
    rates, allowed = Rates(5, lambda: now), []
    for now in (0.0, 1.0, 1.5, 3600.0):  # noqa: B007
        allowed.append(sum(rates.allow("ada") for _ in range(1000)))
    assert allowed == [50, 5, 2, 50]


def test_a_full_queue_is_told_before_the_spec_is_looked_into(strict, jobs):
    spec = jobs.spec(model={"name": "/absent"})
    headers = {"Authorization": f"Bearer {new_token(strict, 'full')}"}
    refusal = strict.api.post("/jobs", json=spec, headers=headers)
    assert "--max-queued" in problem(refusal, 429)["detail"]
    assert "model.name" in faults(strict.api.post("/jobs", json=spec))
    sweep = {"spec": spec, "sweep": {"train.seed": [1, 2, 3]}}
    assert "with 3 more" in problem(strict.api.post("/sweeps", json=sweep), 429)["detail"]


@pytest.mark.exhaustive
def test_a_full_queue_refuses_its_owners_submits_and_resumes_and_no_others(tmp_path):
    server = ServerProcess(tmp_path / "home", "--max-queued", 2, "--data-root", tmp_path)
    jobs = Jobs(server, tmp_path)
    spec = jobs.spec(workers=TOO_MANY)
    with server, Client(server.url, new_token(server, "busy")) as client:
        first = client.submit(spec, upload=False).cancel()
        second = client.submit(spec, upload=False, idempotency_key="key")
        client.submit(spec, upload=False)
        for attempt in (first.resume, lambda: client.submit(spec, upload=False)):
            with pytest.raises(ApiError, match="limit of 2 queued jobs") as refusal:
                attempt()
            assert refusal.value.status == 429
        assert client.submit(spec, upload=False, idempotency_key="key").id == second.id
        assert jobs.submit(workers=TOO_MANY)
        second.cancel()
        assert first.resume().state == "queued"


@pytest.mark.exhaustive
def test_one_token_keeps_200_streams_open_while_it_uploads_3000_files(service, tmp_path):
    jobs = Jobs(service, tmp_path)
    for number in range(3000):
        (tmp_path / f"{number}.txt").write_text(f"{tmp_path} {number}")
    job_id = jobs.submit(workers=TOO_MANY)
    options = {"headers": service.api.headers, "limits": httpx.Limits(), "timeout": 60}
    with httpx.Client(**options, trust_env=False) as http, ExitStack() as stack:
        url = f"{service.url}/v1/jobs/{job_id}/events"
        streams = [stack.enter_context(http.stream("GET", url)) for _ in range(200)]
        with Client(service.url, service.token) as client:
            job = client.submit(jobs.spec(workers=TOO_MANY, data={"train": str(tmp_path)}))
            assert job.cancel().spec["data"]["train"].startswith("upload://")
        jobs.cancel(job_id)
        assert all(b"event: end" in stream.read() for stream in streams)
