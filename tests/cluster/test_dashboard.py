"""A real job, as Ray's real dashboard and metrics endpoint show it."""

import json
import re
import shutil
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import httpx
import psutil
import pytest
import ray
from prometheus_client.parser import text_string_to_metric_families

from skerry.cli import main
from skerry_service.cluster import Cluster, ClusterError
from skerry_service.cluster.head_process import kill
from skerry_service.cluster.links import OVERRIDE, Links, overriding_url
from skerry_worker.node import ray_private
from tests.service.jobs import ENDLESS, Jobs
from tests.service.process import ServerProcess, alive, eventually, missing
from tests.spendable import Spendable

NAME = 'tide "pools" <b>'
FIGURES = r"step (\d+),? loss (\d+\.\d{4})"


@pytest.fixture(scope="module")
def jobs(service, tmp_path_factory):
    with Jobs(service, tmp_path_factory.mktemp("dashboard")) as jobs:
        yield jobs


@pytest.fixture(scope="module")
def dashboard(service, head):
    url = service.api.get("/cluster").json()["dashboard_url"]
    headers = {"Authorization": f"Bearer {head.token}"}
    with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as client:
        client.get("/api/version").raise_for_status()  # the first visitor waits, and is served
        yield client
    for child in psutil.Process(head.pid).children():  # or it polls beside all later tests
        if alive(child) and any(word.endswith("/dashboard.py") for word in child.cmdline()):
            kill([child, *child.children(recursive=True)])


@pytest.fixture(scope="module")
def running(jobs, dashboard):
    return Spendable(lambda: nullcontext(jobs.training(jobs.submit(ENDLESS, 2, name=NAME))))


@pytest.fixture
def job(running):
    return running.get()


@pytest.fixture
def skerry(service, monkeypatch, capsys):
    monkeypatch.setenv("SKERRY_URL", service.url)
    monkeypatch.setenv("SKERRY_TOKEN", service.token)
    monkeypatch.setenv("SKERRY_HOME", str(service.home))

    def skerry(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(list(arguments))
        assert stop.value.code == status
        return capsys.readouterr()

    return skerry


def living(dashboard, kind, job):
    """By what follows the job's title in their names."""
    rows = dashboard.get(f"/api/v0/{kind}?detail=1&limit=10000").json()["data"]["result"]["result"]
    title = f"{NAME} ({job['id']})"
    return {
        row["name"].removeprefix(title).strip(): row
        for row in rows
        if row["name"].startswith(title) and row["state"] not in ("DEAD", "REMOVED")
    }


def row_of(dashboard, job):
    return next(r for r in dashboard.get("/api/jobs/").json() if r["submission_id"] == job["id"])


def log(dashboard, **which):
    return dashboard.get("/api/v0/logs/file", params=which).text


def assert_live(jobs, job, read):
    """The text comes to name a later step than now, with that step's loss."""
    now = jobs.get(job["id"])["step"]

    def later():
        return [found for found in re.findall(FIGURES, read()) if int(found[0]) > now]

    step, loss = eventually(later)[-1]
    jobs.training(job["id"], int(step))
    assert f"{jobs.metrics(job['id'])[int(step) - 1]['loss']:.4f}" == loss


def test_the_group_the_supervisor_and_each_rank_bear_the_jobs_name(dashboard, job):
    actors = living(dashboard, "actors", job)
    assert actors.keys() == {"supervisor", "rank 0 since attempt 1", "rank 1 since attempt 1"}
    rank = actors["rank 1 since attempt 1"]
    assert rank["repr_name"] == f"{NAME} ({job['id']}) rank 1 block default"
    group = living(dashboard, "placement_groups", job)[""]
    assert rank["placement_group_id"] == group["placement_group_id"]


def test_step_and_loss_are_live_in_the_list_of_jobs_and_in_each_log(dashboard, jobs, job):
    row = row_of(dashboard, job)
    assert (row["metadata"]["job_name"], row["status"]) == (NAME, "RUNNING")
    rank = living(dashboard, "actors", job)["rank 1 since attempt 1"]["actor_id"]
    assert_live(jobs, job, lambda: log(dashboard, actor_id=rank, suffix="err"))
    page = {"node_id": row["driver_node_id"], "filename": f"job-driver-{job['id']}.log"}
    assert_live(jobs, job, lambda: log(dashboard, **page))
    assert_live(jobs, job, lambda: row_of(dashboard, job)["message"])


def test_loss_throughput_and_bytes_reach_the_nodes_metrics_endpoint(dashboard, jobs, job):
    targets = dashboard.get("/api/prometheus/sd").json()[0]["targets"]
    assert all(target.startswith("127.0.0.1:") for target in targets)

    def scrape():
        text = dashboard.get(f"http://{targets[0]}/metrics").raise_for_status().text
        ours = "\n".join(line for line in text.splitlines() if "ray_skerry_" in line)
        samples = [s for family in text_string_to_metric_families(ours) for s in family.samples]
        mine = {s.name: s for s in samples if s.labels["job_id"] == job["id"]}
        return "ray_skerry_loss" in mine and mine

    found = eventually(scrape)
    jobs.training(job["id"], number := int(found["ray_skerry_step"].value))
    step = jobs.metrics(job["id"])[number - 1]
    assert found["ray_skerry_loss"].labels["job_name"] == NAME
    assert found["ray_skerry_loss"].value == pytest.approx(step["loss"])
    assert found["ray_skerry_tokens_per_second"].value == pytest.approx(step["tokens_per_s"])
    sent = found["ray_skerry_sent_bytes_total"]
    assert sent.labels["network"] == "in_block"
    assert sent.value >= number * step["in_block_bytes"] * 0.9 > 0


def test_commands_give_the_link_and_only_the_servers_files_give_the_token(
    skerry, service, head, dashboard, jobs, job, monkeypatch, tmp_path
):
    link = f"{dashboard.base_url}/#/jobs/{job['id']}"
    assert jobs.get(job["id"])["dashboard_url"] == link
    assert f"Ray dashboard: {link}\n" in skerry("show", job["id"]).out
    told = skerry("dashboard", job["id"])
    assert told.out == f"{link}\n" and "skerry dashboard --token" in told.err
    assert skerry("dashboard").out == f"{dashboard.base_url}/#/jobs\n"
    assert skerry("dashboard", "--token").out == f"{head.token}\n"
    for path in ("/cluster", "/jobs"):
        assert head.token not in service.api.get(path).text
    assert dashboard.get("/api/jobs/", headers={"Authorization": ""}).status_code == 401
    monkeypatch.setenv("SKERRY_HOME", str(tmp_path))
    assert "RAY_AUTH_TOKEN" in skerry("dashboard", "--token", status=2).err


@pytest.mark.exhaustive
def test_a_browser_that_follows_the_link_and_signs_in_sees_the_job(head, jobs, job):
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium")):
        missing("Chromium is not installed: apt-get install chromium")
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    with sync_playwright() as playwright:
        arguments = ["--no-first-run", *(f"--disable-{name}" for name in quiet)]
        page = playwright.chromium.launch(executable_path=chromium, args=arguments).new_page()
        page.goto(jobs.get(job["id"])["dashboard_url"])
        page.get_by_placeholder("Enter your authentication token").fill(head.token)
        page.keyboard.press("Enter")
        expect(page.get_by_text(re.compile("attempt 1 running")).first).to_be_visible(
            timeout=60_000
        )
        page.get_by_role("link", name="Jobs").first.click()
        row = page.get_by_role("row").filter(has_text=job["id"])
        expect(row).to_contain_text(NAME, timeout=60_000)
        assert_live(jobs, job, row.inner_text)


def test_a_job_that_has_ended_keeps_its_page_and_nothing_else(dashboard, jobs, job, running):
    running.close()
    link = jobs.cancel(job["id"])["dashboard_url"]
    assert link.endswith(f"/#/jobs/{job['id']}")
    eventually(lambda: row_of(dashboard, job)["status"] == "STOPPED")
    row = row_of(dashboard, job)
    assert row["end_time"] and row["message"].startswith("cancelled, step ")  # the server's word
    eventually(lambda: not any(living(dashboard, k, job) for k in ("actors", "placement_groups")))
    done = jobs.finished(jobs.submit(3))
    eventually(lambda: row_of(dashboard, done)["status"] == "SUCCEEDED")
    assert row_of(dashboard, done)["message"].startswith("succeeded, step 3, loss ")


def add_job(job_id):
    def say():
        ray_private.link_as_job_log(job_id)
        print("said by a worker", file=sys.stderr, flush=True)

    ray.get(ray.remote(num_cpus=0)(say).remote())
    row = {"status": "STOPPED", "entrypoint": "trial", "start_time": time.time_ns() // 10**6}
    ray_private.job_rows().put(job_id, json.dumps(row))


def test_the_dashboard_finds_a_jobs_row_and_its_log(driver, dashboard, head):
    driver(add_job, "trial")
    assert dashboard.get("/api/jobs/trial").raise_for_status().json()["entrypoint"] == "trial"
    [log] = Path(head.temp).glob("session_latest/logs/job-driver-trial.log")
    assert "said by a worker" in log.read_text()


def test_the_published_dashboard_stays_the_heads_proxy_once_it_runs(driver, dashboard, head):
    assert dashboard.get("/api/version").raise_for_status().json()["ray_version"] == ray.__version__
    listening = [c.laddr for c in psutil.Process(head.pid).net_connections() if not c.raddr]
    assert driver(ray_private.dashboard_address) in {f"{ip}:{port}" for ip, port in listening}


@pytest.mark.exhaustive
def test_the_dashboard_listens_where_it_is_told_and_still_wants_the_token(tmp_path):
    server = ServerProcess(tmp_path)
    server.environment["SKERRY_DASHBOARD_HOST"] = "127.0.0.2"
    with server:
        url = server.api.get("/cluster").json()["dashboard_url"]
        assert url.startswith("http://127.0.0.2:")
        assert httpx.get(f"{url}/api/jobs/", timeout=120, trust_env=False).status_code == 401


def test_a_job_that_ray_has_not_placed_links_to_the_list_until_it_ends():
    assert Links("http://ray").to_job("a", finished=False) == "http://ray/#/jobs"
    assert Links("http://ray").to_job("a", finished=True) is None
    assert Links(None, {"a"}).to_job("a", finished=False) is None


@pytest.mark.parametrize(
    ("given", "url"),
    [
        ("ray.test:81", "http://ray.test:81"),
        ("https://x.test/ray/", "https://x.test/ray"),
        ("", None),
    ],
)
def test_a_proxys_address_is_taken_as_ray_takes_it(monkeypatch, given, url):
    monkeypatch.setenv(OVERRIDE, given)
    assert overriding_url() == url


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        *((OVERRIDE, url) for url in ("javascript://x", "http://a:b", "http://u:p@h", "http://[")),
        ("SKERRY_DASHBOARD_HOST", "everywhere"),
        ("SKERRY_DASHBOARD_PORT", "65536"),
        ("SKERRY_RAY_METRICS_PORT", "any"),
        ("SKERRY_DASHBOARD_PORT", "{taken}"),
    ],
)
def test_a_bad_setting_is_named_before_ray_starts(service, monkeypatch, tmp_path, setting, value):
    monkeypatch.setenv(setting, value.format(taken=httpx.URL(service.url).port))
    with pytest.raises(ClusterError, match=setting):
        Cluster.start(tmp_path, 1, str(tmp_path), tied=True)
