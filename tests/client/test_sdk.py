import asyncio
import json

import pytest

import skerry
from skerry import AsyncClient, Client, JobSpec
from tests.client.specs import never_starts, tiny


def test_a_finished_job_gives_its_events_metrics_and_model(client, trained, tmp_path):
    job = client.job(trained.id)
    *stored, end = job.events()
    assert [event.seq for event in stored] == list(range(1, len(stored) + 1))
    assert (end.type, end["type"], end["state"]) == ("end", "end", "succeeded")
    assert list(job.events(after=stored[-2].seq))[:-1] == stored[-1:]
    assert job.metrics() == [event for event in stored if "grad_norm" in event]
    assert [step.step for step in job.metrics()] == [1, 2, 3, 4]
    assert (job.step, job.plan.parallel.data) == (4, 2)

    folder = job.download(tmp_path / "new" / "model")
    sizes = {str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*.*")}
    assert sizes == {artifact.path: artifact.size for artifact in job.artifacts()}
    assert json.loads((folder / "config.json").read_text())["hidden_size"] == 32


def test_lists_are_read_to_their_last_page(trained, proxied, proxy):
    job = proxied.job(trained.id)
    proxy.page_size = 1
    assert (job.metrics(), job.artifacts()) == (trained.metrics(), trained.artifacts())
    assert job.logs(rank=1) == trained.logs(rank=1)
    assert len(proxy.seen("GET", "/metrics")) == 4


def test_a_job_can_be_waited_for_listed_cancelled_and_deleted(client, corpus):
    job = client.submit(never_starts(corpus))
    with pytest.raises(TimeoutError, match=r"is queued.*64"):
        job.wait(timeout=0)
    assert [each.id for each in client.jobs("queued", limit=1)] == [job.id]
    assert job.cancel().wait(timeout=60).state == "cancelled"
    job.delete()
    with pytest.raises(skerry.NotFoundError, match=job.id):
        job.refresh()


def test_the_end_of_events_updates_the_job(client, corpus):
    job = client.submit(never_starts(corpus))
    for event in job.events():
        if event.seq == 1:
            client.job(job.id).cancel()
    assert job.state == "cancelled"


def test_the_async_client_follows_one_job_while_it_acts_on_it(service, trained, tmp_path):
    (tmp_path / "own.txt").write_text("sent by the asynchronous client")

    async def follow(job):
        return [event async for event in job.events()]

    async def main():
        async with AsyncClient(service.url, service.token) as client:
            job = await client.submit(never_starts(tmp_path / "own.txt"))
            events, _, _ = await asyncio.gather(follow(job), job.wait(timeout=60), job.cancel())
            assert (events[-1].type, job.state) == ("end", "cancelled")
            await (await client.job(trained.id)).download(tmp_path / "model")

    asyncio.run(main())
    assert (tmp_path / "model" / "config.json").is_file()


def test_the_blocking_client_works_inside_an_event_loop(client, trained):
    async def notebook_cell():
        return list(client.job(trained.id).events())

    assert asyncio.run(notebook_cell())[-1].type == "end"


def test_only_the_fields_that_were_set_are_sent(proxied, proxy, corpus):
    spec = JobSpec.parse(never_starts(corpus))
    spec.optimizer.lr = 0.5
    proxied.submit(spec, upload=False).cancel()
    sent = json.loads(proxy.seen("POST", "/jobs")[0].body)
    assert sent == never_starts(corpus, optimizer={"lr": 0.5})


def test_downloading_a_failed_job_says_why(failed, tmp_path):
    with pytest.raises(skerry.JobError, match=r"failed.*rows\.jsonl, line 2"):
        failed.download(tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_what_only_the_service_can_refuse_is_a_spec_error_too(client, corpus):
    with pytest.raises(skerry.SpecError) as refusal:
        client.submit(tiny(corpus, parallel={"tensor": 8}))
    assert [fault.field for fault in refusal.value.errors] == ["parallel.tensor"]


def test_a_bad_spec_is_refused_without_a_service(dead_url):
    with pytest.raises(skerry.SpecError, match=r"train\.steps"):
        Client(dead_url, "token").submit(tiny("corpus.txt", steps=0))


def test_no_service_is_told_with_the_way_out(dead_url):
    with pytest.raises(skerry.UnreachableError, match=f"{dead_url}.*skerry serve"):
        Client(dead_url, "token").jobs()


def test_the_token_comes_from_the_environment_or_else_the_home(service, monkeypatch, tmp_path):
    monkeypatch.setenv("SKERRY_URL", service.url)
    monkeypatch.setenv("SKERRY_HOME", str(service.home))
    monkeypatch.setenv("SKERRY_TOKEN", "wrong")
    with pytest.raises(skerry.AuthError, match="refused the token from SKERRY_TOKEN"):
        Client().cluster()
    monkeypatch.delenv("SKERRY_TOKEN")
    assert Client().cluster().cpus == 8
    monkeypatch.setenv("SKERRY_HOME", str(tmp_path))
    with pytest.raises(skerry.AuthError, match=f"needs a token; none is in {tmp_path}"):
        Client().cluster()
