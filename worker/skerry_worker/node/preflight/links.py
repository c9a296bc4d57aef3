"""Which links to try among a set of nodes, and what their results mean."""

import asyncio
from dataclasses import dataclass, field

from skerry.cluster import Check
from skerry.messages.nodes import Endpoint, Reach
from skerry_worker.node.actors.agent import Agent
from skerry_worker.node.preflight.interfaces import block_interface, socket_interface
from skerry_worker.node.preflight.sites import (
    Site,
    cause_of,
    finding,
    grouped,
    listed,
    listed_by_block,
)
from skerry_worker.node.preflight.wire import CONNECT_S


@dataclass
class Link:
    source: Site
    target: Site
    interface: str
    addresses: tuple[str, str]
    result: Reach = field(default_factory=Reach)

    @property
    def crosses_blocks(self) -> bool:
        return self.source.block != self.target.block

    async def attempt(self, *, speed: bool = False) -> None:
        near, far = self.addresses
        try:
            endpoint = await self.target.ask(CONNECT_S, Agent.listen, far)
            self.result = await self.source.ask(CONNECT_S + 2, Agent.reach, near, endpoint, speed)
        except TimeoutError:
            self.result = Reach("timed out")
        except Exception as error:  # a node was lost meanwhile
            self.result = Reach(cause_of(error))


def links_among(sites: list[Site]) -> list[Link]:
    """A ring in each block, on each of its interfaces, and from each node to each other block."""
    blocks = list(grouped(sites, lambda site: site.block).values())
    wanted = []
    for members in blocks:
        for index, site in enumerate(members):
            if (neighbour := members[(index + 1) % len(members)]) is not site:
                wanted += [(site, neighbour, block_interface), (site, neighbour, socket_interface)]
            others = (other for other in blocks if other is not members)
            wanted += [(site, other[index % len(other)], socket_interface) for other in others]
    links = {}
    for source, target, interface in wanted:
        if (near := interface(source)) and (far := interface(target)):
            links[source, target, near] = Link(source, target, near[0], (near[1], far[1]))
    return list(links.values())


def representatives(links: list[Link]) -> list[Link]:
    """One working link inside each block, on its fabric, and one from it to the next block."""
    order = list(dict.fromkeys(link.source.block for link in links))
    following = dict(zip(order, order[1:] + order[:1], strict=True))
    chosen: dict[frozenset[str], Link] = {}
    for link in links:
        source, target = link.source.block, link.target.block
        if not link.result.error and target in (source, following[source]):
            chosen.setdefault(frozenset((source, target)), link)
    return list(chosen.values())


async def check_links(sites: list[Site], *, speed: bool) -> list[Check]:
    links = links_among(sites)
    await asyncio.gather(*(link.attempt() for link in links))
    measured = representatives(links) if speed else []
    for link in measured:  # in turn, since they may share a wire
        await link.attempt(speed=True)
    broken: dict[tuple[frozenset[str], str], list[Link]] = {}
    for link in links:
        if link.result.error:
            blocks = frozenset((link.source.block, link.target.block))
            broken.setdefault((blocks, link.interface), []).append(link)
    return [*map(_broken, broken.values())] + [
        _speed(link) for link in measured if not link.result.error
    ]


async def explain_silence(silent: list[Site], heard: list[Site], waited: float) -> Check:
    """Ray's calls to these nodes hang. Whether others can reach them tells network from node."""
    witness = heard[0] if heard else None
    outcome = Reach("timed out")
    if witness:
        endpoint = Endpoint(silent[0].address, silent[0].port)
        try:
            outcome = await witness.ask(CONNECT_S + 1, Agent.reach, None, endpoint, False)
        except Exception:  # it was lost too, so it proves nothing
            witness = None
    detail = f"No answer from {listed_by_block(silent)} in {waited:g} s."
    error = outcome.error
    if error is None or "refused" in error:
        detail += " The network reaches them. Check that they are not frozen and that Ray runs."
    elif witness is None:
        detail += " They are unreachable. Check that they are up, and the uplink to their block."
    else:
        sockets = socket_interface(witness)
        detail += (
            f" They are unreachable from {listed_by_block([witness])}"
            f"{f' on {sockets[0]}' if sockets else ''}: {error}. "
        )
        if {site.block for site in silent} - {site.block for site in heard}:
            detail += "Check the uplink between the blocks, its routes and its firewall."
        else:
            detail += "Check that they are up, and their cables, routes and firewall."
    return finding("links", False, silent, detail)


def _broken(links: list[Link]) -> Check:
    first = links[0]
    sites = [site for link in links for site in (link.source, link.target)]
    if first.crosses_blocks:
        where = f"between {listed_by_block(sites)}"
        fix = (
            "Check the uplink and its firewall, and that network.socket_ifname or the label "
            "skerry/socket-ifname names an interface that reaches every node."
        )
    else:
        where = f"inside block {first.source.block} ({listed(sites)})"
        fix = "Check that network, and the nodes' labels skerry/block and skerry/block-ifname."
    near, far = first.addresses
    cause = f"{far} is unreachable from {near} ({first.result.error})"
    return finding("links", False, sites, f"No link {where} on {first.interface}: {cause}. {fix}")


def _speed(link: Link) -> Check:
    source, target = link.source.block, link.target.block
    where = f"Blocks {source} and {target}" if link.crosses_blocks else f"Inside block {source}"
    bits = link.result.bytes_per_s * 8
    rate = f"{bits / 1e9:.1f} Gbit/s" if bits >= 1e9 else f"{bits / 1e6:.0f} Mbit/s"
    detail = f"{where}, on {link.interface}: {rate}, {link.result.latency_s * 1e3:.2f} ms."
    return finding("links", True, [link.source, link.target], detail)
