"""A real job's metrics through the routes, both clients and the command line."""

import asyncio
import csv
import io
import json
from pathlib import Path

import httpx
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from skerry import AsyncClient, Client, UnreachableError
from tests.client.proxy import Proxy
from tests.client.test_commands import skerry  # noqa: F401
from tests.service.jobs import problem

# ruff: noqa: F811


@pytest.mark.parametrize("ending", ["csv", "tfevents"])
def test_an_export_is_an_attachment_and_needs_a_token_and_a_job(service, job, ending):
    response = service.api.get(f"/jobs/{job.id}/metrics.{ending}").raise_for_status()
    assert response.headers["Content-Disposition"].startswith("attachment")
    assert ending in response.headers["Content-Disposition"]
    problem(httpx.get(response.url, trust_env=False), 401)
    problem(service.api.get(f"/jobs/job-%00/metrics.{ending}"), 404)


def test_the_files_hold_what_the_job_reported(job, skerry):
    written = skerry("metrics", job.id, "--csv", "new/run.csv", "--tensorboard", "tb", "--json")
    assert json.loads(written.out) == ["new/run.csv", f"tb/events.out.tfevents.{job.id}"]
    skerry("metrics", job.id, "--tensorboard", "tb")  # takes the first one's place
    steps, evals = job.metrics(), [event for event in job.events() if event.type == "eval"]

    text = Path("new/run.csv").read_text()
    assert skerry("metrics", job.id, "--csv", "-").out == text
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [float(row["loss"]) for row in rows[1:]] == [step.loss for step in steps]
    held_out = [(int(row["step"]), float(row["eval_loss"])) for row in rows if row["eval_loss"]]
    assert held_out == [(each.step, each.loss) for each in evals]

    scalars = EventAccumulator("tb").Reload().Scalars
    for tag, events in ("train/loss", steps), ("eval/loss", evals):
        assert [(each.wall_time, each.step, each.value) for each in scalars(tag)] == [
            (each.time.timestamp(), each.step, pytest.approx(each.loss)) for each in events
        ]


def test_with_no_option_the_command_shows_steps_from_across_the_run(job, skerry):
    shown = skerry("metrics", job.id)
    head, *lines = (line.split() for line in shown.out.splitlines())
    assert head[:3] == ["Step", "Loss", "Held-out"] and "MFU" not in head
    assert [int(line[0]) for line in lines] == sorted([1, 25, *range(0, 46, 3)])
    assert lines[-1][1] == f"{job.metrics()[-1].loss:.4f}"
    assert "all 45 steps" in shown.err
    steps = json.loads(skerry("metrics", job.id, "--json").out)
    assert [step["step"] for step in steps] == list(range(1, 46))


def test_the_command_says_what_is_wrong(job, jobs, skerry):
    Path("file").write_text("mine")
    assert "is a folder" in skerry("metrics", job.id, "--csv", ".", status=2).err
    assert "file is a file" in skerry("metrics", job.id, "--tensorboard", "file", status=2).err
    unwritable = skerry("metrics", job.id, "--csv", "/proc/run.csv", status=2).err
    assert unwritable.startswith("/proc/run.csv: ")
    assert "name a file" in skerry("metrics", job.id, "--csv", "-", "--json", status=2).err
    assert "no job" in skerry("metrics", "job-0", "--csv", "file", status=2).err
    assert Path("file").read_text() == "mine"
    too_large = jobs.submit(workers=64, train={"steps": 1, "global_batch_size": 64})
    assert "has done no step" in skerry("metrics", too_large).err


def test_the_async_client_writes_the_same_files_and_through_a_link(service, job, tmp_path):
    (tmp_path / "link.csv").symlink_to("real.csv")

    async def download():
        async with AsyncClient(service.url, service.token) as client:
            same = await client.job(job.id)
            await same.download_csv(tmp_path / "link.csv")
            return await same.download_tensorboard(tmp_path / "a")

    events = asyncio.run(download())
    assert events.read_bytes() == job.download_tensorboard(tmp_path / "b").read_bytes()
    assert (tmp_path / "real.csv").read_text() == job.download_csv(tmp_path / "b.csv").read_text()


def test_an_export_that_is_cut_short_leaves_the_earlier_file(service, job, tmp_path):
    (file := tmp_path / "run.csv").write_text("earlier")
    with Proxy(service.url) as proxy, Client(proxy.url, service.token) as client:
        proxy.cut = lambda request: 1000 if request.path.endswith(".csv") else None
        with pytest.raises(UnreachableError):
            client.job(job.id).download_csv(file)
        assert (list(tmp_path.iterdir()), file.read_text()) == ([file], "earlier")
        proxy.cut = lambda request: None
        assert len(client.job(job.id).download_csv(file).read_text().splitlines()) == 47
