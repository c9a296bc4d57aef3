"""What the API takes and refuses. No job here gets a device."""

import hashlib
import json
import re

import httpx
import pytest

from tests.service.jobs import MODEL, TEXT, faults, problem
from tests.service.process import eventually

TOO_MANY = 64
ABSENT = "0" * 64


def test_every_route_under_v1_needs_the_token(service):
    with httpx.Client(base_url=service.url, trust_env=False) as stranger:
        assert stranger.get("/healthz").status_code == stranger.get("/docs").status_code == 200
        parts = re.findall(r'(?:src|href)="([^"]+)"', stranger.get("/docs").text)
        assert parts and all(
            part.startswith("/") and stranger.get(part).is_success for part in parts
        )
        paths = stranger.get("/openapi.json").json()["paths"]
        routes = [(m, path) for path in paths for m in paths[path] if path.startswith("/v1/")]
        assert len(routes) >= 16
        for method, path in routes:
            for headers in ({}, {"Authorization": b"Bearer wr\xf6ng"}):
                response = stranger.request(method, re.sub("{.*?}", "x", path), headers=headers)
                assert response.status_code == 401, path
        assert "SKERRY_TOKEN" in problem(stranger.get("/v1/jobs"), 401)["detail"]
    assert (service.home / "token").stat().st_mode & 0o777 == 0o600


def test_every_error_is_a_problem_document(jobs):
    for path in ("", "/events", "/metrics", "/logs", "/artifacts", "/artifacts/config.json"):
        assert "no job 'nobody'" in problem(jobs.api.get(f"/jobs/nobody{path}"), 404)["detail"]
    problem(jobs.api.post("/jobs/nobody/cancel"), 404)
    problem(jobs.api.get("/nowhere"), 404)
    problem(refused := jobs.api.patch("/jobs"), 405)
    assert refused.headers["allow"] == "GET, POST"
    assert jobs.api.patch(f"/files/{ABSENT}").headers["allow"] == "DELETE, HEAD, PUT"
    bad = {"state": "asleep", "limit": 0, "cursor": "9" * 30}
    assert set(faults(jobs.api.get("/jobs", params=bad))) == set(bad)


def test_a_bad_spec_is_told_every_fault_at_once_and_makes_no_job(jobs, tmp_path_factory):
    outside = tmp_path_factory.getbasetemp().parent / "absent.txt"
    data = {"train": f"upload://{ABSENT}/a.txt", "eval": str(outside)}
    spec = jobs.spec(steps=0, data=data, distopt={"overlap_param_synk": True})
    body = json.dumps(spec)[:-1] + ', "optimizer": {"lr": 1, "lr": 2, "eps": NaN}}'
    before = jobs.api.get("/jobs", params={"limit": 1}).json()["items"]
    found = faults(jobs.api.post("/jobs", content=body))
    assert set(found) == {
        *("train.steps", "distopt.overlap_param_synk", "optimizer.lr", "optimizer.eps"),
        *("data.train", "data.eval"),
    }
    assert "given twice" in found["optimizer.lr"] and "--data-root" in found["data.eval"]
    assert jobs.api.get("/jobs", params={"limit": 1}).json()["items"] == before


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not JSON"),
        (b'{\n"name": }', "body:2: not JSON"),
        (b'{"name": "\xff"}', "Unicode"),
        (b'{"name": "\\ud800"}', "Unicode"),
        (b"[" * 100_000, "nested"),
        (b'{"model": {"config": ' + b"[" * 50 + b"]" * 50 + b"}}", "nested"),
        (b"9" * 10_000, "digits"),
        (b"[]", "map"),
        (b"[" + b"0," * 50_000 + b"0]", "more than 50,000 values"),
    ],
    ids=range(9),
)
def test_a_body_that_is_no_spec_is_refused(jobs, body, message):
    assert message in problem(jobs.api.post("/jobs", content=body), 422)["detail"]


def test_a_body_is_bounded_with_or_without_a_length(jobs):
    body = b" " * (2**20 + 1)
    problem(jobs.api.post("/jobs", content=body), 413)
    problem(jobs.api.post("/jobs", content=iter([body])), 413)


def test_an_unknown_model_is_refused_along_with_missing_data(jobs):
    spec = jobs.spec(model={"config": {"model_type": "lama"}}, data={"train": "corpus.txt"})
    found = faults(jobs.api.post("/jobs", json=spec))
    assert {field.split(".")[0] for field in found} == {"model", "data"}


def test_a_job_that_can_never_fit_in_memory_is_refused(jobs):
    giant = {**MODEL, "hidden_size": 2**17, "intermediate_size": 2**20, "num_hidden_layers": 8}
    found = faults(jobs.api.post("/jobs", json=jobs.spec(model={"config": giant})))
    assert "does not fit in memory" in found["parallel"]


def test_an_idempotency_key_stands_for_one_spec(jobs):
    def post(spec):
        return jobs.api.post("/jobs", json=spec, headers={"Idempotency-Key": str(jobs.corpus)})

    spec = jobs.spec(workers=TOO_MANY)
    job_id = post(spec).json()["id"]
    jobs.cancel(job_id)
    jobs.corpus.unlink()
    assert post({**spec, "optimizer": {"lr": 1e-4}}).json()["id"] == job_id
    assert job_id in problem(post({**spec, "name": "other"}), 409)["detail"]


def test_jobs_are_listed_newest_first_in_pages_and_by_state(jobs):
    first, second, third = (jobs.submit(workers=TOO_MANY) for _ in range(3))
    jobs.cancel(second)

    def page(**params):
        found = jobs.api.get("/jobs", params=params).json()
        return [job["id"] for job in found["items"]], found["next"]

    ids, cursor = page(limit=2)
    assert ids == [third, second] and page(limit=1, cursor=cursor)[0] == [first]
    assert page(state="queued") == ([third, first], None)


def test_an_upload_is_kept_only_under_its_own_hash(jobs, service):
    content = TEXT * 2000
    sha256 = hashlib.sha256(content).hexdigest()
    assert "sha256" in faults(jobs.api.put(f"/files/{sha256}", content=content[:-1]))
    assert "sha256" in faults(jobs.api.put("/files/corpus.txt", content=content))
    assert jobs.api.head(f"/files/{sha256}").status_code == 404
    assert jobs.api.put(f"/files/{sha256}", content=iter([content])).status_code == 201
    assert jobs.api.post("/files/missing", json=[sha256, ABSENT]).json()["items"] == [ABSENT]
    assert "body" in faults(jobs.api.post("/files/missing", json=["../layout.json"]))
    assert jobs.api.head(f"/files/{sha256}").headers["content-length"] == str(len(content))
    assert not list((service.storage / "incoming").iterdir())
    assert jobs.api.delete(f"/files/{sha256}").status_code == 204
    problem(jobs.api.delete(f"/files/{sha256}"), 404)


def test_an_upload_that_breaks_off_leaves_nothing(jobs, service):
    def drafts():
        return list((service.storage / "incoming").iterdir())

    def body():
        yield TEXT
        eventually(drafts)
        raise EOFError

    sha256 = hashlib.sha256(TEXT * 2).hexdigest()
    with pytest.raises(EOFError):
        jobs.api.put(f"/files/{sha256}", content=body())
    eventually(lambda: not drafts())
    assert jobs.api.head(f"/files/{sha256}").status_code == 404


def test_nothing_of_an_unfinished_job_can_be_deleted(jobs):
    file = jobs.upload(TEXT + b"in a folder")
    folder = jobs.upload(json.dumps({"a.txt": file}).encode())
    job_id = jobs.submit(workers=TOO_MANY, data={"train": f"upload://{folder}/", "seq_len": 16})
    paths = [f"/files/{file}", f"/files/{folder}", f"/jobs/{job_id}"]
    for path in paths:
        assert job_id in problem(jobs.api.delete(path), 409)["detail"]
    assert jobs.cancel(job_id)["state"] == "cancelled"
    assert [jobs.api.delete(path).status_code for path in paths] == [204] * 3


def test_a_plan_makes_no_job_and_one_larger_than_the_cluster_gives_both_sizes(jobs):
    before = jobs.api.get("/jobs", params={"limit": 1}).json()["items"]
    assert jobs.api.post("/plans", json=jobs.spec(workers=2)).json()["parallel"]["data"] == 2
    detail = problem(jobs.api.post("/plans", json=jobs.spec(workers=TOO_MANY)), 409)["detail"]
    assert "64" in detail and "8" in detail
    assert jobs.api.get("/jobs", params={"limit": 1}).json()["items"] == before


def test_the_doctor_finds_the_servers_own_cluster_sound(jobs):
    diagnosis = jobs.api.post("/doctor").json()
    assert diagnosis["ok"] and diagnosis["checks"]
