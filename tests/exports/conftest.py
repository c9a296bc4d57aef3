import pytest

from skerry import Client
from tests.client.specs import TEXT, tiny
from tests.service.conftest import database_url, jobs, postgres, store  # noqa: F401


@pytest.fixture(scope="session")
def job(service, tmp_path_factory):
    """One that has succeeded, with 45 steps and 3 evaluations."""
    corpus = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    corpus.write_text(TEXT)
    spec = tiny(str(corpus), steps=45, name="=1+1")
    spec["data"]["eval"], spec["train"]["eval_every"] = 0.1, 25
    with Client(service.url, service.token) as client:
        job = client.submit(spec).wait(timeout=240)
        assert job.state == "succeeded", job.reason
        yield job
