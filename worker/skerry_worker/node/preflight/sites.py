"""A node that the preflight checks, and the words in which checks name nodes."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar

from ray.exceptions import ActorUnschedulableError, RayActorError

from skerry.cluster import Check
from skerry.messages.nodes import Facts
from skerry_worker.node.actors.agent import Agent
from skerry_worker.node.actors.handles import Handle

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(eq=False)
class Site:
    agent: Handle[Agent]
    address: str
    port: int
    """Where the node's Ray listens."""
    block: str
    block_ifname: str | None = None
    socket_ifname: str | None = None
    """This and `block_ifname` are the node's labels."""
    spec_ifname: str | None = None
    facts: Facts = field(default_factory=lambda: Facts({}, {}))

    async def ask(
        self,
        timeout: float,
        method: Callable[Concatenate[Agent, P], Coroutine[Any, Any, R]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        try:
            return await asyncio.wait_for(self.agent.call(method, *args, **kwargs), timeout)
        except (RayActorError, ActorUnschedulableError) as error:
            if getattr(error, "actor_init_failed", False):
                raise
            raise ConnectionError("Ray lost the node's agent") from error


def finding(name: str, ok: bool, sites: Iterable[Site], detail: str) -> Check:
    return Check(name=name, ok=ok, nodes=_addresses(sites), detail=detail)


def cause_of(error: BaseException) -> str:
    """Ray puts a remote traceback before it. An error may also have no text at all."""
    return str(error).strip().rpartition("\n")[2] or type(error).__name__


def listed(sites: Iterable[Site]) -> str:
    addresses = _addresses(sites)
    more = f" and {len(addresses) - 8} more" if len(addresses) > 8 else ""
    return ", ".join(addresses[:8]) + more


def listed_by_block(sites: Iterable[Site]) -> str:
    blocks = grouped(sites, lambda site: site.block)
    return " and ".join(f"block {name} ({listed(members)})" for name, members in blocks.items())


def grouped(sites: Iterable[Site], key: Callable[[Site], Any]) -> dict[Any, list[Site]]:
    groups: dict[Any, list[Site]] = {}
    for site in sites:
        groups.setdefault(key(site), []).append(site)
    return groups


def _addresses(sites: Iterable[Site]) -> list[str]:
    return list(dict.fromkeys(site.address for site in sites))
