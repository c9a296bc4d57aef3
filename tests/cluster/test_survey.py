import asyncio
from types import SimpleNamespace

from skerry_worker.node.preflight.links import Link
from skerry_worker.node.preflight.sites import Site
from skerry_worker.node.preflight.survey import hear


def test_an_error_without_text_is_a_finding_that_names_its_kind():
    async def fail(*_):
        raise MemoryError

    site = Site(SimpleNamespace(call=fail), "10.0.0.1", 1, "a")
    *_, [finding] = asyncio.run(hear([site], None, 60))
    assert "failed on 10.0.0.1: MemoryError" in finding["detail"]
    asyncio.run((link := Link(site, site, "eth0", ("10.0.0.1", "10.0.0.1"))).attempt())
    assert link.result.error == "MemoryError"
