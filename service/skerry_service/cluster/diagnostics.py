"""The doctor's checks, and the planner's measurements."""

import asyncio
import statistics
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from ray.exceptions import RayError

from skerry.cluster import BLOCK_LABEL, DEFAULT_BLOCK, Check, ClusterInfo, Diagnosis, Node
from skerry.messages.child import Assignment, Failure, Finished, LastStep, Sealed
from skerry.messages.nodes import Reach
from skerry.messages.tasks import MeasureRate, Task, WarmUp
from skerry.plan import Plan
from skerry.spec import JobSpec
from skerry_service.cluster import gcs
from skerry_service.cluster.agents import Agents
from skerry_service.cluster.jobs import sites_of
from skerry_service.cluster.marker import temporary_marker
from skerry_service.cluster.nodes import Nodes
from skerry_service.planning import Speeds, device_speeds
from skerry_worker.node.actors.agent import Agent
from skerry_worker.node.actors.handles import launcher
from skerry_worker.node.actors.rank import Rank
from skerry_worker.node.preflight.culprits import culprits
from skerry_worker.node.preflight.links import Link, links_among, representatives
from skerry_worker.node.preflight.sites import Site
from skerry_worker.node.preflight.survey import faults_of, hear, survey

R = TypeVar("R")

REMEMBER_LOST_S = 3600.0
RETRY_S = 60.0
"""How long speeds stand that were measured while a node or link was out."""
ANSWER_S = 5.0
TASK_S = 90.0
"""Includes a fork server's first imports."""


class Diagnostics:
    def __init__(self, agents: Agents, nodes: Nodes) -> None:
        self._agents, self._nodes = agents, nodes
        self._speeds: dict[tuple[bool, tuple[str, ...]], tuple[Speeds, float]] = {}
        self._measuring = threading.Lock()  # two measurements would halve each other

    def doctor(self) -> Diagnosis:
        info = self._nodes.info()
        sites = list(self._sites([*info.nodes, *info.unreachable, *self._checkable(info)]))
        version, cuda = self._agents.version, info.gpus > 0
        must_name = cuda and len({site.block for site in sites}) > 1
        with temporary_marker(self._agents.storage) as marker, self._measuring:
            checks = asyncio.run(
                survey(sites, marker, version=version, cuda=cuda, must_name=must_name, speed=True)
            )
        checks += _lost_nodes()
        checks += [
            Check(name="versions", ok=False, nodes=[each.address], detail=reason)
            for each in info.out_of_service
            if each.node and (reason := self._agents.exclusions.foreign.get(each.node.id))
        ]
        if not sites and not info.out_of_service and not info.autoscaling:
            detail = "No node has a CPU slot or a GPU. Join one with `ray start --address`."
            checks.append(Check(name="links", ok=False, nodes=[], detail=detail))
        return Diagnosis(ok=all(check.ok for check in checks), checks=checks)

    def examine(self, spec: JobSpec, plan: Plan) -> list[Check]:
        sites = list(sites_of(plan, spec, self._agents).values())
        asyncio.run(_on_each(sites, WarmUp()))
        with temporary_marker(self._agents.storage) as marker:
            return asyncio.run(faults_of(plan, sites, marker, self._agents.version))

    def culprits(self, socket_ifname: str | None) -> dict[str, Check]:
        info = self._nodes.info()
        nodes = [*info.nodes, *self._checkable(info)]
        sites = [replace(site, spec_ifname=socket_ifname) for site in self._sites(nodes)]
        cuda = any(node.gpus for node in nodes)
        with temporary_marker(self._agents.storage) as marker:
            return asyncio.run(culprits(sites, marker, self._agents.version, cuda))

    def speeds(self, device: str) -> Speeds:
        with self._measuring:
            info = self._nodes.info()
            cuda = device == "cuda" or (device == "auto" and info.gpus > 0)
            nodes = [node for node in info.nodes if (node.gpus if cuda else node.cpus)]
            key = cuda, tuple(node.id for node in nodes)
            if key not in self._speeds or self._speeds[key][1] < time.monotonic():
                speeds, whole = asyncio.run(self._measure(self._sites(nodes), cuda))
                self._speeds[key] = speeds, float("inf") if whole else time.monotonic() + RETRY_S
            return self._speeds[key][0]

    def _checkable(self, info: ClusterInfo) -> list[Node]:
        """The nodes that are out of service, but have an agent."""
        staying = (each.node for each in info.out_of_service if each.kind != "leaving")
        return [node for node in staying if node and node.id not in self._agents.exclusions.foreign]

    def _sites(self, nodes: list[Node]) -> dict[Site, Node]:
        ports = {node.id: node.port for node in gcs.all_nodes()}
        return {
            Site(
                self._agents.on(node.id),
                node.address,
                ports[node.id],
                node.block or DEFAULT_BLOCK,
                node.block_ifname,
                node.socket_ifname,
            ): node
            for node in nodes
        }

    async def _measure(self, nodes: dict[Site, Node], cuda: bool) -> tuple[Speeds, bool]:
        """The planner's figures, and whether every node and link took part in them."""
        sites, _, _ = await hear(list(nodes), None, ANSWER_S)
        if not sites:
            return Speeds(), False
        heard = {site: nodes[site] for site in sites}
        flops, cores = (await self._gpu_flops(heard), None) if cuda else await _cpu_rates(heard)
        links = representatives(links_among(sites))
        inside = [link for link in links if not link.crosses_blocks][:1]
        across = [link for link in links if link.crosses_blocks][:4]
        # Between GPUs of one node, TCP says nothing.
        local = [] if cuda else [Link(sites[0], sites[0], "lo", ("127.0.0.1", "127.0.0.1"))]
        for link in (tried := [*inside, *across, *local]):
            await link.attempt(speed=True)
        speeds = Speeds(
            flops=flops,
            cores=cores,
            in_node=_slowest(local),
            in_block=(cuda and sites[0].facts.rdma_speed) or _slowest(inside),
            cross_block=_slowest(across),
            cross_block_latency_s=max((each.latency_s for each in _sound(across)), default=None),
        )
        return speeds, len(_sound(tried)) == len(tried) and len(sites) == len(nodes)

    async def _gpu_flops(self, nodes: dict[Site, Node]) -> float | None:
        """Runs under an actor that holds the GPU, so that Ray gives it to nobody else."""
        if not (free := [site for site, node in nodes.items() if node.gpu_name and node.free_gpus]):
            return None
        site = max(free, key=lambda site: nodes[site].free_gpus)
        speed = device_speeds(list(nodes.values()), "cuda")[nodes[site].id]
        there = gcs.selector_of(nodes[site].id)
        holder = launcher(Rank, num_cpus=0, num_gpus=1, label_selector=there)("speed test", 0, "-")
        try:
            with suppress(TimeoutError, ConnectionError, RayError):
                async with asyncio.timeout(TASK_S):
                    (gpu,) = await asyncio.wait_for(holder.call(Rank.gpus), ANSWER_S)
                    task, visible = Sealed(MeasureRate("cuda")), {"CUDA_VISIBLE_DEVICES": gpu}
                    server = await site.ask(TASK_S, Agent.fork_server)
                    await holder.call(
                        Rank.start, server, Assignment(self._agents.tasks, task, visible)
                    )
                    heard = 0
                    while True:
                        for news in (await holder.call(Rank.poll, heard, LastStep(), 1)).news:
                            heard += 1
                            if isinstance(news, Finished):
                                return news.result.open().flops / speed
                            if isinstance(news, Failure):
                                return None
            return None
        finally:
            holder.kill()


async def _cpu_rates(nodes: dict[Site, Node]) -> tuple[float | None, float | None]:
    """Of a core, and the cores that all slots get together."""
    # Slots may share cores, so all of them work at once. Those that are taken do so already.
    slots = [site for site in list(nodes)[:16] for _ in range(max(nodes[site].free_cpus, 1))]
    await _on_each(list(set(slots)), WarmUp())  # or a fork server's slots would start late
    if not (rates := await _on_each(slots, MeasureRate("cpu"))):
        return None, None
    share, cpus = statistics.fmean(r.share for r in rates), sum(n.cpus for n in nodes.values())
    return statistics.fmean(rate.flops for rate in rates), share * cpus


async def _on_each(sites: list[Site], task: Task[R]) -> list[R]:
    calls = (site.ask(TASK_S + 5, Agent.run, Sealed(task), TASK_S) for site in sites)
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    return [outcome.result.open() for outcome in outcomes if isinstance(outcome, Finished)]


def _sound(links: list[Link]) -> list[Reach]:
    return [link.result for link in links if not link.result.error]


def _slowest(links: list[Link]) -> float | None:
    return min((each.bytes_per_s for each in _sound(links)), default=None)


def _lost_nodes() -> list[Check]:
    """Within a minute Ray gives up nodes that it cannot reach, and no longer offers them."""
    nodes = gcs.all_nodes()
    back = {node.address for node in nodes if node.alive}
    blocks: dict[str, set[str]] = {}
    for node in nodes:
        if node.address not in back and time.time() - (node.lost_at or 0) < REMEMBER_LOST_S:
            blocks.setdefault(node.labels.get(BLOCK_LABEL, DEFAULT_BLOCK), set()).add(node.address)
    return [
        Check(
            name="links",
            ok=False,
            nodes=sorted(addresses),
            detail=f"Ray lost {', '.join(sorted(addresses))} of block {block} in the last hour. "
            "Check those nodes and the uplink to their block, and that Ray runs on them.",
        )
        for block, addresses in blocks.items()
    ]
