"""Planning for nodes that an autoscaler has yet to start. All of it is pure."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from skerry.cluster import ClusterInfo, Node, NodeGroup
from skerry.faults import SpecError
from skerry.plan import Plan
from skerry.spec import JobSpec
from skerry_service.cluster.demand import Demand, Kind
from skerry_service.cluster.machine.options import LABEL_VALUE
from skerry_service.errors import StartError
from skerry_service.planning import Shortage, idle
from skerry_service.planning.blocks import device_on, free_of
from skerry_service.planning.gpus import MACHINES
from skerry_service.planning.hardware import MIB, Device
from skerry_service.planning.imagined import MOST_GPUS
from skerry_service.planning.workload import with_change
from skerry_service.scheduling.claims import Waiting, adjusted, free_devices, taken
from skerry_service.scheduling.roster import every_node
from skerry_service.scheduling.sizing import Planner

REFUSED = " The autoscaler cannot start the nodes for it: check its limits and labels."

_GROUP = re.compile(r"(.*)=([1-9][0-9]{0,8})x([1-9][0-9]{0,8})x(.*)")
_MEMORY = re.compile(r"-\d+GB$")


@dataclass(frozen=True)
class Need:
    """Of a job that waits for devices, or runs with too few."""

    planner: Planner
    last: Plan | None
    holds_last: bool
    for_devices: bool = True
    """False if it lacks something else than a number of devices, such as their memory."""
    planned: int = 0
    """Its plan's workers, if known, which `auto` degrees can make more than the spec's."""


def node_groups(texts: Sequence[str]) -> list[NodeGroup]:
    groups = []
    for text in texts:
        found = _GROUP.fullmatch(text)
        if not found or not all(map(LABEL_VALUE.fullmatch, found.group(1, 4))):
            raise StartError(
                f"--node-group: {text[:80]!r} is not BLOCK=NODESxDEVICESxTYPE, such as a=4x8xH100 "
                "or small=10x16xCPU."
            )
        block, nodes, size, name = found[1], int(found[2]), int(found[3]), found[4].upper()
        if near := [known for known in MACHINES if known.startswith(f"{name}-")]:
            raise StartError(f"--node-group: for {name}, write {' or '.join(near)}.")
        gpu = None if name == "CPU" else name
        groups.append(NodeGroup(block=block, max_nodes=nodes, devices=size, gpu_name=gpu))
    if (total := sum(group.max_nodes * group.devices for group in groups)) > MOST_GPUS:
        raise StartError(f"--node-group: {total:,} devices are over the limit of {MOST_GPUS:,}.")
    if len({(group.block, group.gpu_name) for group in groups}) < len(groups):
        raise StartError("--node-group: two groups have the same block and type. Make them one.")
    return groups


def with_device(spec: JobSpec, info: ClusterInfo) -> JobSpec:
    """`auto` means GPUs also while none is in service, or the autoscaler has none running."""
    has_gpus = info.gpus_on_demand or any(node.gpus for node in every_node(info))
    if spec.resources.device != "auto" or info.gpus or not has_gpus:
        return spec
    return with_change(spec, {"resources.device": "cuda"})


def scaled_up(info: ClusterInfo) -> list[Node]:
    """The nodes that there are, and all that the autoscaler could add."""
    running = Counter(_group(node, info.node_groups) for node in info.nodes + _blocked(info))
    return info.nodes + [
        _imagined(group, number)
        for index, group in enumerate(info.node_groups)
        for number in range(running[index], group.max_nodes)
    ]


def at_its_best(info: ClusterInfo) -> list[Node]:
    """Scaled up, idle, and with every node back in service."""
    return idle(scaled_up(info) + _blocked(info))


def is_out_of_reach(info: ClusterInfo, refused: Collection[str], job: Waiting) -> bool:
    """Whether neither the end of other jobs nor an autoscaler would make room for it."""
    may_grow = info.autoscaling and not info.node_groups and job.id not in refused
    return not may_grow and not job.fits(idle(scaled_up(info)))


def demand(needs: dict[str, Need], info: ClusterInfo) -> Demand:
    if not needs or not info.autoscaling:
        return Demand()
    wishes = _planned(needs, info) if info.node_groups else _counted(needs, info.nodes)
    in_use: Counter[Kind] = Counter()
    spent = (node.model_copy(update={"free_gpus": 0, "free_cpus": 0}) for node in _blocked(info))
    for node in (*info.nodes, *spent):
        in_use[_kind(node, "cuda", info)] += node.gpus - node.free_gpus
        in_use[_kind(node, "cpu", info)] += node.cpus - node.free_cpus
    return Demand(+in_use, {job_id: +wish for job_id, wish in wishes if +wish})


def _blocked(info: ClusterInfo) -> list[Node]:
    """Nodes that get no job, but that the autoscaler counts on, and so would not replace."""
    aside = (entry.node for entry in info.out_of_service if entry.kind != "leaving")
    return [*info.unreachable, *filter(None, aside)]


def _planned(needs: dict[str, Need], info: ClusterInfo) -> Iterator[tuple[str, Counter[Kind]]]:
    """The devices that each job would get, in its turn, on the cluster at its largest."""
    nodes = scaled_up(info)
    by_id = {node.id: node for node in nodes}

    def kinds(plan: Plan) -> Counter[Kind]:
        places = (by_id[rank.node_id] for rank in plan.ranks if rank.node_id in by_id)
        return Counter(_kind(node, plan.device, info) for node in places)

    for job_id, need in needs.items():
        held = need.last if need.holds_last else None
        offered = adjusted(nodes, held, +1) if held else nodes
        own = {rank.block for rank in held.ranks} if held else set()
        near = [node for node in offered if node.block in own]  # it keeps the nodes that it has
        if plan := _plan(need, near) or _plan(need, offered):
            nodes = taken(offered, plan)
            yield job_id, kinds(plan) - kinds(held) if held else kinds(plan)


def _plan(need: Need, nodes: list[Node]) -> Plan | None:
    planner, last = need.planner, need.last
    if free_devices(nodes, _device(need, nodes)) < planner.spec.workers():  # spares the planner
        return None
    try:
        return planner.place_again(nodes, last, "never") if last else planner.place(nodes)
    except (Shortage, SpecError):
        return None


def _counted(needs: dict[str, Need], nodes: list[Node]) -> Iterator[tuple[str, Counter[Kind]]]:
    """With no groups described, only a job that needs one block names any: the roomiest now."""
    for job_id, need in needs.items():
        spec, device = need.planner.spec, _device(need, nodes)
        room: Counter[str | None] = Counter()
        if spec.network.placement == "require_one_block":
            for node in nodes:
                room[node.block] += free_of(node, device)
        block = max(+room, key=room.__getitem__, default=None)
        held = len(need.last.ranks) if need.last and need.holds_last else 0
        if need.for_devices:
            yield job_id, Counter({Kind(device, block): max(spec.workers(), need.planned) - held})


def _device(need: Need, nodes: list[Node]) -> Device:
    return need.last.device if need.last else device_on(nodes, need.planner.spec.resources.device)


def _kind(node: Node, device: str, info: ClusterInfo) -> Kind:
    if (index := _group(node, info.node_groups)) is None:
        return Kind(device)
    group = info.node_groups[index]
    return Kind(device, group.block, _gpu_type(group))


def _gpu_type(group: NodeGroup) -> str | None:
    """As Ray labels a node, which is without the memory."""
    return group.gpu_name and _MEMORY.sub("", group.gpu_name)


def _group(node: Node, groups: list[NodeGroup]) -> int | None:
    """The index of the group that the node is of: by its block, and then by its GPUs."""
    words = set(re.split(r"[ -]", (node.gpu_name or "").upper()))
    fits = {
        index: len(words & set((group.gpu_name or "").split("-")))
        for index, group in enumerate(groups)
        if group.block == node.block and bool(group.gpu_name) == bool(node.gpus)
    }
    return max(fits, key=fits.__getitem__, default=None)


def _imagined(group: NodeGroup, number: int) -> Node:
    name = f"new-{group.block}-{group.gpu_name or 'cpu'}-{number + 1}".lower()
    gpus, cpus = (group.devices, 0) if group.gpu_name else (0, group.devices)
    machine = MACHINES.get(group.gpu_name or "")
    return Node(
        id=f"{name} {group.block}",
        address=name,
        block=group.block,
        gpus=gpus,
        free_gpus=gpus,
        cpus=cpus,
        free_cpus=cpus,
        gpu_name=group.gpu_name,
        gpu_memory_bytes=machine.gpu_memory_mib * MIB if machine else None,
    )
