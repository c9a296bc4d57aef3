"""Jobs as the queue's policy sees them, and the arithmetic of their devices."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from skerry.cluster import Node
from skerry.faults import SpecError
from skerry.plan import Plan
from skerry_service.planning import Shortage
from skerry_service.planning.blocks import all_of, free_of
from skerry_service.store.turns import Precedence, Turn, turn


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
    precedence: Precedence = Precedence.QUEUED
    grows_to: int = 0
    """Of a job that runs with too few workers: the fewest that are worth another start."""
    used: float = 0.0
    """By its owner, lately."""

    @property
    def turn(self) -> Turn:
        return turn(self.precedence, self.priority, self.used, self.number)

    def fits(self, nodes: list[Node]) -> bool:
        try:
            self.place(nodes)
        except (Shortage, SpecError):
            return False
        return True

    def running(self, plan: Plan) -> "Running":
        return Running(self.id, self.priority, self.number, self.steps, plan)


@dataclass(frozen=True, eq=False)
class Running:
    id: str
    priority: int
    number: int
    steps: int
    plan: Plan
    leaving: bool = False
    """It is saving, and will then give up its devices."""

    @property
    def seconds(self) -> float:
        return self.steps * self.plan.step_s


def free_devices(nodes: Iterable[Node], device: str) -> int:
    return sum(free_of(node, device) for node in nodes)


def freed(nodes: list[Node], runs: Iterable[Running]) -> list[Node]:
    """The nodes as they will be once these jobs have gone."""
    for run in runs:
        nodes = adjusted(nodes, run.plan, +1)
    return nodes


def taken(nodes: list[Node], plan: Plan) -> list[Node]:
    return adjusted(nodes, plan, -1)


def free_in_both(nodes: list[Node], others: list[Node]) -> list[Node]:
    """Of two views of the same nodes, what is free in each."""
    kinds = ("free_cpus", "free_gpus")
    return [
        node.model_copy(update={k: min(getattr(node, k), getattr(other, k)) for k in kinds})
        for node, other in zip(nodes, others, strict=True)
    ]


def adjusted(nodes: list[Node], plan: Plan, sign: int) -> list[Node]:
    field = "free_gpus" if plan.device == "cuda" else "free_cpus"
    ranks = Counter(rank.node_id for rank in plan.ranks)

    def changed(node: Node) -> Node:
        free = free_of(node, plan.device) + sign * ranks[node.id]
        return node.model_copy(update={field: max(0, min(free, all_of(node, plan.device)))})

    return [changed(node) if node.id in ranks else node for node in nodes]
