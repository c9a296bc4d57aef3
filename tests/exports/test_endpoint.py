"""`/metrics` of a real server."""

import httpx
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from skerry_service.exports.http_metrics import HttpMetrics, Measured
from tests.exports.scrapes import promtool, scrape_of
from tests.service.jobs import ENDLESS, Jobs, problem
from tests.service.process import ServerProcess, eventually


def test_a_scrape_needs_a_token_and_passes_promtool(service):
    problem(httpx.get(f"{service.url}/metrics", trust_env=False), 401)
    seen = scrape_of(service)
    promtool("check", "metrics", text=seen.text)
    assert all(sample.name.startswith("skerry_") for sample in seen.samples)
    assert not any(sample.labels.keys() & {"job", "instance"} for sample in seen.samples)


def test_requests_count_by_template_and_nothing_made_up_makes_a_series(service):
    def ask(word):
        service.api.get(f"/jobs/{word}/artifacts/a/{word}")
        service.api.get(f"/{word}")
        service.api.get(f"{service.url}/{word}")
        service.api.get(f"{service.url}/static/{word}")
        service.api.request(word, "/jobs")
        return scrape_of(service)

    before, after = ask("PURGE"), ask("UNLOCK")
    route = {"method": "GET", "route": "/v1/jobs/{job_id}/artifacts/{path}"}
    counts = [seen("http_requests_total", **route, status="404") for seen in (before, after)]
    assert counts[1] == counts[0] + 1
    assert after("http_request_duration_seconds_count", **route) >= 2
    assert "PURGE" not in after.text and "UNLOCK" not in after.text


def test_a_request_that_fails_in_the_server_counts_as_a_500():
    app, metrics = FastAPI(), HttpMetrics()
    app.add_middleware(Measured, metrics=metrics)
    app.get("/broken")(lambda: 1 / 0)
    errors = metrics.collect()[1].samples[0]
    assert (errors.name, errors.value) == ("skerry_http_server_errors_total", 0)
    assert TestClient(app).get("/missing").status_code == 404
    assert TestClient(app, raise_server_exceptions=False).get("/broken").status_code == 500
    requests, errors, _ = metrics.collect()
    totals = [each for each in requests.samples if each.name.endswith("_total")]
    counts = {(each.labels["route"], each.labels["status"]): each.value for each in totals}
    assert counts == {("other", "404"): 1, ("/broken", "500"): 1}
    assert errors.samples[0].value == 1


@pytest.mark.exhaustive
def test_a_scrape_outlasts_a_killed_server_and_a_frozen_ray(tmp_path):
    with ServerProcess(tmp_path / "home", "--data-root", tmp_path) as server:
        jobs = Jobs(server, tmp_path)
        job_id = jobs.submit(ENDLESS, checkpoint={"every": 50})
        pid = jobs.training(job_id, 60)["workers"][0]["pid"]
        next(process for process in server.descendants() if process.pid == pid).kill()
        eventually(lambda: scrape_of(server)("job_recoveries_total") == 1)
        jobs.until(job_id, lambda job: job["state"] == "running")
        before = scrape_of(server)

        server.stop(9)
        server.start()
        after = scrape_of(server)
        for name in ("job_recoveries_total", "job_state_since_timestamp_seconds", "devices_free"):
            assert after(name) == before(name) is not None
        assert after("job_step") >= before("job_step")

        [gcs] = [process for process in server.descendants() if process.name() == "gcs_server"]
        gcs.suspend()
        try:
            frozen = scrape_of(server)
        finally:
            gcs.resume()
        assert (frozen("ray_up"), frozen("job_recoveries_total")) == (0, 1)
        eventually(lambda: scrape_of(server)("ray_up") == 1)
        jobs.cancel(job_id)
