"""The queue's policy, as a pure function.

Jobs start by priority, then age. The first that has to wait for a kind of device gets a
reservation: the moment when, by the plans' estimates, enough running jobs will have ended. A later
job may overtake it only if it ends before that moment or leaves it room then. Estimates can be
wrong, so after `MAX_OVERTAKEN` such starts nobody overtakes it at all.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from skerry.cluster import Node
from skerry.faults import SpecError
from skerry.plan import Plan
from skerry_service.planning import Shortage

MAX_OVERTAKEN = 16


@dataclass(frozen=True)
class Waiting:
    id: str
    priority: int
    number: int
    """The order of submission."""
    steps: int
    """That are left to do."""
    overtaken: int
    place: Callable[[list[Node]], Plan]
    """Plans the job on these nodes' free devices, or raises `Shortage` or `SpecError`."""


@dataclass(frozen=True)
class Running:
    plan: Plan
    steps: int
    """That are left to do."""

    @property
    def seconds(self) -> float:
        return self.steps * self.plan.step_s


@dataclass(frozen=True)
class Start:
    id: str
    plan: Plan
    overtakes: str | None = None


@dataclass(frozen=True)
class Wait:
    id: str
    reason: str
    device: str
    workers: int


@dataclass(frozen=True)
class Refuse:
    """The cluster has changed so that the job can no longer run as written."""

    id: str
    reason: str


@dataclass
class _Reservation:
    job: Waiting
    overtaken: int
    seconds: float
    nodes: list[Node]
    """As they will be in `seconds`."""

    def admit(self, other: Running) -> bool:
        """Let another job go first, if that should cost this one nothing."""
        if self.overtaken >= MAX_OVERTAKEN:
            return False
        if other.seconds > self.seconds:
            rest = _adjust(self.nodes, other.plan, -1)
            if not _fits(self.job, rest):
                return False
            self.nodes = rest
        self.overtaken += 1
        return True


def decide(
    waiting: Sequence[Waiting], running: Sequence[Running], nodes: list[Node]
) -> Iterator[Start | Wait | Refuse]:
    """One decision for each waiting job, in the queue's order."""
    running = list(running)
    reservations: dict[str, _Reservation | None] = {}
    place = 0
    for job in sorted(waiting, key=lambda job: (-job.priority, job.number)):
        try:
            plan = job.place(nodes)
        except SpecError as error:
            yield Refuse(job.id, str(error))
            continue
        except Shortage as shortage:
            reason = shortage.message
            if shortage.ever:
                place += 1
                reason = f"Place {place} in the queue. {reason}"
                if not reservations.get(shortage.device):
                    reservations[shortage.device] = _reserve(job, running, nodes)
            yield Wait(job.id, reason, shortage.device, shortage.workers)
            continue
        first, run = reservations.get(plan.device), Running(plan, job.steps)
        if first and not first.admit(run):
            place += 1
            reason = (
                f"Place {place} in the queue. The free devices are kept for {first.job.id}, "
                f"which is ahead; this job needs {len(plan.ranks)}."
            )
            yield Wait(job.id, reason, plan.device, len(plan.ranks))
            continue
        nodes = _adjust(nodes, plan, -1)
        running.append(run)
        yield Start(job.id, plan, first.job.id if first else None)


def _reserve(job: Waiting, running: Sequence[Running], nodes: list[Node]) -> _Reservation | None:
    """None if the job lacks devices that others than Skerry hold: waiting would not free those."""
    for run in sorted(running, key=lambda run: run.seconds):
        nodes = _adjust(nodes, run.plan, +1)
        if _fits(job, nodes):
            return _Reservation(job, job.overtaken, run.seconds, nodes)
    return None


def _fits(job: Waiting, nodes: list[Node]) -> bool:
    try:
        job.place(nodes)
    except (Shortage, SpecError):
        return False
    return True


def _adjust(nodes: list[Node], plan: Plan, sign: int) -> list[Node]:
    """The nodes with the plan's devices freed (+1) or taken (-1)."""
    kind = "gpus" if plan.device == "cuda" else "cpus"
    ranks = Counter(rank.node_id for rank in plan.ranks)

    def adjusted(node: Node) -> Node:
        free = getattr(node, f"free_{kind}") + sign * ranks[node.id]
        return node.model_copy(update={f"free_{kind}": max(0, min(free, getattr(node, kind)))})

    return [adjusted(node) if node.id in ranks else node for node in nodes]
