"""One rank's view of a job: its device, and exactly the groups that the plan lists."""

import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from fractions import Fraction
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from skerry_worker.bootstrap.backend import COLLECTIVE_TIMEOUT, Backend
from skerry_worker.bootstrap.cpu import CpuBackend
from skerry_worker.bootstrap.cuda import CudaBackend
from skerry_worker.bootstrap.interfaces import socket_interface
from skerry_worker.comm.gloo import sever
from skerry_worker.comm.group import Group
from skerry_worker.comm.meter import Meter
from skerry_worker.distopt.replicas import Replicas, Twins
from skerry_worker.errors import PeerError

# NCCL loads its kernels with its first communicator, which can take a minute.
WARM_UP_TIMEOUT_S = {"cpu": 25, "cuda": 120}
# Padding each bucket to a larger multiple would cost more than uneven shards do.
LARGEST_GRANULE = 2**16


class ConnectError(PeerError):
    """All of a group's ranks are there, and cannot reach each other."""


class Mesh:
    def __init__(self, plan: dict[str, Any], rank: int, store: dist.Store) -> None:
        self.plan, self.rank, self.store = plan, rank, store
        self.place = plan["ranks"][rank]
        self._interface = socket_interface(self.place, os.environ)
        self.backend: Backend = (
            CudaBackend(plan, rank)
            if plan["device"] == "cuda"
            else CpuBackend(plan, rank, self._interface)
        )
        self.device = self.backend.device
        self.generation = 0
        self._connected = False
        self._aborting = threading.Lock()
        self._groups = {
            number: self._group(group["kind"], group["ranks"], self.backend.meter)
            for number, group in enumerate(plan["groups"])
            if rank in group["ranks"]
        }
        self.world = self._group("world", list(range(len(plan["ranks"]))), Meter())
        """On gloo whatever the device, and for control only."""
        self.tensor = self._only("tensor")
        self.sequence = self._only("sequence")
        self.pipeline = self._only("pipeline")
        self.embedding = self._only("embedding")
        self.replicas = self._replicas()

    def connect(self) -> None:
        """Every rank calls this together: at the start, and again after `abort`."""
        if dist.is_initialized():
            dist.destroy_process_group()
        self.generation += 1
        store = dist.PrefixStore(f"mesh-{self.generation}", self.store)
        _meet(store, "world", self.world.size)

        def join_world() -> None:
            os.environ["GLOO_SOCKET_IFNAME"] = self._interface
            dist.init_process_group(
                "gloo", None, COLLECTIVE_TIMEOUT, self.world.size, self.rank, store
            )
            self.world.backend = dist.group.WORLD
            self.barrier()

        self._within_timeout(self.world, "Socket", join_world)
        for number, planned in enumerate(self.plan["groups"]):
            if group := self._groups.get(number):
                _meet(store, f"group-{number}", group.size)
                self._within_timeout(group, planned["network"], partial(self._open, group, planned))
            else:
                self.backend.open(planned)
        self._connected = True

    def own_store(self, prefix: str) -> dist.Store:
        """On a connection of its own, since a wait on the store holds up its other users."""
        return dist.PrefixStore(prefix, self.store.clone())  # type: ignore[attr-defined]

    def barrier(self) -> None:
        self.world.all_reduce(torch.zeros(self.world.size))

    def abort(self) -> None:
        """Fail whatever waits in this rank's groups. Any thread may call it."""
        with self._aborting:
            if self._connected:
                self._connected = False
                sever(self.world.backend)
                self.backend.abort([group.backend for group in self._groups.values()])

    def check(self) -> None:
        """Raise if the results of earlier collectives cannot be trusted."""
        self.backend.synchronize()
        if not self._connected:
            raise PeerError("its groups were aborted")
        for group in self._groups.values():
            if self.backend.has_failed(group.backend):
                raise PeerError(f"a collective failed in {group}")

    def waiting_in(self) -> str | None:
        """The collective that holds this rank up, if one does. Any thread may call it."""
        on_device = self.backend.unfinished() if self._connected else {}
        for group in (*self._groups.values(), self.world):
            if operation := group.waiting_in or (
                on_device and on_device.get(group.backend.group_name)
            ):
                return f"{operation} in {group}"
        return None

    def _open(self, group: Group, planned: dict[str, Any]) -> None:
        """Use the group once in each way, since NCCL makes its connections on first use."""
        group.backend = self.backend.open(planned)
        ones = partial(torch.ones, device=self.device)
        group.all_reduce(ones(group.size))
        if group.kind == "sequence":
            group.all_to_all(ones(group.size))
        if group.kind == "pipeline":
            edges = sorted({(group.index + step) % group.size for step in (-1, 1)})
            sends, receives = ([(peer, ones(1)) for peer in edges] for _ in range(2))
            group.exchange(sends, receives).wait()
        self.backend.confirm(planned)
        if len({self.plan["ranks"][rank]["node_id"] for rank in group.ranks}) == 1:
            group.share_memory()

    def _within_timeout(self, group: Group, network: str, task: Callable[[], None]) -> None:
        """A wrong network makes NCCL wait for ever, in a call that nothing can interrupt."""
        done: Future[None] = Future()

        def run() -> None:
            try:
                task()
                done.set_result(None)
            except BaseException as error:
                done.set_exception(error)

        threading.Thread(target=run, name="warm-up", daemon=True).start()
        seconds = WARM_UP_TIMEOUT_S[self.device.type] + self.world.size // 16
        try:
            done.result(seconds)
        except TimeoutError:
            nodes = dict.fromkeys(self.plan["ranks"][rank]["node"] for rank in group.ranks)
            raise ConnectError(
                f"{group} did not connect within {seconds} s on network {network}, between "
                f"{', '.join(nodes)}. Check the nodes' block labels, and run `skerry doctor`.",
            ) from None

    def _group(self, kind: str, ranks: list[int], meter: Meter) -> Group:
        ranks = sorted(ranks)  # as torch numbers a group's members
        blocks = [self.plan["ranks"][rank]["block"] for rank in ranks]
        return self.backend.group_class(kind, ranks, ranks.index(self.rank), blocks, meter)

    def _only(self, kind: str) -> Group:
        found = (group for group in self._groups.values() if group.kind == kind)
        return next(found, None) or self._group(kind, [self.rank], self.backend.meter)

    def _replicas(self) -> Replicas:
        shards = [group["ranks"] for group in self.plan["groups"] if group["kind"] == "shard"]
        places = {rank: (at, len(shard)) for shard in shards for at, rank in enumerate(shard)}
        twins, island = [], (0, 1)
        for number, group in self._groups.items():
            if group.kind == "twin":
                island = self.plan["groups"][number]["ranks"].index(self.rank), group.size
                spans = [places.get(rank, (0, 1)) for rank in group.ranks]
                start = max(Fraction(at, count) for at, count in spans)
                twins.append(Twins(group, start, min(Fraction(at + 1, n) for at, n in spans)))
        granule = 64 * math.lcm(*map(len, shards)) * island[1]
        return Replicas(
            self._only("shard"),
            twins,
            island,
            granule if granule <= LARGEST_GRANULE else 64,
            self.backend.lane("in-block"),
            self.backend.lane("cross-block"),
        )


def _meet(store: dist.Store, name: str, ranks: int) -> None:
    """So that a slow start, or another rank's earlier groups, do not count against the network."""
    if store.add(f"{name}-arrived", 1) == ranks:
        store.set(f"{name}-whole", "")
    store.wait([f"{name}-whole"])
