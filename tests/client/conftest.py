import socket

import pytest

from skerry import Client
from tests.client.proxy import Proxy
from tests.client.specs import TEXT, tiny


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text(TEXT)
    return str(path)


@pytest.fixture(scope="session")
def client(service):
    with Client(service.url, service.token) as client:
        yield client


@pytest.fixture(scope="session")
def trained(client, corpus):
    """A job that has succeeded, on two workers."""
    spec = tiny(corpus, name="[bold]tide[/red] :ship:", parallel={"data": 2})
    spec["data"]["eval"], spec["train"]["profile"] = corpus, 2
    job = client.submit(spec).wait(timeout=240)
    assert job.state == "succeeded", job.reason
    return job


@pytest.fixture(scope="session")
def failed(client, tmp_path_factory):
    broken = tmp_path_factory.mktemp("broken") / "rows.jsonl"
    broken.write_text('{"text": "whole"}\n{"text": \n')
    return client.submit(tiny(broken)).wait(timeout=240)


@pytest.fixture
def proxy(service):
    with Proxy(service.url) as proxy:
        yield proxy


@pytest.fixture
def proxied(service, proxy):
    with Client(proxy.url, service.token, reconnect_s=1) as client:
        yield client


@pytest.fixture
def dead_url():
    """A port that this test holds and does not listen on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
