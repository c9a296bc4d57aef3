import pytest

from skerry_service.cluster.head import Head
from tests.cluster.driver import driver_of


@pytest.fixture(scope="module")
def head(service):
    service.api.get("/cluster").raise_for_status()
    return Head.find(service.home / "ray")


@pytest.fixture(scope="module")
def driver(head):
    with driver_of(head) as driver:
        yield driver
