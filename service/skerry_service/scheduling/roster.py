"""The nodes that the server has taken out of service, and their way back."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from skerry.cluster import DEFAULT_BLOCK, Check, ClusterInfo, Node, OutOfService
from skerry_service.cluster import Cluster, ClusterError
from skerry_service.errors import Conflict, NotFound
from skerry_service.planning.blocks import all_of
from skerry_service.scheduling.queue import Wait
from skerry_service.store import Job, Store

RECHECK_S, LONGEST_RECHECK_S = 10.0, 600.0
"""Between checks of a node that has failed one: as long as it has been out, within these."""
VERSION_RECHECK_S = 30.0
"""The longest, for a node that only waits for an upgrade."""
REST_S, LONGEST_REST_S = 60.0, 86_400.0
"""A node that passes the checks, but spoils jobs, stays out four times as long each time."""
HOPE_S = 600.0
"""How long a job that has never trained waits for faulty nodes that it cannot do without."""

log = logging.getLogger(__name__)


class Roster:
    """The database has the list, and the cluster is told of each change. Thread-safe."""

    def __init__(
        self, store: Store, cluster: Cluster, clock: Callable[[], float], wake: Callable[[], None]
    ) -> None:
        self._store, self._cluster, self._clock = store, cluster, clock
        self._wake, self._lock = wake, threading.RLock()
        self._aside = store.aside.all()
        self._rests: dict[str, tuple[float, float]] = {}
        """By address, when its last rest began, and its length."""
        if self._aside:
            cluster.set_aside(list(self._aside.values()))

    def drain(self, address: str, reason: str) -> OutOfService:
        if address not in self._aside:
            self._require(address)
        self._put(OutOfService(address=address, kind="drained", reason=reason, since=self._now()))
        for entry in occupied(self._cluster.info(), self._store).out_of_service:
            if entry.address == address:
                return entry
        raise Conflict(f"{address} was put back into service meanwhile.")

    def undrain(self, address: str) -> None:
        """Also for a faulty node that has been repaired."""
        if address not in self._aside:
            self._require(address)
        self._rests.pop(address, None)
        self._remove(address)
        for entry in self._cluster.info().out_of_service:
            if entry.address == address:
                raise Conflict(f"{entry} That is not a drain of Skerry's, so it stands.")

    def set_aside(self, address: str, fault: Check) -> None:
        """For a node that has failed a check, until it passes."""
        with self._lock:
            now, before = self._now(), self._aside.get(address)
            if before and before.kind == "drained":
                return
            since, is_version = (before and before.since) or now, fault.name == "versions"
            longest_s = VERSION_RECHECK_S if is_version else LONGEST_RECHECK_S
            wait_s = min(max(RECHECK_S, (now - since).total_seconds()), longest_s)
            entry = OutOfService(
                address=address,
                kind="version" if is_version else "faulty",
                reason=fault.detail,
                since=since,
                until=now + timedelta(seconds=wait_s),
            )
            self._put(entry)

    def rest(self, address: str, reason: str) -> None:
        """For a node whose fault no check finds."""
        with self._lock:
            if address in self._aside:
                return
            began, last_s = self._rests.get(address, (0.0, 0.0))
            is_recent = self._clock() - began < last_s + LONGEST_REST_S
            rest_s = min(max(REST_S, 4 * last_s * is_recent), LONGEST_REST_S)
            self._rests[address] = self._clock(), rest_s
            now = self._now()
            until = now + timedelta(seconds=rest_s)
            self._put(
                OutOfService(address=address, kind="faulty", reason=reason, since=now, until=until)
            )

    def due(self) -> list[OutOfService]:
        return [each for each in self._aside.values() if each.until and each.until <= self._now()]

    def try_again(self) -> None:
        """Each node whose time is up returns to service, unless it fails a check."""
        due, faults = self.due(), None
        with suppress(ClusterError):
            faults = self._cluster.culprits()
        with self._lock:
            for entry in due:
                if self._aside.get(entry.address) is not entry:  # an admin was quicker
                    continue
                if faults is None:
                    later = self._now() + timedelta(seconds=RECHECK_S)
                    self._put(entry.model_copy(update={"until": later}))
                elif fault := faults.get(entry.address):
                    self.set_aside(entry.address, fault)
                else:
                    self._remove(entry.address)

    def evacuate(self, job: Job) -> Job:
        """Has a job that runs on such a node save and move. Ray's notices are its supervisor's."""
        aside = self._aside
        if aside and job.supervised and job.plan and not job.next_state:
            for rank in job.plan.ranks:
                if rank.node in aside:
                    return self.move(job, f"It leaves {rank.node}, which is out of service.")
        return job

    def move(self, job: Job, reason: str) -> Job:
        job = self._store.move(job.id, job.supervisor, reason)
        self._wake()
        return job

    def why_hopeless(self, job: Job, info: ClusterInfo, wait: Wait) -> str | None:
        """Why a waiting job should fail, if it should."""
        long_ago = self._now() - timedelta(seconds=HOPE_S)
        faulty = [
            entry
            for entry in info.out_of_service
            if entry.kind == "faulty" and entry.node and entry.since and entry.since < long_ago
        ]
        lost = [entry.address for entry in faulty]
        if job.furthest or not faulty or info.autoscaling:
            return None
        if not capacity(info, wait.device, lost) < wait.workers <= capacity(info, wait.device):
            return None
        return f"It cannot run on the other nodes. {_listed(faulty)} Resume it after a repair."

    def _require(self, address: str) -> None:
        if address not in (known := [node.address for node in every_node(self._cluster.info())]):
            some = f", such as {known[0]}" if known else ""
            raise NotFound(
                f"There is no node {address!r}. Give an address of `skerry cluster`{some}."
            )

    def _put(self, entry: OutOfService) -> None:
        with self._lock:
            if (before := self._aside.get(entry.address)) is None or before.reason != entry.reason:
                log.warning("%s", entry)
            self._store.aside.put(entry)
            self._announce(self._aside | {entry.address: entry})

    def _remove(self, address: str) -> None:
        with self._lock:
            self._store.aside.remove(address)
            self._announce({key: entry for key, entry in self._aside.items() if key != address})

    def _announce(self, aside: dict[str, OutOfService]) -> None:
        self._cluster.set_aside(list(aside.values()))  # first, or a job might move to the same node
        self._aside = aside  # a new one, since readers take no lock
        self._wake()

    def _now(self) -> datetime:
        return datetime.fromtimestamp(self._clock(), UTC)


def occupied(info: ClusterInfo, store: Store) -> ClusterInfo:
    """With the ranks that have yet to leave each node that is out of service."""
    if info.out_of_service:
        plans = (job.plan if job.supervisor else job.launching for job in store.unfinished())
        held = Counter(rank.node for plan in plans if plan for rank in plan.ranks)
        for entry in info.out_of_service:
            entry.workers = held[entry.address]
    return info


def every_node(info: ClusterInfo) -> list[Node]:
    return [*info.nodes, *info.unreachable, *(e.node for e in info.out_of_service if e.node)]


def capacity(info: ClusterInfo, device: str, without: Collection[str] = ()) -> int:
    """The devices of all other nodes, in service or not."""
    return sum(all_of(node, device) for node in every_node(info) if node.address not in without)


def missing(info: ClusterInfo) -> str:
    """To end a waiting job's reason."""
    nodes = info.unreachable
    names = [f"{node.address} (block {node.block or DEFAULT_BLOCK})" for node in nodes[:8]]
    more = f" and {len(nodes) - 8} more" * (len(nodes) > 8)
    advice = "Check those nodes and the links to them."
    silent = f" No answer comes from {', '.join(names)}{more}. {advice}" if nodes else ""
    return silent + (f" {_listed(info.out_of_service)}" if info.out_of_service else "")


def _listed(entries: Sequence[OutOfService]) -> str:
    more = f" So are {len(entries) - 2} more: see `skerry cluster`." * (len(entries) > 2)
    return " ".join(f"{str(entry).rstrip('.')}." for entry in entries[:2]) + more
