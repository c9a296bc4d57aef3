import io
import json
import re
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from skerry import Client, JobSpec, SpecError
from skerry.cli import main
from skerry.cli.kept import KeptRun
from tests.client.specs import never_starts, tiny


@pytest.fixture
def skerry(service, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("SKERRY_URL", service.url)
    monkeypatch.setenv("SKERRY_TOKEN", service.token)
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)

    def skerry(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(list(arguments))
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return SimpleNamespace(out=out, err=err)

    return skerry


def saved(spec):
    Path("job.json").write_text(json.dumps(spec))
    return "job.json"


def test_a_job_is_submitted_shown_paused_resumed_cancelled_and_removed(skerry, corpus):
    job_id = skerry("submit", saved(never_starts(corpus)), "--set", "optimizer.lr=3e-4").out.strip()
    assert json.loads(skerry("show", job_id, "--json").out)["spec"]["optimizer"]["lr"] == 3e-4
    assert json.loads(skerry("ls", "--state", "queued", "--json").out)[0]["id"] == job_id
    assert "queued" in skerry("download", job_id, status=1).err
    assert skerry("pause", job_id).out == f"{job_id} paused at step 0\n"
    assert skerry("resume", job_id, "--set", "data.seq_len=8", status=2).err.startswith("data.seq")
    resumed = json.loads(skerry("resume", job_id, "--set", "name=again", "--json").out)
    assert (resumed["state"], resumed["name"]) == ("queued", "again")
    assert skerry("cancel", job_id).out == f"{job_id} cancelled\n"
    skerry("watch", job_id, status=1)
    skerry("rm", job_id)
    assert job_id in skerry("show", job_id, status=2).err


def test_a_submit_with_the_same_key_finds_the_same_job(skerry, corpus):
    command = "submit", saved(never_starts(corpus)), "--idempotency-key", "first run"
    job_id = skerry(*command).out.strip()
    assert skerry(*command).out.strip() == job_id
    assert "another spec" in skerry(*command, "--set", "optimizer.lr=1", status=2).err
    skerry("cancel", job_id)


def test_rm_discards_a_kept_run_unless_it_is_being_run(skerry, failed, monkeypatch, tmp_path):
    monkeypatch.setenv("SKERRY_HOME", str(tmp_path / "home"))
    with KeptRun.new() as kept:
        kept.note(failed, tmp_path)
        assert "is being run" in skerry("rm", failed.id, status=2).err
    assert kept.home.exists()
    skerry("rm", failed.id)
    assert not kept.home.exists()


@pytest.mark.parametrize("command", ["show", "watch", "logs", "cancel", "pause", "download"])
def test_a_kept_run_is_not_sought_on_a_service(skerry, failed, monkeypatch, tmp_path, command):
    monkeypatch.setenv("SKERRY_HOME", str(tmp_path / "home"))
    with KeptRun.new() as kept:
        kept.note(failed, tmp_path)
        assert f"`skerry resume {failed.id}`" in skerry(command, failed.id, status=2).err


def test_show_gives_the_attempt_once_a_job_has_started_again(skerry, failed, monkeypatch):
    assert "Attempt" not in skerry("show", failed.id).out
    monkeypatch.setattr(Client, "job", lambda *_: failed.model_copy(update={"attempt": 3}))
    assert re.search(r"Attempt +3", skerry("show", failed.id).out)


def test_submit_watch_prints_an_event_a_line_and_exits_1_if_the_job_fails(skerry):
    Path("rows.jsonl").write_text("not JSON\n")
    result = skerry("submit", saved(tiny("rows.jsonl")), "--watch", "--json", status=1)
    *_, last = map(json.loads, result.out.splitlines())
    assert (last["type"], last["state"]) == ("end", "failed")
    assert "rows.jsonl, line 1" in result.err


def test_watch_prints_plain_lines_into_a_pipe(skerry, trained):
    lines = skerry("watch", trained.id).out.splitlines()
    steps = [line for line in lines if line.startswith("step ")]
    for line, step in zip(steps, trained.metrics(), strict=True):
        assert line.startswith(f"step {step.step}/4  loss {step.loss:.4f}  ")
    assert sum(line.startswith("held-out loss") for line in lines) == 2
    assert lines[-1] == "succeeded"


def test_watch_draws_a_live_view_on_a_terminal(skerry, trained, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    screen = skerry("watch", trained.id).out
    for part in (trained.name, "━━━", "step 4/4", f"{trained.metrics()[-1].loss:.4f}", "tokens/s"):
        assert part in screen


def test_a_name_is_never_taken_for_markup(skerry, trained):
    assert trained.name in skerry("ls").out
    assert trained.name in skerry("show", trained.id).out


def test_download_and_logs_work_after_the_job(skerry, trained):
    assert Path(skerry("download", trained.id).out.strip(), "config.json").is_file()
    Path("model").mkdir()
    Path("model", "model-00009-of-00009.safetensors").touch()  # an earlier model's
    files = json.loads(skerry("download", trained.id, "--output", "model", "--json").out)
    there = {str(file.relative_to("model")) for file in Path("model").rglob("*.*")}
    assert {file["path"] for file in files} == there
    trace = Path(skerry("download", trained.id, "traces", "--traces").out.strip())
    assert [*Path("traces").rglob("*.*")] == [trace] == [Path("traces/profile/step-2.json.gz")]
    lines = skerry("logs", trained.id, "--rank", "1").out.splitlines()
    assert lines == [f"[rank 1] {line.text}" for line in trained.logs(rank=1)] != []


def test_plan_shows_the_blocks_and_makes_no_job(skerry, client, corpus):
    spec = saved(tiny(corpus, parallel={"data": 2, "tensor": 2}, network={"gpus_per_block": 2}))
    before = len(client.jobs())
    assert "data 2 x tensor 2 on 4 CPU workers in 2 blocks" in skerry("plan", spec).out
    assert len(json.loads(skerry("plan", spec, "--json").out)["ranks"]) == 4
    assert len(client.jobs()) == before


def test_plan_for_a_described_cluster_is_the_same_here_and_on_the_server(
    skerry, corpus, monkeypatch, dead_url
):
    spec = saved(tiny(corpus, parallel={"data": 2, "pipeline": 2}))
    options = "--cluster", "2x2xH100", "--link", "1Gbit", "--rehearse"
    served = json.loads(skerry("plan", spec, *options, "--json", "--no-upload").out)
    assert "would run on CPUs" in skerry("plan", spec, "--rehearse", status=2).err
    assert "link: " in skerry("plan", spec, "--link", "fast", status=2).err
    monkeypatch.setenv("SKERRY_URL", dead_url)
    assert json.loads(skerry("plan", spec, *options, "--json").out) == served
    assert served["rehearsed_memory_bytes"] == pytest.approx(
        served["memory_per_rank_bytes"], rel=0.1
    )
    shown = skerry("plan", spec, *options).out
    assert "on 4 GPUs in 2 blocks, bf16" in shown and "Rehearsed" in shown and "MFU" in shown
    assert (
        "needs 4 GPUs, and the cluster has 2"
        in skerry("plan", spec, "--cluster", "2xL4", status=2).err
    )


def test_cluster_and_doctor_describe_a_sound_cluster(skerry):
    assert " of 8" in skerry("cluster").out
    assert json.loads(skerry("cluster", "--json").out)["cpus"] == 8
    assert "storage" in skerry("doctor").out


@pytest.mark.parametrize("command", ["run", "submit", "plan"])
def test_a_bad_spec_exits_2_with_every_fault_and_nothing_on_standard_output(skerry, command):
    spec = saved(tiny("corpus.txt", steps=0))
    result = skerry(command, spec, "--json", "--set", "mp.sync=1", status=2)
    assert [line.split(":")[0] for line in result.err.splitlines()] == ["train.steps", "mp.sync"]
    assert result.out == ""


def test_run_checks_its_paths_before_it_starts_anything(skerry, corpus):
    assert "there is nothing at" in skerry("run", saved(tiny("absent.txt")), status=2).err
    result = skerry("run", saved(tiny(corpus)), "--output", "job.json/model", status=2)
    assert result.err.startswith("--output: ")


def test_a_run_does_not_write_over_the_model_that_it_reads(skerry, corpus):
    Path("model").mkdir()
    options = "--set", "model.name=./model", "--output", "model/"
    result = skerry("run", saved(tiny(corpus)), *options, status=2)
    assert "--output: the job reads its model from" in result.err


def test_no_service_and_a_bad_address_exit_2(skerry, monkeypatch, dead_url):
    monkeypatch.setenv("SKERRY_URL", dead_url)
    assert "skerry serve" in skerry("ls", status=2).err
    monkeypatch.setenv("SKERRY_URL", dead_url.removeprefix("http://"))
    assert "http://HOST:PORT" in skerry("ls", status=2).err


def test_a_token_is_made_used_listed_and_revoked(skerry, service, corpus, monkeypatch):
    token = skerry("token", "create", "cli-user", "--max-priority", "4").out.strip()
    viewer = json.loads(skerry("token", "create", "cli-eye", "--viewer", "--json").out)
    assert viewer["viewer"] and "viewer" in skerry("token", "ls").out
    assert "not both" in skerry("token", "create", "x", "--viewer", "--admin", status=2).err
    assert token not in (listed := skerry("token", "ls").out) and "cli-user" in listed
    assert skerry("token", "create", "Two Words", status=2).err.startswith("name: expected")
    with monkeypatch.context() as as_user:
        as_user.setenv("SKERRY_TOKEN", token)
        job_id = skerry("submit", saved(never_starts(corpus))).out.strip()
        assert "Only an admin" in skerry("token", "revoke", "cli-user", status=2).err
        urgent = saved(never_starts(corpus)), "--set", "resources.priority=5"
        assert "limit of 4" in skerry("submit", *urgent, status=2).err
        as_user.setenv("SKERRY_TOKEN", viewer["token"])
        assert job_id in skerry("ls").out and "cli-user" in skerry("show", job_id).out
        assert "is a viewer" in skerry("logs", job_id, status=2).err
    assert "cli-user" in skerry("show", job_id).out
    skerry("cancel", job_id)
    assert skerry("token", "revoke", "cli-user").out == "cli-user revoked\n"
    monkeypatch.setenv("SKERRY_TOKEN", token)
    assert "refused the token" in skerry("ls", status=2).err


def test_a_name_prints_in_an_ascii_locale(skerry, client, corpus, monkeypatch):
    job = client.submit(never_starts(corpus, name="skär")).cancel()
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
    skerry("show", job.id, "--json")
    assert json.loads(out.buffer.getvalue())["name"] == "skär"


def test_resume_checks_a_kept_runs_output_and_blames_no_option(
    skerry, failed, monkeypatch, tmp_path
):
    monkeypatch.setenv("SKERRY_HOME", str(tmp_path / "home"))
    Path("model").touch()
    with KeptRun.new() as kept:
        kept.note(failed, Path("model"))
    refusal = skerry("resume", failed.id, status=2).err.splitlines()[-1]
    assert refusal.startswith(f"The model is to go to {tmp_path}/model, but")


def test_resume_of_a_kept_run_that_has_succeeded_needs_more_steps_to_change(
    skerry, client, trained, monkeypatch, tmp_path
):
    monkeypatch.setenv("SKERRY_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("skerry.cli.run.local_service", lambda *_: nullcontext(client))
    with KeptRun.new() as kept:
        kept.note(trained, Path("model"))
    assert "has succeeded" in skerry("resume", trained.id, "--set", "name=other", status=2).err
    skerry("resume", trained.id)
    assert Path("model/config.json").is_file() and not kept.home.exists()


def test_a_sweep_is_all_or_nothing_and_a_run_of_it_can_be_copied(skerry, corpus, client):
    Path("other.txt").write_text("Another tide.\n" * 200)
    command = "submit", saved(never_starts(corpus, name="tide", tags=["x"])), "--sweep"
    newest = [job.id for job in client.jobs(limit=1)]
    assert "(In the run lr=-1.)" in skerry(*command, "optimizer.lr=1,-1", status=2).err
    # Only the server can refuse this one.
    assert "on this machine" in skerry(*command, "data.train=other.txt,none.txt", status=2).err
    assert "--from JOB" in skerry("submit", status=2).err
    assert [job.id for job in client.jobs(limit=1)] == newest

    command += "data.train=other.txt", "--idempotency-key", "grid", "--sweep"
    said = skerry(*command, "optimizer.lr=1e-4,3e-4")
    ids, tag = said.out.split(), said.err.split()[-1]
    again = json.loads(skerry(*command, "optimizer.lr=1e-4,3e-4", "--json").out)
    assert [job["id"] for job in again] == ids
    assert "another spec" in skerry(*command, "optimizer.lr=1e-4,3e-4,1", status=2).err
    last, first = json.loads(skerry("ls", "--tag", tag, "--json").out)
    assert (first["name"], first["tags"]) == ("tide train=other.txt lr=0.0001", ["x", tag])
    assert last["id"] == ids[1] and last["spec"]["data"]["train"].startswith("upload://")

    Path("part.yaml").write_text("train: {seed: 7}")
    options = "--from", ids[1], "--set", "optimizer.eps=0.5", "--json"
    copy, spec = json.loads(skerry("submit", "part.yaml", *options).out), last["spec"]
    spec["train"]["seed"], spec["optimizer"]["eps"] = 7, 0.5
    assert copy["spec"] == spec | {"name": "tide", "tags": ["x"]}
    [swept] = client.sweep(None, {"train.seed": range(1, 2)}, from_job=ids[1])
    assert (swept.name, swept.spec["optimizer"]["lr"]) == ("tide seed=1", 3e-4)
    assert swept.tags[-1] != tag
    for job_id in (*ids, copy["id"], swept.id):
        skerry("cancel", job_id)
    assert "lr=0.0003" in skerry(*command, "optimizer.lr=1e-4,3e-4", "--watch", status=1).err


def test_the_sdk_takes_a_path_and_dotted_keys_and_a_spec_gives_the_servers_errors(
    skerry, corpus, client, service
):
    job = client.submit(Path(saved(never_starts(corpus)))).cancel()
    assert job.resume({"optimizer.lr": 0.5}).spec["optimizer"]["lr"] == 0.5
    with pytest.raises(SpecError, match=r"^optimizer\.lr: expected"):
        job.cancel().resume({"optimizer.lr": float("nan")})
    with pytest.raises(SpecError, match=r"^absent\.yaml: cannot read"):
        client.submit("absent.yaml")

    bad = tiny(corpus, optimizer={"beta": 1}, wandb_project="x") | {"train": {"steps": 0}}
    told = service.api.post("/jobs", json=bad).json()["errors"]
    for make in (lambda fields: JobSpec(**fields), JobSpec.model_validate):
        with pytest.raises(SpecError) as refusal:
            make(bad)
        assert [fault.model_dump() for fault in refusal.value.errors] == told and len(told) == 3


def test_an_artifact_is_served_in_parts(service, trained):
    path = f"/jobs/{trained.id}/artifacts/model.safetensors"
    whole, head = service.api.get(path).content, service.api.head(path)
    size = len(whole)
    assert (head.headers["content-length"], head.headers["accept-ranges"]) == (str(size), "bytes")

    def get(wanted, **headers):
        got = service.api.get(path, headers={"Range": wanted, **headers})
        return got.status_code, got.headers.get("content-range"), got.content

    assert get("bytes=8-99") == (206, f"bytes 8-99/{size}", whole[8:100])
    tail = 206, f"bytes {size - 5}-{size - 1}/{size}", whole[-5:]
    assert get("bytes=-5") == get(f"bytes={size - 5}-") == get(f"bytes={size - 5}-{2**70}") == tail
    assert get(f"bytes={size}-")[:2] == get("bytes=-0")[:2] == (416, f"bytes */{size}")
    for passed_over in (
        get("bytes=0-1,5-6"),
        get("bytes=9-1"),
        get("bytes=0-1", **{"If-Range": "x"}),
    ):
        assert passed_over == (200, None, whole)
