"""Plans for a cluster that is only described, as in `skerry plan --cluster 2x8xH100`."""

import re
from dataclasses import replace

from skerry.cluster import Node
from skerry.faults import SpecError
from skerry.messages.shape import ModelShape
from skerry.plan import Plan
from skerry.spec import JobSpec
from skerry_service.planning.gpus import MACHINES
from skerry_service.planning.hardware import MIB, Speeds
from skerry_service.planning.planner import plan

GPUS_PER_NODE = 8
MOST_GPUS = 16_384
DEFAULT_LINK = "10Gbit"

_BLOCKS = re.compile(r"(?:([0-9]{1,9}) ?[x*\xd7] ?)?([0-9]{1,9}) ?[x*\xd7] ?([a-z].*)", re.I)
_RATE = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([kmgt])(?:bits?(?:/s)?|bps)", re.I)


def imagined_nodes(cluster: str) -> list[Node]:
    """Raises `SpecError`."""
    kinds = [_parse_blocks(" ".join(part.split())) for part in cluster.split(",")]
    if (total := sum(copies * gpus for copies, gpus, _ in kinds)) > MOST_GPUS:
        raise SpecError.at("cluster", f"{total:,} GPUs are over the limit of {MOST_GPUS:,}.")
    blocks = [(gpus, name) for copies, gpus, name in kinds for _ in range(copies)]
    sizes = [
        (block, name, min(GPUS_PER_NODE, gpus - first))
        for block, (gpus, name) in enumerate(blocks, 1)
        for first in range(0, gpus, GPUS_PER_NODE)
    ]
    return [
        Node(
            id=(node := f"node-{number:0{len(str(len(sizes)))}}"),
            address=node,
            block=str(block),
            gpus=gpus,
            free_gpus=gpus,
            gpu_name=name,
            gpu_memory_bytes=MACHINES[name].gpu_memory_mib * MIB,
        )
        for number, (block, name, gpus) in enumerate(sizes, 1)
    ]


def link_speed(link: str) -> float:
    """Bytes a second. Raises `SpecError`."""
    if not (found := _RATE.fullmatch(link.strip())) or not float(found[1]):
        message = f"{link[:40]!r} is no rate in bits a second. Write it like 10Gbit or 200Mbit."
        raise SpecError.at("link", message)
    return float(found[1]) * 1000 ** ("kmgt".index(found[2].lower()) + 1) / 8


def imagined_plan(spec: JobSpec, shape: ModelShape, nodes: list[Node], link: float | None) -> Plan:
    """The plan that the job would get there. Raises `SpecError` or `Shortage`."""
    between = Speeds(cross_block=link or link_speed(DEFAULT_LINK))
    chosen = plan(spec, shape, nodes, speeds := _slowest(nodes, between))
    taken = {rank.node_id for rank in chosen.ranks}
    used = [node for node in nodes if node.id in taken]
    if (own := _slowest(used, between)) != speeds:  # the slowest links are not among the job's
        chosen = plan(spec, shape, used, own)
    total = sum(node.gpus for node in nodes)
    if spec.parallel.data == "auto" and not spec.resources.workers and len(chosen.ranks) < total:
        chosen.warnings.append(
            f"The job takes {len(chosen.ranks):,} of the {total:,} GPUs. "
            f"To use them all, set resources.workers to {total}."
        )
    return chosen


def _parse_blocks(text: str) -> tuple[int, int, str]:
    found = _BLOCKS.fullmatch(text)
    if not found or not int(found[1] or 1) * int(found[2]):
        raise SpecError.at(
            "cluster",
            f"{text[:40]!r} is no block. Write [COPIESx]GPUSxTYPE, with commas between unequal "
            "ones: 2x8xH100, or 16xH100,4xA100-40GB.",
        )
    name = found[3].upper().replace(" ", "-")
    if name not in MACHINES:
        near = [known for known in MACHINES if known.startswith(f"{name}-")]
        advice = f"Write {' or '.join(near)}." if near else f"It knows {', '.join(MACHINES)}."
        raise SpecError.at("cluster", f"Skerry knows no GPU {found[3][:40]!r}. {advice}")
    return int(found[1] or 1), int(found[2]), name


def _slowest(nodes: list[Node], speeds: Speeds) -> Speeds:
    names = {str(node.gpu_name) for node in nodes}
    return replace(
        speeds,
        in_node=1e9 * min(MACHINES[name].in_node for name in names),
        in_block=1e9 * min(MACHINES[name].in_block for name in names),
    )
