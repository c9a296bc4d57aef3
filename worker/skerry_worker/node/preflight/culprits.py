"""Which nodes a preflight's faults can be laid on. A fault that all of them share is nobody's."""

import asyncio
from collections import defaultdict

from skerry.cluster import Check
from skerry_worker.node.preflight.links import Link, links_among
from skerry_worker.node.preflight.sites import Site, finding
from skerry_worker.node.preflight.survey import ANSWER_S, check_nodes, hear


async def culprits(sites: list[Site], marker: str, version: str, cuda: bool) -> dict[str, Check]:
    """By address, the fault of each node that fails a check which other nodes pass."""
    heard, silent, checks = await hear(sites, marker, ANSWER_S)
    checks += check_nodes(heard, marker, version, cuda=cuda, must_name=False)
    checks.append(finding("links", False, silent, f"It did not answer in {ANSWER_S:g} s."))
    found = {address: each for each in reversed(checks) if not each.ok for address in each.nodes}
    if not (sound := [site for site in heard if site.address not in found]):
        return {address: fault for address, fault in found.items() if fault.name == "versions"}
    links = links_among(sound)
    await asyncio.gather(*(link.attempt() for link in links))
    return found | cut_off(links)


def cut_off(links: list[Link]) -> dict[str, Check]:
    """Nodes with no working link on an interface, unlike each node at the far end."""
    far_ends: dict[tuple[Site, str], list[tuple[Site, str]]] = defaultdict(list)
    working, errors = set(), {}
    for link in links:
        near, far = (link.source, link.addresses[0]), (link.target, link.addresses[1])
        far_ends[near].append(far)
        far_ends[far].append(near)
        if link.result.error:
            errors[near] = errors[far] = link.result.error
        else:
            working |= {near, far}
    return {
        site.address: finding(
            "links",
            False,
            [site],
            f"It has no link at {address} ({errors[site, address]}), while its neighbours reach "
            "each other. Check its cable, routes and firewall.",
        )
        for (site, address), others in far_ends.items()
        if (site, address) not in working and working.issuperset(others)
    }
