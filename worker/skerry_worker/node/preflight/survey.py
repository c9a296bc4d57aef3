"""All the checks, as run before each job and by `skerry doctor`."""

import asyncio

from skerry.cluster import Check
from skerry.plan import Plan
from skerry_worker.node.actors.agent import Agent
from skerry_worker.node.preflight.interfaces import check_interfaces
from skerry_worker.node.preflight.links import check_links, explain_silence
from skerry_worker.node.preflight.sites import Site, cause_of, finding, grouped, listed

ANSWER_S = 12.0
"""Long enough for an agent to start on a busy node, and still name a fault within 30 s."""


async def survey(
    sites: list[Site], marker: str, *, version: str, cuda: bool, must_name: bool, speed: bool
) -> list[Check]:
    """`marker` is a file that the service, of Skerry `version`, has just written to storage."""
    heard, silent, findings = await hear(sites, marker, ANSWER_S)
    findings += check_nodes(heard, marker, version, cuda=cuda, must_name=must_name)
    if silent:
        findings.append(await explain_silence(silent, heard, ANSWER_S))
    if speed or all(found.ok for found in findings):
        findings += await check_links(heard, speed=speed)
    return findings


async def faults_of(plan: Plan, sites: list[Site], marker: str, version: str) -> list[Check]:
    """What stands in the way of a start with this plan."""
    cuda = plan.device == "cuda"
    sockets = any(group.crosses_blocks and group.network == "Socket" for group in plan.groups)
    checks = await survey(
        sites, marker, version=version, cuda=cuda, must_name=cuda and sockets, speed=False
    )
    return [check for check in checks if not check.ok]


async def hear(
    sites: list[Site], marker: str | None, timeout: float
) -> tuple[list[Site], list[Site], list[Check]]:
    """Fills in `facts`. Returns the nodes that answered, those that hung, and other failures."""
    answers = await asyncio.gather(
        *(site.ask(timeout, Agent.facts, marker) for site in sites), return_exceptions=True
    )
    heard, silent, findings = [], [], []
    for site, answer in zip(sites, answers, strict=True):
        if isinstance(answer, TimeoutError | ConnectionError):
            silent.append(site)
        elif isinstance(answer, BaseException):
            cause = cause_of(answer)
            detail = (
                f"Skerry's agent failed on {site.address}: {cause.rstrip('.')}. "
                "Install the service's version of skerry[worker] there."
            )
            findings.append(finding("versions", False, [site], detail))
        else:
            site.facts = answer
            heard.append(site)
    return heard, silent, findings


def check_nodes(
    heard: list[Site], marker: str, version: str, *, cuda: bool, must_name: bool
) -> list[Check]:
    """All that their facts tell, which leaves the links."""
    if not heard:
        return []
    return [
        *_check_versions(heard, version),
        *_check_storage(heard, marker.rsplit("/", 2)[0]),
        *check_interfaces(heard, cuda=cuda, must_name=must_name),
    ]


def _check_versions(sites: list[Site], version: str) -> list[Check]:
    faults = []
    for package in sites[0].facts.versions:
        found = grouped(sites, lambda site: site.facts.versions[package])  # noqa: B023
        usual = max(found, key=lambda each: (each is not None, len(found[each])))
        wanted, whose = (version, "the service") if package == "skerry" else (usual, None)
        for other, nodes in found.items():
            if other is None:
                detail = f"{package} is missing on {listed(nodes)}. Install skerry[worker] there."
            elif other != wanted:
                detail = (
                    f"{package} is {other} on {listed(nodes)}, but {wanted} on "
                    f"{whose or listed(found[wanted])}. Install the same version everywhere."
                )
            else:
                continue
            faults.append(finding("versions", False, nodes, detail))
    summary = ", ".join(f"{name} {number}" for name, number in sites[0].facts.versions.items())
    return faults or [finding("versions", True, sites, f"{summary}.")]


def _check_storage(sites: list[Site], storage: str) -> list[Check]:
    faults = [
        finding(
            "storage",
            False,
            nodes,
            f"The storage {storage} is not shared with {listed(nodes)}: {fault}. Mount it there, "
            "writable and at the same path, or give --storage a URI that every node reaches.",
        )
        for fault, nodes in grouped(sites, lambda site: site.facts.storage_fault).items()
        if fault
    ]
    return faults or [finding("storage", True, sites, f"Each node reads and writes {storage}.")]
