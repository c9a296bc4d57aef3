"""A job's nodes and rank actors. They outlast its attempts, which makes a restart quick."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from skerry_worker.node.actors.agent import site_of
from skerry_worker.node.actors.failure import Failure
from skerry_worker.node.actors.liveness import absence, next_absence
from skerry_worker.node.actors.order import Order
from skerry_worker.node.actors.rank import Rank
from skerry_worker.node.preflight.sites import Finding, listed_by_block
from skerry_worker.node.preflight.survey import survey

START_S = 120.0


class WorkerGroup:
    def __init__(self, order: Order) -> None:
        self._order = order
        self._plan = order.request["plan"]
        self._class = ray.remote(Rank)
        self._gpus: dict[int, list[str]] = {}
        self.places = sorted(self._plan["ranks"], key=lambda place: place["rank"])
        self.actors: dict[int, Any] = {}
        self.lost: dict[str, str] = {}
        """By node id, why the node counts as lost."""
        self.sites = {
            place["node_id"]: site_of(
                **order.nodes[place["node_id"]],
                address=place["node"],
                block=place["block"],
                block_ifname=place["block_ifname"],
                socket_ifname=place["socket_ifname"],
                spec_ifname=order.request["spec"]["network"]["socket_ifname"],
            )
            for place in self.places
        }

    def fill(self, attempt: int) -> None:
        """Asks Ray for an actor for each rank that has none."""
        title, cuda = self._order.title, self._plan["device"] == "cuda"
        for rank, place in enumerate(self.places):
            if rank not in self.actors:
                self.actors[rank] = self._class.options(
                    name=f"{title} rank {rank} since attempt {attempt}",
                    lifetime="detached",  # to rescue its state if the supervisor dies
                    enable_task_events=False,
                    num_cpus=int(not cuda),
                    num_gpus=int(cuda),
                    max_concurrency=4,  # a poll and an abort both wait
                    scheduling_strategy=PlacementGroupSchedulingStrategy(self._order.group, rank),
                ).remote(title, rank, place["block"])

    async def muster(self) -> list[Failure]:
        """Waits for the new actors."""
        new = [rank for rank in self.actors if rank not in self._gpus]
        return [failure for failure in await asyncio.gather(*map(self._meet, new)) if failure]

    def visible_gpus(self, rank: int) -> str:
        """All of the job's GPUs on the rank's node, or NCCL could not go peer to peer."""
        node = self.places[rank]["node_id"]
        neighbours = [place["rank"] for place in self.places if place["node_id"] == node]
        return ",".join(gpu for neighbour in neighbours for gpu in self._gpus[neighbour])

    def discard(self, rank: int) -> None:
        self._gpus.pop(rank, None)
        if actor := self.actors.pop(rank, None):
            ray.kill(actor)

    async def preflight(self) -> list[Finding]:
        """Returns the faults."""
        cuda, groups = self._plan["device"] == "cuda", self._plan["groups"]
        sockets = any(group["crosses_blocks"] and group["network"] == "Socket" for group in groups)
        findings = await survey(
            list(self.sites.values()),
            self._order.marker,
            version=self._order.version,
            cuda=cuda,
            must_name=cuda and sockets,
            speed=False,
        )
        return [found for found in findings if not found["ok"]]

    async def roll_call(self) -> None:
        """Brings `lost` up to date."""
        await asyncio.gather(*map(self._call, self.sites.keys() - self.lost.keys()))

    async def keep_watch(self, on_loss: Callable[[], None]) -> None:
        async def watch(node_id: str) -> None:
            site = self.sites[node_id]
            # Asking for the fork server also keeps one warm, and the agent from retiring.
            call = partial(site.call, "fork_server")
            while node_id not in self.lost:
                if why := await next_absence(call, site.address, site.port):
                    self.lost[node_id] = why
            on_loss()

        await asyncio.gather(*map(watch, self.sites))

    def is_lost(self, rank: int) -> bool:
        return self.places[rank]["node_id"] in self.lost

    def loss(self) -> Failure | None:
        if not (ranks := list(filter(self.is_lost, range(len(self.places))))):
            return None
        nodes = listed_by_block(site for node, site in self.sites.items() if node in self.lost)
        why = self.lost[self.places[ranks[0]]["node_id"]]
        return self.failure(ranks[0], kind="node", message=f"{why}, in {nodes}")

    def failure(self, rank: int, **details: str) -> Failure:
        return Failure(rank=rank, node=self.places[rank]["node"], **details)

    def lose_actor(self, rank: int, error: Exception) -> Failure:
        self.discard(rank)
        detail = str(error).strip().rpartition("\n")[2].partition(" Worker exit detail")[0].strip()
        message = f"Ray lost its actor. {detail}" if detail else "its actor does not answer"
        return self.failure(rank, kind="death", message=message)

    async def _meet(self, rank: int) -> Failure | None:
        try:
            with suppress(TimeoutError):
                self._gpus[rank] = await asyncio.wait_for(self.actors[rank].gpus.remote(), START_S)
                return None
        except RayError as error:
            return self.lose_actor(rank, error)
        message = f"Ray did not start its actor in {START_S:g} s"
        return self.failure(rank, kind="placement", message=message)

    async def _call(self, node_id: str) -> None:
        site = self.sites[node_id]
        if why := await absence(site.call("fork_server"), site.address, site.port):
            self.lost[node_id] = why
