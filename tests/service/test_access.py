"""Tokens, owners and secrets."""

import json

import pytest

from skerry_service import redaction as service_redaction
from skerry_worker.process import redaction as worker_redaction
from tests.service.jobs import TEXT, faults, problem

TOO_MANY = 64
HUB_TOKEN = "hf_" + "Ab" * 17


@pytest.fixture
def user(service):
    """Makes a token, and gives the headers that send it."""
    names = []

    def user(name, admin=False):
        made = service.api.post("/tokens", json={"name": name, "admin": admin})
        names.append(name)
        return {"Authorization": f"Bearer {made.raise_for_status().json()['token']}"}

    yield user
    for name in names:
        service.api.delete(f"/tokens/{name}")


def submit(jobs, headers):
    response = jobs.api.post("/jobs", json=jobs.spec(workers=TOO_MANY), headers=headers)
    return response.raise_for_status().json()["id"]


def test_anyone_reads_a_job_and_only_its_owner_or_an_admin_changes_it(jobs, user):
    ada, bo, chief = user("ada"), user("bo"), user("chief", admin=True)
    job = f"/jobs/{submit(jobs, ada)}"
    changes = [("POST", f"{job}/{verb}") for verb in ("pause", "resume", "cancel")]
    for (method, path), allowed in zip([*changes, ("DELETE", job)], [ada, chief] * 2, strict=True):
        assert jobs.api.get(job, headers=bo).json()["owner"] == "ada"
        assert (
            "belongs to ada" in problem(jobs.api.request(method, path, headers=bo), 403)["detail"]
        )
        assert jobs.api.request(method, path, headers=allowed).is_success


def test_only_its_first_sender_or_an_admin_deletes_an_upload(jobs, user):
    ada, bo = user("ada"), user("bo")
    file = f"/files/{jobs.upload(content := TEXT + b'owned')}"
    jobs.api.put(file, content=content, headers=ada).raise_for_status()
    problem(jobs.api.delete(file, headers=ada), 403)
    assert jobs.api.delete(file).status_code == 204
    jobs.api.put(file, content=content, headers=ada).raise_for_status()
    problem(jobs.api.delete(file, headers=bo), 403)
    assert jobs.api.delete(file, headers=ada).status_code == 204


def test_only_an_admin_manages_tokens(service, user):
    ada, api = user("ada"), service.api
    for method, path in ("POST", "/tokens"), ("GET", "/tokens"), ("DELETE", "/tokens/ada"):
        problem(api.request(method, path, json={"name": "mine", "admin": True}, headers=ada), 403)
    for name in ("ada", "admin"):
        problem(api.post("/tokens", json={"name": name}), 409)
    assert set(faults(api.post("/tokens", json={"name": "a/b", "role": 1}))) == {"name", "role"}
    assert "SKERRY_HOME/token" in problem(api.delete("/tokens/admin"), 409)["detail"]
    problem(api.delete("/tokens/nobody"), 404)


def test_a_revoked_token_loses_its_streams_and_its_successor_has_its_jobs(jobs, user):
    old = user("ada")
    job = f"/jobs/{submit(jobs, old)}"
    with jobs.api.stream("GET", f"{job}/events", headers=old) as stream:
        lines = stream.iter_lines()
        next(lines)
        jobs.api.delete("/tokens/ada").raise_for_status()
        assert jobs.api.post(f"{job}/cancel", headers=user("ada")).json()["state"] == "cancelled"
        assert "cancelled" not in "".join(lines)
    problem(jobs.api.get(job, headers=old), 401)


def test_a_spec_cannot_read_the_servers_credentials(jobs, service):
    (link := jobs.corpus.with_name("link.txt")).symlink_to(service.home / "token")
    for path in (link, link.parent, service.home, service.home / "ray/head.json"):
        refused = faults(jobs.api.post("/jobs", json=jobs.spec(data={"train": str(path)})))
        assert "the server's own credentials" in refused["data.train"]


def test_a_spec_that_holds_a_secret_is_refused_without_quoting_it(jobs, service):
    spec = jobs.spec(name=f"for {service.token}", data={"train": ["s3://ada:opensesame@shelf/a"]})
    response = jobs.api.post("/jobs", json=spec | {HUB_TOKEN: 1})
    assert set(faults(response)) == {"name", "data.train", ""}
    assert not any(secret in response.text for secret in (service.token, "opensesame", HUB_TOKEN))

    jobs.cancel(job_id := jobs.submit(workers=TOO_MANY))
    assert "name" in faults(jobs.api.post(f"/jobs/{job_id}/resume", json={"name": HUB_TOKEN}))
    assert HUB_TOKEN not in json.dumps(jobs.get(job_id))


@pytest.mark.parametrize("redaction", [service_redaction, worker_redaction])
def test_secrets_are_known_by_their_variable_or_their_form(redaction, monkeypatch, request):
    secrets = {"AWS_SECRET_ACCESS_KEY": "a+b/c(d)e*f", "WANDB_API_KEY": "0123456789"}
    harmless = {
        "TOKENIZERS_PARALLELISM": "false, mostly",
        "HF_TOKEN_PATH": "/a/b/c/d",
        "A_KEY": "1",
    }
    for name, value in (secrets | harmless).items():
        monkeypatch.setenv(name, value)
    redaction._secrets.cache_clear()
    request.addfinalizer(redaction._secrets.cache_clear)
    for secret in (*secrets.values(), HUB_TOKEN, "skt_" + "0f" * 32):
        assert redaction.redact(f"sent '{secret}'.") == "sent '[redacted]'."
    assert redaction.redact("a?X-Amz-Signature=9f&b=1") == "a?X-Amz-Signature=[redacted]&b=1"
    for text in (*harmless.values(), "hf://datasets/a/b@main", "tcp://node:80", "hf_hub_download"):
        assert redaction.redact(text) == text
