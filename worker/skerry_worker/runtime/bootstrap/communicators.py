"""The communicators that carry a job's tensors, from the groups of its plan."""

from collections.abc import Iterator
from typing import NamedTuple

from skerry.plan import Plan
from skerry.spec.sections import NetworkSpec


class Communicator(NamedTuple):
    kind: str
    ranks: tuple[int, ...]
    """In the plan's order. On a pipeline's edge: the sender, then the receiver."""
    network: str
    crosses_blocks: bool
    crosses_nodes: bool
    backward: bool = False
    """Whether an edge carries gradients."""


def communicators(plan: Plan, network: NetworkSpec) -> list[Communicator]:
    """In the order in which every rank opens them."""

    def spans(ranks: tuple[int, ...]) -> tuple[bool, bool]:
        places = [plan.ranks[rank] for rank in ranks]
        return len({p.block for p in places}) > 1, len({p.node_id for p in places}) > 1

    found = []
    for group in plan.groups:
        ranks = tuple(group.ranks)
        if group.kind != "pipeline":
            found.append(Communicator(group.kind, ranks, group.network, *spans(ranks)))
            continue
        for pair, backward in _edges(ranks, is_ring=len(plan.stages) > len(ranks)):
            name = network.cross_block if spans(pair)[0] else network.in_block
            found.append(Communicator("pipeline", pair, name, *spans(pair), backward))
    return found


def _edges(ranks: tuple[int, ...], is_ring: bool) -> Iterator[tuple[tuple[int, int], bool]]:
    """Every other edge first, so that they connect side by side and not one after another."""
    edges = range(len(ranks) - (not is_ring))
    for edge in (*edges[::2], *edges[1::2]):
        here, there = ranks[edge], ranks[(edge + 1) % len(ranks)]
        yield (here, there), False
        yield (there, here), True
