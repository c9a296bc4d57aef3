"""One try at a job: preflight, start the ranks, follow them to the end, and clear them away."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from skerry_worker.actors.agent import site_of
from skerry_worker.actors.journal import Event
from skerry_worker.actors.order import Failure, Order
from skerry_worker.actors.rank import Progress, Rank
from skerry_worker.preflight.survey import survey
from skerry_worker.process.logs import LogWriter

START_S = 120.0
POLL_S = 2.0
BATCH_S = 0.05
"""The pause between polls, so that fast steps travel together."""
CAUSE_S = 5.0
"""How long a rank that lost its peers waits for another to say why."""
STOP_S = 2.0


class Attempt:
    def __init__(self, order: Order, emit: Callable[[Event], None], logs: LogWriter) -> None:
        self.order = order
        self.plan = order.request["plan"]
        self.places = sorted(self.plan["ranks"], key=lambda place: place["rank"])
        self.pids: dict[int, int] = {}
        self._emit = emit
        self._logs = logs
        self._progress: Progress = (0, None)
        self._actors: list[Any] = []
        self._followers: list[asyncio.Task[None]] = []
        self._rendezvous: asyncio.Future[str] = asyncio.Future()
        self._ends: asyncio.Queue[Failure | None] = asyncio.Queue()

    async def run(self) -> Failure | None:
        """Returns the first cause of failure. However it ends, no rank is left."""
        try:
            self._actors = [self._create(place) for place in self.places]  # they start meanwhile
            return await self._preflight() or await self._start() or await self._outcome()
        finally:
            await self._clear()

    def _create(self, place: dict[str, Any]) -> Any:
        cuda = self.plan["device"] == "cuda"
        options = ray.remote(Rank).options(
            name=f"{self.order.title} attempt {self.order.request['attempt']} rank {place['rank']}",
            num_cpus=int(not cuda),
            num_gpus=int(cuda),
            max_concurrency=2,  # so that a poll holds up nothing
            scheduling_strategy=PlacementGroupSchedulingStrategy(self.order.group, place["rank"]),
        )
        return options.remote(self.order.title, place["rank"], place["block"])

    async def _preflight(self) -> Failure | None:
        sites = [
            site_of(
                **self.order.nodes[node_id],
                address=place["node"],
                block=place["block"],
                block_ifname=place["block_ifname"],
                socket_ifname=place["socket_ifname"],
                spec_ifname=self.order.request["spec"]["network"]["socket_ifname"],
            )
            for node_id, place in {place["node_id"]: place for place in self.places}.items()
        ]
        cuda = self.plan["device"] == "cuda"
        sockets = any(g["crosses_blocks"] and g["network"] == "Socket" for g in self.plan["groups"])
        findings = await survey(
            sites,
            self.order.marker,
            version=self.order.version,
            cuda=cuda,
            must_name=cuda and sockets,
            speed=False,
        )
        faults = [found["detail"] for found in findings if not found["ok"]]
        return Failure("preflight", f"Preflight failed. {' '.join(faults)}") if faults else None

    async def _start(self) -> Failure | None:
        async def gpus_of(rank: int) -> list[str] | Failure:
            try:
                return await asyncio.wait_for(self._actors[rank].gpus.remote(), START_S)
            except TimeoutError:
                message = f"Ray did not start its actor in {START_S:g} s"
                return self._failure(rank, kind="placement", message=message)
            except RayError as error:
                return self._lost(rank, error)

        # Ranks see all of the job's GPUs on their node, or NCCL could not go peer to peer.
        visible: dict[str, list[str]] = defaultdict(list)
        answers = await asyncio.gather(*map(gpus_of, range(len(self.places))))
        for place, gpus in zip(self.places, answers, strict=True):
            if isinstance(gpus, Failure):
                return gpus
            visible[place["node_id"]] += gpus
        self._followers = [
            asyncio.create_task(self._follow(place["rank"], visible[place["node_id"]]))
            for place in self.places
        ]
        return None

    async def _follow(self, rank: int, gpus: list[str]) -> None:
        actor = self._actors[rank]
        agent = self.order.nodes[self.places[rank]["node_id"]]["agent"]
        try:
            server = await agent.fork_server.remote()
            rendezvous = await asyncio.shield(self._rendezvous) if rank else None
            await actor.start.remote(
                server,
                f"{self.order.tasks}:train",
                self.order.request | {"rank": rank, "rendezvous": rendezvous},
                {"CUDA_VISIBLE_DEVICES": ",".join(gpus)},
            )
            while True:
                for kind, body in await actor.poll.remote(self._progress, POLL_S):
                    if kind == "end":
                        failure = body.get("failure")
                        self._ends.put_nowait(failure and self._failure(rank, **failure))
                        return
                    self._receive(rank, kind, body)
                if self._progress[0]:
                    await asyncio.sleep(BATCH_S)
        except Exception as error:
            self._ends.put_nowait(self._lost(rank, error))

    def _receive(self, rank: int, kind: str, body: Any) -> None:
        if kind == "pid":
            self.pids[rank] = body
        elif kind == "line":
            self._logs.add(rank, *body)
        elif body["type"] == "rendezvous":
            self._rendezvous.set_result(body["address"])
        elif body["type"] == "ready":
            self._emit({"type": "state", "state": "running", "reason": None})
        else:
            if body["type"] == "step":
                self._progress = (body["step"], body["loss"])
            self._emit(body)

    async def _outcome(self) -> Failure | None:
        symptom = None
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as patience:
                for _ in self.places:
                    failure = await self._ends.get()
                    if failure and failure.kind != "peer":
                        return failure
                    if failure and not symptom:
                        symptom = failure
                        patience.reschedule(asyncio.get_running_loop().time() + CAUSE_S)
        return symptom

    async def _clear(self) -> None:
        try:
            # Killing the children first lets their last lines through.
            if started := [task for rank, task in enumerate(self._followers) if rank in self.pids]:
                for actor in self._actors:
                    actor.stop.remote()
                await asyncio.wait(started, timeout=STOP_S)
        finally:
            for follower in self._followers:
                follower.cancel()
            for actor in self._actors:
                ray.kill(actor)

    def _failure(self, rank: int, **details: str) -> Failure:
        return Failure(rank=rank, node=self.places[rank]["node"], **details)

    def _lost(self, rank: int, error: Exception) -> Failure:
        detail = str(error).strip().splitlines()[-1].partition(" Worker exit detail")[0].strip()
        return self._failure(rank, kind="death", message=f"Ray lost its actor. {detail}")
