import json
import shutil

import pytest

from skerry import Client, JobSpec
from tests.docs.pages import ROOT
from tests.docs.reader import Reader

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


@pytest.fixture(scope="session")
def client(service):
    with Client(service.url, service.token) as client:
        yield client


@pytest.fixture(scope="session")
def tiny_job(client):
    """The job of examples/tiny.yaml, cut short."""
    spec = JobSpec.from_file(ROOT / "examples/tiny.yaml", ["train.steps=2", "checkpoint.every=2"])
    job = client.submit(spec).wait(timeout=240)
    assert job.state == "succeeded", job.reason
    return job


@pytest.fixture(scope="session")
def tiny_model(tiny_job, tmp_path_factory):
    """Stands in for the Hub's models, the one for chats too."""
    folder = tiny_job.download(tmp_path_factory.mktemp("model"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def reader(service, client, tiny_job, tiny_model, tmp_path, monkeypatch):
    """Someone in a clone, with a corpus and a running server."""
    text = shutil.copy(ROOT / "examples/tiny.txt", tmp_path / "corpus.txt").read_text()
    rows = (json.dumps({"text": line}) + "\n" for line in text.splitlines() if line)
    (tmp_path / "corpus.jsonl").write_text("".join(rows))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SKERRY_URL", service.url)
    monkeypatch.setenv("SKERRY_HOME", str(service.home))
    monkeypatch.setenv("BROWSER", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("SKERRY_TOKEN", raising=False)

    jobs, tokens = {job.id for job in client.jobs()}, {token.name for token in client.tokens()}
    yield Reader(tmp_path, service, client, tiny_job, tiny_model)
    for name in {token.name for token in client.tokens()} - tokens:
        client.revoke_token(name)
    made = [job for job in client.jobs() if job.id not in jobs]
    for job in made:
        if not job.state.at_rest or job.state == "paused":
            job.cancel()
    assert not [job.reason for job in made if job.state == "failed"]
