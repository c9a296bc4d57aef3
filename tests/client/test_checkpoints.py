"""Any checkpoint is a model: to list, to download, and to start from."""

import json
import re
from pathlib import Path

import pytest

from skerry import Client, JobError, SpecError
from tests.client.specs import never_starts, tiny
from tests.client.test_commands import saved, skerry  # noqa: F401
from tests.service.jobs import ENDLESS
from tests.service.process import eventually


@pytest.fixture
def stranger(service, client):
    with Client(service.url, client.create_token("stranger-to-models").token) as stranger:
        yield stranger
    client.revoke_token("stranger-to-models")


def starting_from(name, corpus, **sections):
    """Its held-out loss at step 0 tells which weights it got."""
    spec = tiny(corpus, 1, **sections) | {"model": {"name": name}}
    spec["data"]["eval"] = corpus
    return spec


def held_out(job):
    assert job.wait(timeout=240).state == "succeeded", job.reason
    return {event.step: event.loss for event in job.events() if event.type == "eval"}


def refusal(call, *arguments, **options):
    with pytest.raises(SpecError) as refused:
        call(*arguments, **options)
    return str(refused.value)


def test_a_running_jobs_step_outlives_its_pruning_and_its_removal(
    service, client, stranger, corpus, tmp_path
):
    spec = tiny(corpus, ENDLESS, checkpoint={"every": 1, "keep": 1}, visibility="shared")
    spec["data"]["eval"], spec["train"]["eval_every"] = corpus, 1
    source, children = client.submit(spec), []
    try:
        assert any(event.type == "checkpoint" for event in source.events()), source.reason
        name = f"job://{source.id}"
        assert "no final model" in refusal(stranger.plan, starting_from(name, corpus))
        waiting = starting_from(f"{name}@latest", corpus, resources={"workers": 64})
        children = stranger.sweep(waiting | {"train": {"steps": 1}}, {"optimizer.lr": [0, 1e-4]})
        [pinned] = {(c.spec["model"]["name"], c.spec["model"]["revision"]) for c in children}
        step = int(re.fullmatch(rf"{name}@(\d+)", pinned[0])[1])
        assert pinned[1] == "attempt-1"
        eventually(lambda: min((each.step for each in source.checkpoints()), default=0) > step)
        model = stranger.job(source.id).download(tmp_path / "model", step)
        assert {"config.json", "model.safetensors"} <= {file.name for file in model.iterdir()}
        unnamed = source.convert("latest")
        source.cancel()
        loss = next(e.loss for e in source.events() if e.type == "eval" and e.step == step)

        source.delete()
        copies = service.storage / "models" / source.id
        assert [each.name for each in copies.iterdir()] == [f"step-{step}-attempt-1-model"]
        assert unnamed.step > step
        child = children[0].pause().resume({"resources.workers": 1})
        assert held_out(child)[0] == pytest.approx(loss, rel=1e-5)
        children.append(stranger.submit({"resources.workers": 64}, from_job=children[1].id))
        assert children[-1].spec["model"] == child.spec["model"]
    finally:
        for job in client.jobs(owner="stranger-to-models") + client.jobs("running"):
            if job.id in (source.id, *(child.id for child in children)) and not job.finished_at:
                job.cancel()
    for child in children:
        assert copies.exists()
        child.delete()
    assert not copies.exists()


def test_the_commands_list_download_and_start_from_the_best_step(
    skerry,  # noqa: F811
    service,
    client,
    corpus,
    tmp_path,
):
    (other := tmp_path / "other.txt").write_text("Die Flut kommt zweimal am Tag, und geht.\n" * 9)
    spec = tiny(corpus, 12, lora={"merge": False}, optimizer={"lr": 0.1})
    spec["data"]["eval"], spec["train"]["eval_every"] = str(other), 1
    source = client.submit(spec | {"checkpoint": {"keep": 1, "keep_best": True}})
    losses = held_out(source)
    best = min(losses, key=losses.get)
    assert 0 < best < 12, losses
    listed = json.loads(skerry("checkpoints", source.id, "--json").out)
    assert [(each["step"], each["eval_loss"], each["best"]) for each in listed] == [
        (best, losses[best], True),
        (12, losses[12], False),
    ]
    [folder] = service.storage.glob(f"jobs/{source.id}/checkpoints/*12")
    assert listed[1]["bytes"] == sum(file.stat().st_size for file in folder.iterdir())
    assert re.search(rf"^{best} .* best", skerry("checkpoints", source.id).out, re.MULTILINE)

    assert f"step {best}." in skerry("download", source.id, "best", "--step", "best").err
    assert Path("best/adapter_config.json").exists() and not Path("best/config.json").exists()
    assert f"steps: {best}, 12." in skerry("download", source.id, "--step", "99", status=1).err
    assert "--step" in skerry("download", source.id, "--step", "../1", status=2).err

    # An adapter alone is merged for a job that starts from it, or goes on as its lora.adapter.
    merged = starting_from(f"job://{source.id}@best", corpus)
    on_its_base = merged | {
        "model": {"name": "best/base"},
        "lora": {"adapter": f"job://{source.id}"},
    }
    for spec, step in (merged, best), (on_its_base, 12):
        spec["data"]["eval"] = str(other)
        assert held_out(client.submit(spec))[0] == pytest.approx(losses[step], rel=1e-5)
    assert "The tide" in skerry("data", saved(merged)).out
    assert json.loads(skerry("plan", saved(merged), "--cluster", "1xH100", "--json").out)["ranks"]
    assert "job:// is on a server" in skerry("run", saved(merged), status=2).err


def test_a_final_model_is_taken_as_it_is_by_those_who_may(
    service, client, stranger, trained, corpus, tmp_path
):
    name = f"job://{trained.id}"
    child = client.submit(never_starts(corpus) | {"model": {"name": name, "tokenizer": name}})
    child.cancel()
    assert [child.spec["model"][key] for key in ("name", "revision", "tokenizer")] == [
        f"{name}@4",
        "final",
        f"{name}@4",
    ]
    model = trained.convert("latest")
    assert model.files == [each for each in trained.artifacts() if not each.is_trace]
    url = f"/jobs/{trained.id}/models/{model.id}"
    part = service.api.get(f"{url}/config.json", headers={"Range": "bytes=2-9"})
    assert (
        part.content == service.api.get(f"/jobs/{trained.id}/artifacts/config.json").content[2:10]
    )
    assert service.api.get(f"{url}/.order").status_code == 404
    with pytest.raises(JobError, match="no model of step 3"):
        trained.download(tmp_path, 3)

    absent = "job-0000000000"
    for call in (stranger.submit, stranger.plan, stranger.preview):
        told, unknown = (
            refusal(call, tiny(corpus) | {"model": {"name": f"job://{job}@4", "revision": "final"}})
            for job in (trained.id, absent)
        )
        assert told.replace(trained.id, absent) == unknown
    for sections, expected in [
        ({"model": {"name": f"{name}@first"}}, "model.name: .* add @best, @latest or a step"),
        ({"model": {"name": f"{name}@4", "revision": "../x"}}, "model.revision"),
        ({"model": {"name": f"{name}@4", "revision": "main"}}, "no model of step 4"),
        ({"lora": {"adapter": name}}, "lora.adapter: .* trains no adapter"),
        ({"checkpoint": {"keep_best": True}}, "checkpoint.keep_best: .* Set data.eval"),
    ]:
        assert re.search(expected, refusal(client.plan, tiny(corpus) | sections))
    child.delete()


@pytest.mark.exhaustive
def test_the_best_step_follows_a_resume_with_other_held_out_data_into_dpo(client, corpus, tmp_path):
    (other := tmp_path / "other.txt").write_text("0123456789" * 30)
    spec = tiny(corpus, 4, optimizer={"lr": 0.01}, checkpoint={"keep": 1, "keep_best": True})
    spec["data"]["eval"], spec["train"]["eval_every"] = corpus, 1
    source = client.submit(spec)
    before = held_out(source)
    assert [(each.step, each.best) for each in source.checkpoints()] == [(4, True)]

    after = held_out(source.resume({"data.eval": str(other), "train.steps": 12}))
    [best] = (each for each in source.checkpoints() if each.best)
    # Step 4 is evaluated anew, though its event stays that of the first data.
    assert best.step == 4
    assert before[4] < best.eval_loss < min(after[step] for step in range(5, 13))
    assert source.convert(4).files and source.convert("latest").id == "step-12-final-2-model"

    pair = {"prompt": "The tide", "chosen": " leaves", "rejected": " stays"}
    (pairs := tmp_path / "pairs.jsonl").write_text(f"{json.dumps(pair)}\n" * 8)
    spec = tiny(str(pairs), 2, objective="dpo", lora={}, checkpoint={"every": 1})
    tuned = client.submit(spec | {"model": {"name": f"job://{source.id}@best"}})
    assert tuned.wait(timeout=240).state == "succeeded", tuned.reason
    source.delete()
    assert (tuned.download(tmp_path / "first", 1) / "adapter/adapter_config.json").exists()
