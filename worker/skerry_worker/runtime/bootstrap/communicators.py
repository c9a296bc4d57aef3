"""The communicators that carry a job's tensors, from the groups of its plan."""

from collections.abc import Iterator
from typing import Any, NamedTuple


class Communicator(NamedTuple):
    kind: str
    ranks: tuple[int, ...]
    """In the plan's order. On a pipeline's edge: the sender, then the receiver."""
    network: str
    crosses_blocks: bool
    crosses_nodes: bool
    backward: bool = False
    """Whether an edge carries gradients."""


def communicators(plan: dict[str, Any], network: dict[str, Any]) -> list[Communicator]:
    """In the order in which every rank opens them. `network` is the spec's section."""

    def spans(ranks: tuple[int, ...]) -> tuple[bool, bool]:
        blocks, nodes = ({plan["ranks"][r][key] for r in ranks} for key in ("block", "node_id"))
        return len(blocks) > 1, len(nodes) > 1

    found = []
    for group in plan["groups"]:
        ranks = tuple(group["ranks"])
        if group["kind"] != "pipeline":
            found.append(Communicator(group["kind"], ranks, group["network"], *spans(ranks)))
            continue
        for pair, backward in _edges(ranks, is_ring=len(plan["stages"]) > len(ranks)):
            name = network["cross_block" if spans(pair)[0] else "in_block"]
            found.append(Communicator("pipeline", pair, name, *spans(pair), backward))
    return found


def _edges(ranks: tuple[int, ...], is_ring: bool) -> Iterator[tuple[tuple[int, int], bool]]:
    """Every other edge first, so that they connect side by side and not one after another."""
    edges = range(len(ranks) - (not is_ring))
    for edge in (*edges[::2], *edges[1::2]):
        here, there = ranks[edge], ranks[(edge + 1) % len(ranks)]
        yield (here, there), False
        yield (there, here), True
