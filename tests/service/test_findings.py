"""Named losses, samples and changes, from a job's events to each place that shows them."""

import csv
import json
from pathlib import Path

import pytest

from skerry import Client, JobError, JobSpec
from skerry.cli import main
from skerry.job import JobState
from skerry.sdk import downloads
from tests.service.records import RUNNING, step
from tests.web.stage import staged

UNRULY = 'Secret"\x1b]0;title\x07\x9b2J\r\u202e\nsucceeded'


def evaluation(number, loss):
    return {"type": "eval", "step": number, "loss": loss, "sources": {"code": loss + 1}}


def sample(number, text):
    return {"type": "sample", "step": number, "prompt": 'Say "text":', "text": text}


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    """Its `job` went back from step 3 to 1 at a resume, and has passed step 3 again."""
    with staged(tmp_path_factory.mktemp("findings")) as stage:
        job = stage.job = stage.run()
        stage.tell(job, evaluation(0, 5.0), sample(0, "first"), step(1), evaluation(1, 4.0))
        stage.tell(
            job, sample(1, UNRULY), step(2), step(3), evaluation(3, 3.0), sample(3, "undone")
        )
        stage.stop(job, JobState.SUCCEEDED)
        spec = JobSpec.parse(stage.store.get(job).spec)
        spec.optimizer.lr = 0.5
        stage.store.resume(job, spec, "Again.")
        stage.place(job)
        stage.tell(job, RUNNING | {"from_step": 1}, step(2), step(3), step(4))
        stage.stop(job, JobState.PAUSED)
        yield stage


@pytest.fixture
def skerry(stage, monkeypatch, capsys):
    monkeypatch.setenv("SKERRY_URL", stage.url)
    monkeypatch.setenv("SKERRY_TOKEN", stage.token)
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def skerry(command, *options):
        with pytest.raises(SystemExit) as stop:
            main([command, stage.job, *options])
        assert not stop.value.code
        return capsys.readouterr().out

    return skerry


def test_each_named_loss_is_wherever_the_overall_one_is_and_none_that_was_undone(stage, skerry):
    job = Client().job(stage.job)
    assert [(each.step, each.sources) for each in job.evaluations()] == [
        (0, {"code": 6}),
        (1, {"code": 5}),
    ]
    [summary] = stage.api.get(f"/summaries?search={job.id}").json()["items"]
    assert (summary["eval_loss"], summary["eval_sources"]) == (4, {"code": 5})
    series = stage.api.get(f"/jobs/{job.id}/series").json()
    assert series["evals"]["columns"]["sources.code"]["mean"] == [6, 5]
    assert series["landmarks"]["eval_sources.code"]["lowest"] == {"step": 1, "value": 5}
    rows = csv.DictReader(skerry("metrics", "--csv", "-").splitlines())
    assert [row["eval_loss_code"] for row in rows] == ["6.0", "5.0", "", "", ""]
    assert b"eval/loss_code" in stage.api.get(f"/jobs/{job.id}/metrics.tfevents").content
    head, first, *_ = map(str.split, skerry("metrics").splitlines())
    assert (head[2:4], first) == (["Held-out", "code"], ["0", "5.0000", "6.0000"])
    assert "held-out loss 4.0000 at step 1 (code 5.0000)" in skerry("watch")


def test_samples_are_listed_and_no_terminal_obeys_them(skerry):
    listed = json.loads(skerry("samples", "--json"))
    assert [(each["step"], each["text"]) for each in listed] == [(0, "first"), (1, UNRULY)]
    shown = skerry("samples", "--step", "1")
    assert shown.splitlines() == [
        "sample at step 1",
        '  > Say "text":',
        r'  | Secret"\x1b]0;title\x07\x9b2J\r\u202e',
        "  | succeeded",
    ]
    assert shown in skerry("watch")


def test_a_viewer_is_not_shown_what_a_private_jobs_model_wrote(stage):
    viewer = Client(stage.url, stage.token).create_token("eye", viewer=True).token
    events = Client(stage.url, viewer).job(stage.job).events()
    texts = [event.text for event in events if event.type == "sample"]
    assert texts == ["A sample may quote data, so a viewer is not shown it."] * 3
    headers = {"Authorization": f"Bearer {viewer}"}
    assert stage.api.get(f"/jobs/{stage.job}/samples", headers=headers).status_code == 403


def test_a_resumes_changes_and_the_model_that_stays_are_shown(stage, skerry):
    change = "optimizer.lr from 0.0001 to 0.5"
    assert f"changed after step 3: {change}" in skerry("watch")
    assert f"changed after step 3: {change}" in (shown := skerry("show")) and "of step 3" in shown
    milestones = stage.api.get(f"/jobs/{stage.job}/overview").json()["milestones"]
    assert [each["text"] for each in milestones if each["type"] == "change"] == [change]


def test_a_download_never_mixes_a_jobs_earlier_model_with_its_next(stage, monkeypatch, tmp_path):
    job_id, names = stage.run(), ["model-1.safetensors", "model-2.safetensors"]
    for folder, content in ("model", "old"), ("model-2", "new"):
        (path := Path(stage.storage.uri, "jobs", job_id, folder)).mkdir(parents=True)
        for name in names:
            (path / name).write_text(content)
    stage.tell(job_id, step(1))
    stage.stop(job_id, JobState.SUCCEEDED)
    stage.resume(job_id)
    stage.tell(stage.start(job_id), step(2))
    job, fetch = Client(stage.url, stage.token).job(job_id), downloads.download_into
    assert (job.download(tmp_path) / names[1]).read_text() == "old"

    async def succeeding(*arguments):
        await fetch(*arguments)
        stage.stop(job_id, JobState.SUCCEEDED)

    monkeypatch.setattr(downloads, "download_into", succeeding)
    with pytest.raises(JobError, match="newer model meanwhile"):
        job.download(tmp_path)
    assert [(tmp_path / name).read_text() for name in names] == ["old", "old"]
    assert (job.download(tmp_path) / names[0]).read_text() == "new"
