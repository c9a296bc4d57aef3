"""The files in deploy/, with a real Prometheus. Grafana's queries run, but Grafana does not."""

import json
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from tests.exports.scrapes import DEPLOY, program, promtool, scrape_of
from tests.service.jobs import ENDLESS
from tests.service.process import eventually

CASES = Path(__file__).with_name("alert_cases.yml")
MANUAL = DEPLOY.parent / "docs" / "monitoring.md"
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/skerry.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
GROUPS = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]
RULES = [rule for group in GROUPS for rule in group["rules"]]


@pytest.fixture
def prometheus(service, tmp_path):
    """Its API. The config is the shipped one, with this server's address and a quicker pace."""
    folder = shutil.copytree(DEPLOY / "prometheus", tmp_path / "prometheus")
    config = folder / "prometheus.yml"
    text = re.sub(r"\b1[05]s\b", "1s", config.read_text())
    text = text.replace("skerry:8470", service.url.removeprefix("http://"))
    made = service.api.post("/tokens", json={"name": "prometheus", "viewer": True})
    (token := config.with_name("token")).write_text(made.raise_for_status().json()["token"])
    config.write_text(text.replace("/run/secrets/skerry_token", str(token)))
    promtool("check", "config", config)
    command = [program("prometheus"), f"--config.file={config}", "--web.listen-address=127.0.0.1:0"]
    command += ["--storage.tsdb.path=data"]  # Debian's default is the system's own folder
    with (folder / "log").open("w") as log:
        process = psutil.Popen(command, cwd=folder, stdout=log, stderr=subprocess.STDOUT)

    def port():
        assert process.poll() is None, (folder / "log").read_text()
        listening = (each for each in process.net_connections() if each.status == "LISTEN")
        return next((each.laddr.port for each in listening), None)

    try:
        url = f"http://127.0.0.1:{eventually(port)}"
        with httpx.Client(base_url=f"{url}/api/v1", timeout=60, trust_env=False) as api:
            eventually(lambda: api.get(f"{url}/-/ready").is_success)
            yield api
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait(60)


def test_prometheus_scrapes_a_running_job_and_answers_every_query(service, jobs, prometheus):
    def query(expression):
        expression = expression.replace("$job_id", job_id).replace("$__rate_interval", "1m")
        answer = prometheus.get("/query", params={"query": expression}).json()
        assert answer["status"] == "success", (expression, answer)
        return answer["data"]["result"]

    def value(expression):
        return float(eventually(lambda: query(expression))[0]["value"][1])

    broken = jobs.corpus.with_name("broken.jsonl")
    broken.write_text('{"text": \n')
    failed = jobs.submit(data={"train": str(broken), "seq_len": 16})
    data = {"train": str(jobs.corpus), "eval": 0.1, "seq_len": 16}
    job_id = jobs.submit(ENDLESS, data=data, checkpoint={"every": 20})

    mine = '{job_id="$job_id"}'
    assert value(f"skerry_job_last_checkpoint_step{mine}") % 20 == 0
    assert value(f"increase(skerry_job_step{mine}[1m]) > 0") > 0
    both = query('{__name__=~"skerry_job_(loss|step)", job_id="$job_id"}')
    seen = {each["metric"]["__name__"]: each["value"][1] for each in both}
    page = {"cursor": int(seen["skerry_job_step"]) - 1, "limit": 1}
    [step] = jobs.api.get(f"/jobs/{job_id}/metrics", params=page).json()["items"]
    assert float(seen["skerry_job_loss"]) == step["loss"]
    assert value("sum(skerry_devices - skerry_devices_free)") >= 1
    assert value(f'ALERTS{{alertname="SkerryJobFailed", job_id="{failed}"}}') == 1
    assert not query(f"ALERTS{mine}")

    for target in TARGETS:
        if not re.search("mfu|objective", target["expr"]):  # only on GPUs, and for mixtures
            series = eventually(lambda target=target: query(target["expr"]))
            legend = re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))
            assert set(legend) <= series[0]["metric"].keys(), target
    groups = prometheus.get("/rules").json()["data"]["groups"]
    assert [rule["health"] for group in groups for rule in group["rules"]] == ["ok"] * len(RULES)
    named = set(re.findall(r"skerry_\w+", json.dumps([DASHBOARD, RULES])))
    stored = set(prometheus.get("/label/__name__/values").json()["data"])
    assert named - stored == {"skerry_job_mfu_ratio", "skerry_job_objective"}
    assert "# TYPE skerry_job_mfu_ratio " in scrape_of(service).text


def test_each_alert_fires_when_it_should_and_not_before():
    promtool("test", "rules", CASES)
    assert all(rule["alert"] in CASES.read_text() for rule in RULES)


def test_grafanas_files_agree_with_each_other_and_with_prometheus():
    def read(name):
        return yaml.safe_load((DEPLOY / name).read_text())

    [source] = read("grafana/provisioning/datasources/prometheus.yml")["datasources"]
    interval = read("prometheus/prometheus.yml")["global"]["scrape_interval"]
    assert source["jsonData"]["timeInterval"] == interval
    variables = {variable["name"] for variable in DASHBOARD["templating"]["list"]}
    assert set(re.findall(r"\${?([a-z]\w+)", json.dumps(DASHBOARD))) == variables
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(DASHBOARD["panels"])
    cells = [
        (x, y)
        for box in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for x in range(box["x"], box["x"] + box["w"])
        for y in range(box["y"], box["y"] + box["h"])
    ]
    assert sorted(cells) == [(x, y) for x in range(24) for y in range(len(cells) // 24)]


def test_the_manual_lists_every_metric_and_alert(service):
    listed = set(re.findall(r"`(\w+)`", MANUAL.read_text()))
    metrics = set(re.findall(r"^# TYPE (\w+)", scrape_of(service).text, re.MULTILINE))
    own = {name for name in metrics if not name.startswith("skerry_process_")}
    assert own | {rule["alert"] for rule in RULES} <= listed
