"""One rank's view of a job: the store at which ranks meet, its device, and its groups."""

import math
import os
import resource
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist

from skerry.plan import Plan
from skerry.rules.cohorts import TWINS, Cohort
from skerry.rules.replicas import ALIGNMENT, twin_segments
from skerry.spec.sections import NetworkSpec
from skerry_worker.errors import PeerError
from skerry_worker.runtime.bootstrap.backend import (
    COLLECTIVE_TIMEOUT,
    Backend,
    Communicator,
    communicators,
)
from skerry_worker.runtime.bootstrap.cpu import CpuBackend
from skerry_worker.runtime.bootstrap.cuda import CudaBackend
from skerry_worker.runtime.bootstrap.interfaces import socket_interface
from skerry_worker.runtime.comm.control import ControlGroup, Leaders
from skerry_worker.runtime.comm.group import Group, Members
from skerry_worker.runtime.comm.lanes import Lane
from skerry_worker.runtime.distopt.replicas import Replicas, Twins
from skerry_worker.runtime.pipeline.executor import Edges

T = TypeVar("T")

STORE_TIMEOUT = timedelta(seconds=120)
# NCCL loads its kernels with its first communicator, which can take a minute.
WARM_UP_TIMEOUT_S = {"cpu": 25, "cuda": 120}
# Padding each bucket to a larger multiple would cost more than uneven shards do.
LARGEST_GRANULE = 2**16


class ConnectError(PeerError):
    """All of a group's ranks are there, and cannot reach each other."""


class Mesh:
    def __init__(
        self,
        plan: Plan,
        network: NetworkSpec,
        rank: int,
        store: dist.Store,
        cohorts: Sequence[Cohort] = (),
    ) -> None:
        """Without `cohorts`, all ranks train together."""
        self.plan, self.rank, self.store = plan, rank, store
        self.place = self.plan.ranks[rank]
        self.backend = self._choose_backend()
        self.device = self.backend.device
        self._generation = 0
        self._connected = self._linked = False
        """Whether the groups inside the cohort work, and those between cohorts."""
        self._aborting = threading.Lock()
        self._planned = communicators(self.plan, network)
        self.groups = {
            planned: self._group(planned.kind, planned.ranks)
            for planned in self._planned
            if rank in planned.ranks
        }
        self.world = ControlGroup("world", list(range(len(self.plan.ranks))), rank)
        self.cohorts = cohorts
        self.cohort_index = next((n for n, c in enumerate(cohorts) if rank in c.ranks), 0)
        self.cohort = self.world
        self.leaders = Leaders("leaders", [rank], 0)
        if len(cohorts) > 1:
            ranks = cohorts[self.cohort_index].ranks
            self.cohort = ControlGroup("cohort", ranks, ranks.index(rank))
            if rank == ranks[0]:
                self.leaders = Leaders("leaders", [c.ranks[0] for c in cohorts], self.cohort_index)
        self.pipeline = self._hosts("pipeline")
        self.shard_hosts = self._hosts("shard" if plan.shard_params else None)
        """Those that gather layers together."""
        self.edges = self._edges()
        self.tensor = self._only("tensor")
        self.sequence = self._only("sequence")
        self.embedding = self._only("embedding")
        self.expert = self._only("expert")
        lanes = self.backend.lane("in-block"), self.backend.lane("cross-block")
        self.replicas = self.expert_replicas = self._replicas("shard", "twin", lanes)
        if plan.parallel.expert > 1:
            self.expert_replicas = self._replicas("expert_shard", "expert_twin", lanes)

    def connect(self) -> list[str]:
        """Every rank calls this together: at the start, and again after `abort`.

        Returns all ranks' warnings on rank 0.
        """
        if dist.is_initialized():
            dist.destroy_process_group()
        store = self._meet_anew(self.world)
        self._within_timeout(self.world, "Socket", partial(self._join_world, store))
        warnings = self._open_all(store, self._planned)
        self._connected = self._linked = True
        everyones = self.world.gather(warnings) or []
        return sorted(set().union(*everyones))

    def connect_cohort(self) -> None:
        """A cohort's ranks call this after `abort_cohort`, while the others train on."""
        for group in self._groups(twins=False):
            dist.destroy_process_group(group.backend)
        store = self._meet_anew(self.cohort)
        self._within_timeout(self.cohort, "Socket", partial(self._join_cohort, store))
        # Torch names groups by a count. With the other cohorts' counted too, no name comes twice.
        self._open_all(store, [planned for planned in self._planned if planned.kind not in TWINS])
        self._connected = True

    def own_store(self, prefix: str) -> dist.Store:
        """On a connection of its own, since a wait on the store holds up its other users."""
        return dist.PrefixStore(prefix, self.store.clone())  # type: ignore[attr-defined]

    def abort(self) -> None:
        """Fail whatever waits in this rank's groups. Any thread may call it."""
        self._abort(links=True)

    def abort_cohort(self) -> None:
        """The same, but what is under way between cohorts goes on."""
        self._abort(links=False)

    def check(self) -> None:
        """Raise if the results of earlier collectives cannot be trusted."""
        self.backend.synchronize()
        if not self._connected:
            raise PeerError("its groups were aborted")
        for group in self.groups.values():
            if self.backend.has_failed(group.backend):
                raise PeerError(f"a collective failed in {group}")

    def waiting_in(self) -> str | None:
        """The collective that holds this rank up, if one does. Any thread may call it."""
        if self.device.type == "cuda":  # or this thread would open a context on the first GPU
            torch.cuda.set_device(self.device)
        hosts = self.world.waiting_in or self.cohort.waiting_in or self.leaders.waiting_in
        return self.backend.meter.waiting_in() or hosts

    def _abort(self, links: bool) -> None:
        with self._aborting:
            groups = []
            if self._connected:
                self._connected = False
                for hosts in (self.cohort, self.pipeline, self.shard_hosts):
                    hosts.sever()
                groups += self._groups(twins=False)
            if self._linked and links:
                self._linked = False
                self.leaders.sever()
                if self.world is not self.cohort:
                    self.world.sever()
                groups += self._groups(twins=True)
            self.backend.abort([group.backend for group in groups])
            for group in groups:
                group.abandon()

    def _groups(self, twins: bool) -> list[Group]:
        return [group for group in self.groups.values() if (group.kind in TWINS) == twins]

    def _meet_anew(self, hosts: ControlGroup) -> dist.Store:
        self._generation += 1
        store = dist.PrefixStore(f"mesh-{self._generation}-{hosts.ranks[0]}", self.store)
        _meet(store, "world", hosts.size)
        return store

    def _choose_backend(self) -> Backend:
        if self.plan.device == "cuda":
            return CudaBackend(self.plan, self.rank)
        return CpuBackend(self.plan, self.rank, socket_interface(self.place, os.environ))

    def _join_world(self, store: dist.Store) -> None:
        # Torch needs a default group to make others. Nothing uses it, so a lazy one never connects.
        interface = socket_interface(self.place, os.environ)
        os.environ.update(GLOO_SOCKET_IFNAME=interface, TORCH_GLOO_LAZY_INIT="1")
        dist.init_process_group("gloo", None, COLLECTIVE_TIMEOUT, self.world.size, self.rank, store)
        del os.environ["TORCH_GLOO_LAZY_INIT"]
        if self.world is not self.cohort:
            self.world.connect(store, COLLECTIVE_TIMEOUT)
            self.leaders.connect(store, COLLECTIVE_TIMEOUT)
        self._join_cohort(store)

    def _join_cohort(self, store: dist.Store) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = socket_interface(self.place, os.environ)
        for hosts in (self.cohort, self.pipeline, self.shard_hosts):
            hosts.connect(store, COLLECTIVE_TIMEOUT)
        self.cohort.barrier()

    def _open_all(self, store: dist.Store, everyones: list[Communicator]) -> set[str]:
        warnings = []
        for number, planned in enumerate(everyones):
            if group := self.groups.get(planned):
                _meet(store, f"group-{number}", group.size)
                opening = partial(self._open, group, planned)
                warnings.append(self._within_timeout(group, planned.network, opening))
            else:
                self.backend.open(planned)
        return set(filter(None, warnings))

    def _open(self, group: Group, planned: Communicator) -> str | None:
        """Use the group once in each way, since NCCL connects two ranks at their first message."""
        group.backend = self.backend.open(planned)
        ones = partial(torch.ones, device=self.device)
        if group.kind == "pipeline":
            message = [(1 - group.index, ones(1))]
            sends = planned.ranks[0] == self.rank
            group.exchange(*((message, []) if sends else ([], message))).wait()
        else:
            group.all_reduce(ones(group.size))
        if group.kind in ("sequence", "expert", *TWINS):
            group.all_to_all(ones(group.size))
        warning = self.backend.confirm(planned)
        if not planned.crosses_nodes:
            group.share_memory()
        return warning

    def _within_timeout(self, group: Members, network: str, task: Callable[[], T]) -> T:
        """A wrong network makes NCCL wait for ever, in a call that nothing can interrupt."""
        done: Future[T] = Future()

        def run() -> None:
            try:
                done.set_result(task())
            except BaseException as error:
                done.set_exception(error)

        threading.Thread(target=run, name="warm-up", daemon=True).start()
        seconds = WARM_UP_TIMEOUT_S[self.device.type] + self.world.size // 16
        try:
            return done.result(seconds)
        except TimeoutError:
            nodes = dict.fromkeys(self.plan.ranks[rank].node for rank in group.ranks)
            raise ConnectError(
                f"{group} did not connect within {seconds} s on network {network}, between "
                f"{', '.join(nodes)}. Check the nodes' block labels, and run `skerry doctor`.",
            ) from None

    def _group(self, kind: str, members: tuple[int, ...]) -> Group:
        ranks = sorted(members)  # as torch numbers a group's members
        blocks = [self.plan.ranks[rank].block for rank in ranks]
        index, meter = ranks.index(self.rank), self.backend.meter
        return self.backend.group_class(kind, ranks, index, blocks, meter)

    def _only(self, kind: str) -> Group:
        found = (group for group in self.groups.values() if group.kind == kind)
        return next(found, None) or self._group(kind, (self.rank,))

    def _hosts(self, kind: str | None) -> ControlGroup:
        planned = (group.ranks for group in self.plan.groups if group.kind == kind)
        ranks = next((ranks for ranks in planned if self.rank in ranks), [self.rank])
        return ControlGroup(kind or "lone", ranks, ranks.index(self.rank))

    def _edges(self) -> Edges:
        # Tensor and sequence groups tie pipelines together, so an edge is slow for all or for none.
        slow = frozenset(
            self.plan.ranks[planned.ranks[0]].pipeline
            for planned in self._planned
            if planned.kind == "pipeline" and planned.crosses_blocks and not planned.backward
        )
        edges = Edges({}, {}, slow)
        for planned, group in self.groups.items():
            if planned.kind == "pipeline":
                side = edges.outgoing if planned.ranks[0] == self.rank else edges.incoming
                side[planned.backward] = group
        return edges

    def _replicas(self, shard_kind: str, twin_kind: str, lanes: tuple[Lane, Lane]) -> Replicas:
        shards = [group.ranks for group in self.plan.groups if group.kind == shard_kind]
        sizes = {rank: len(shard) for shard in shards for rank in shard}
        mine = {planned: g for planned, g in self.groups.items() if planned.kind == twin_kind}
        # Each twin group has a member of every shard group, in one order.
        members = next(iter(mine)).ranks if mine else (self.rank,)
        shard, index = self._only(shard_kind), members.index(self.rank)
        segments = twin_segments([sizes.get(rank, 1) for rank in members]) if mine else []
        covered = (segment for segment in segments if segment.owners[index] == shard.index)
        twins = [Twins(g, s.start, s.stop) for g, s in zip(mine.values(), covered, strict=True)]
        granule = ALIGNMENT * math.lcm(*map(len, shards)) * len(members)
        return Replicas(
            shard,
            twins,
            (index, len(members)),
            granule if granule <= LARGEST_GRANULE else ALIGNMENT,
            *lanes,
        )


def host_store(address: str, announce: Callable[[str], None]) -> dist.Store:
    """Bind any free port and keep the socket, so that no other job can take it meanwhile."""
    # Each rank makes up to three connections, and the usual soft limit is 1,024 files.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family, backlog=4096)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        address, port, is_master=True, timeout=STORE_TIMEOUT, master_listen_fd=listener.detach()
    )
    announce(f"{address}:{port}")
    return store


def join_store(rendezvous: str) -> dist.Store:
    address, _, port = rendezvous.rpartition(":")
    return dist.TCPStore(address, int(port), timeout=STORE_TIMEOUT)


def _meet(store: dist.Store, name: str, ranks: int) -> None:
    """So that a slow start, or another rank's earlier groups, do not count against the network."""
    if store.add(f"{name}-arrived", 1) == ranks:
        store.set(f"{name}-whole", "")
    store.wait([f"{name}-whole"])
