"""A short-lived actor, beside the service, that examines and measures the whole cluster."""

import asyncio
import statistics
from typing import Any

import ray
from ray.exceptions import RayError

from skerry_worker.node.actors.agent import site_of
from skerry_worker.node.actors.rank import Rank
from skerry_worker.node.preflight import compute
from skerry_worker.node.preflight.links import Link, links_among, representatives
from skerry_worker.node.preflight.sites import Finding, Site
from skerry_worker.node.preflight.survey import hear, survey

MATMUL = "skerry_worker.node.preflight.compute:matmul_flops"
ANSWER_S = 5.0
TASK_S = 90.0
"""Includes a fork server's first imports."""


class Examiner:
    def __init__(self, sites: dict[str, dict[str, Any]]) -> None:
        """By node id, the arguments of `site_of`."""
        self._sites = {node_id: site_of(**site) for node_id, site in sites.items()}

    async def doctor(self, marker: str, version: str, cuda: bool) -> list[Finding]:
        sites = list(self._sites.values())
        must_name = cuda and len({site.block for site in sites}) > 1
        return await survey(
            sites, marker, version=version, cuda=cuda, must_name=must_name, speed=True
        )

    async def speeds(self, cuda: bool, nodes: list[dict[str, Any]]) -> tuple[dict[str, Any], bool]:
        """The planner's figures, and whether every node took part in them."""
        heard, _, _ = await hear(list(self._sites.values()), None, ANSWER_S)
        if not heard:
            return {}, False
        nodes = [node for node in nodes if self._sites[node["id"]] in heard]
        rates = {"flops": await self._gpu_flops(nodes)} if cuda else await self._cpu_rates(nodes)
        speeds, sound = await _link_speeds(heard, cuda)
        return speeds | rates, sound and len(heard) == len(self._sites)

    async def _cpu_rates(self, nodes: list[dict[str, Any]]) -> dict[str, Any]:
        # Slots may share cores, so all of them work at once. Those that are taken do so already.
        slots = [self._sites[n["id"]] for n in nodes[:16] for _ in range(max(n["free_cpus"], 1))]

        async def on_each(sites: list[Site], function: str, request: Any) -> list[Any]:
            calls = (site.ask(TASK_S + 5, "run", function, request, TASK_S) for site in sites)
            outcomes = await asyncio.gather(*calls, return_exceptions=True)
            return [o["result"] for o in outcomes if isinstance(o, dict) and "result" in o]

        # A fork server that is still importing would start its slots late.
        await on_each(list(set(slots)), f"{compute.__name__}:ready", None)
        if not (found := await on_each(slots, MATMUL, {"device": "cpu"})):
            return {"flops": None}
        flops, share = map(statistics.fmean, zip(*found, strict=True))
        return {"flops": flops, "cores": share * sum(node["cpus"] for node in nodes)}

    async def _gpu_flops(self, nodes: list[dict[str, Any]]) -> float | None:
        if not (real := [node for node in nodes if node["gpu_name"]]):
            return None
        node = max(real, key=lambda node: node["free_gpus"])
        return await self._on_a_gpu(node["id"]) if node["free_gpus"] else None

    async def _on_a_gpu(self, node_id: str) -> float | None:
        """Runs under an actor that holds the GPU, so that Ray gives it to nobody else."""
        options = {"num_cpus": 0, "num_gpus": 1, "label_selector": {"ray.io/node-id": node_id}}
        holder = ray.remote(Rank).options(**options).remote("speed test", 0, "-")
        try:
            async with asyncio.timeout(TASK_S):
                (gpu,) = await asyncio.wait_for(holder.gpus.remote(), ANSWER_S)
                server = await self._sites[node_id].call("fork_server")
                request, environment = {"device": "cuda"}, {"CUDA_VISIBLE_DEVICES": gpu}
                await holder.start.remote(server, MATMUL, request, environment)
                while True:
                    if end := dict(await holder.poll.remote((0, None), 1)).get("end"):
                        return end.get("result")
        except (TimeoutError, ConnectionError, RayError):
            return None
        finally:
            ray.kill(holder)


async def _link_speeds(sites: list[Site], cuda: bool) -> tuple[dict[str, Any], bool]:
    links = representatives(links_among(sites))
    chosen = {
        "in_block": [link for link in links if not link.crosses_blocks][:1],
        "cross_block": [link for link in links if link.crosses_blocks][:4],
        # Between GPUs of one node, TCP says nothing.
        "in_node": [] if cuda else [Link(sites[0], sites[0], "lo", ("127.0.0.1", "127.0.0.1"))],
    }
    speeds: dict[str, Any] = {}
    sound = True
    for name, candidates in chosen.items():
        for link in candidates:
            await link.attempt(speed=True)
        results = [link.result for link in candidates if "error" not in link.result]
        sound &= len(results) == len(candidates)
        speeds[name] = min((result["bytes_per_s"] for result in results), default=None)
        if name == "cross_block":
            speeds["cross_block_latency_s"] = max((r["latency_s"] for r in results), default=None)
    if cuda and sites[0].facts["rdma_speed"]:
        speeds["in_block"] = sites[0].facts["rdma_speed"]
    return speeds, sound
