import httpx
import pytest

from tests.service.conftest import database_url, jobs, postgres, store
from tests.web.browser import Tab, chromium
from tests.web.stage import staged

__all__ = ["database_url", "jobs", "postgres", "store"]


# Not for the session: while Playwright runs, its event loop keeps other tests from starting theirs.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def stage(tmp_path_factory):
    with staged(tmp_path_factory.mktemp("stage")) as stage:
        yield stage


@pytest.fixture
def tab(browser, stage):
    with Tab(browser, stage) as tab:
        yield tab


@pytest.fixture
def api(stage):
    headers = {"Authorization": f"Bearer {stage.token}"}
    with httpx.Client(base_url=stage.url, headers=headers, timeout=60, trust_env=False) as api:
        yield api
