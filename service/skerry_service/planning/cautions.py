"""A plan's warnings: what will be slow, and settings that change nothing in its layout."""

from collections.abc import Iterator
from itertools import chain, pairwise

from skerry.cluster import SPEED_LABEL, SPEEDS, Node
from skerry.plan import Group
from skerry.rules.merges import Merging
from skerry.rules.ranges import ceil_div
from skerry.spec.sections import MpSpec
from skerry_service.planning.blocks import all_of
from skerry_service.planning.exact import overlapped
from skerry_service.planning.search import Candidate

_PLAINEST = {"distopt.shard": "block", "distopt.overlap_param_sync": False}
"""What `auto` comes to where it has no effect."""
IDLE = 0.25
"""The share of unequal devices' speed whose waste is worth a warning."""


def cautions(
    chosen: Candidate, plain: Candidate, groups: list[Group], nodes: list[Node]
) -> list[str]:
    """`plain` is `chosen` before its `shard` and `overlap_param_sync` were."""
    spec = plain.work.spec
    unused: dict[str, str] = {}
    for paths, why in _without_effect(chosen, groups, nodes):
        for path in paths:
            name, key = path.split(".")
            section = getattr(spec, name)
            default = type(section).model_fields[key].default
            if getattr(section, key) not in (default, _PLAINEST.get(path, default)):
                unused.setdefault(path, f"{path} has no effect: {why}.")
    found = _waste(chosen, groups), _unequal(chosen), _merges(chosen), _recovery(chosen, plain)
    return [*chain(*found), *unused.values()]


def _recovery(chosen: Candidate, plain: Candidate) -> Iterator[str]:
    if chosen.work.shard != plain.work.shard:
        yield (
            f"distopt.shard auto chose all, which is about "
            f"{overlapped(plain).step_s / chosen.step_s:.2f}x as fast on this link. A lost node "
            "then costs the steps since the last checkpoint. To lose only the step in flight, "
            "write distopt.shard: block."
        )


def _merges(chosen: Candidate) -> Iterator[str]:
    merging, steps = chosen.timing.merging, chosen.work.spec.train.steps
    if merging and steps and steps - merging.warmup - merging.delay < merging.every:
        yield (
            f"distopt.cross_block_every {merging.every} leaves no time for a whole merge in "
            f"train.steps {steps}, after a warm-up of {merging.warmup} and with a delay of "
            f"{merging.delay}. Some weights are only averaged at the end. Merge more often."
        )


def _unequal(chosen: Candidate) -> Iterator[str]:
    seating, shares = chosen.layout.seating, chosen.timing.shares
    unusable = {h.node.address: h.node.unusable_speed for h, _ in seating.runs}
    for address, label in unusable.items():
        if label is not None:
            yield f"{SPEED_LABEL} has no effect on {address}: {label[:40]!r} is not {SPEEDS}."
    if not seating.has_one_speed:
        flops, rows = chosen.pieces.flops, ceil_div(shares.largest, chosen.batches.number)
        slowest = max(samples for _, samples in shares.loads(rows)) * max(flops) / shares.top_speed
        ideal = sum(shares.samples) * sum(flops) * chosen.layout.cell / sum(seating.speeds)
        if (idle := 1 - ideal / slowest) > IDLE:
            yield (
                f"The job's devices have speeds from {min(seating.speeds):g} to "
                f"{max(seating.speeds):g}, and about {idle:.0%} of their sum is lost in waiting. "
                "Shares follow speed best with more samples for each replica, and with equal "
                "devices in each tensor group, sequence group and block."
            )


def _waste(chosen: Candidate, groups: list[Group]) -> Iterator[str]:
    degrees, work = chosen.layout.degrees, chosen.work
    for kind in ("tensor", "sequence"):
        if any(group.kind == kind and group.crosses_blocks for group in groups):
            warning = (
                f"A {kind} group spans blocks, so every layer waits for the slow link. Choose "
                "degrees whose parallel.tensor x parallel.sequence (now "
                f"{degrees.tensor} x {degrees.sequence}) divides the devices of a block."
            )
            if getattr(work.spec.parallel, kind) == "auto":
                warning += " But auto found none that fill the workers and fit in memory."
            yield warning
    batch = work.spec.train.global_batch_size
    if degrees.data > batch:
        yield (
            f"parallel.data {degrees.data} is more than train.global_batch_size {batch}, "
            "so some replicas have no sample. Raise the batch, or use fewer workers."
        )
    samples, size = chosen.timing.shares.largest, work.spec.train.device_microbatch_size
    if size != "auto" and round(size * degrees.sequence) > samples:
        yield (
            f"train.device_microbatch_size {size} asks for {round(size * degrees.sequence)} "
            f"samples at once, but a replica has only {samples} in a step."
        )
    gathers = {"block": ["shard"], "all": ["shard", "twin"], "none": []}[work.shard]
    if work.param_sync_bytes < work.value_bytes and not any(g.kind in gathers for g in groups):
        yield (
            "distopt.param_sync_dtype saves no traffic, as no parameters are gathered in this "
            "layout. It only rounds them: remove it."
        )


def _without_effect(
    chosen: Candidate, groups: list[Group], nodes: list[Node]
) -> Iterator[tuple[list[str], str]]:
    degrees, work = chosen.layout.degrees, chosen.work
    mp, distopt, kinds = work.spec.mp, work.spec.distopt, {group.kind for group in groups}
    if degrees.tensor == 1:
        yield [f"mp.{key}" for key in MpSpec.model_fields], "parallel.tensor is 1"
    if not (mp.sync_grad or mp.sync_param or mp.sync_moment):
        yield ["mp.sync_mode"], "mp.sync_grad, mp.sync_param and mp.sync_moment are all off"
    if degrees.pipeline == 1:
        yield ["train.pipeline_schedule"], "parallel.pipeline is 1"
    if work.shape.pairs and work.spec.lora:
        yield ["lora.dropout"], "pairs are scored without dropout"

    gathering = ["distopt.overlap_param_sync"]
    if work.param_sync_bytes >= work.value_bytes:
        gathering.append("distopt.param_sync_dtype")
    if degrees.data * degrees.sequence == 1:
        keys = "overlap_grad_sync", "shard", "grad_sync_dtype", "cross_block_dtype"
        why = "parallel.data and parallel.sequence are 1, so there are no replicas to reduce over"
        yield [*gathering, *(f"distopt.{key}" for key in keys)], why
    if distopt.shard == "none":
        yield gathering, "with distopt.shard none, no parameters are gathered"
    if "shard" not in kinds and distopt.cross_block_dtype:
        why = "gradients travel only across blocks, in distopt.cross_block_dtype"
        yield ["distopt.grad_sync_dtype"], why
    if "twin" not in kinds:
        why = "no gradient is reduced across blocks"
        across = ["distopt.cross_block_dtype", "distopt.cross_block_every"]
        yield across + ["distopt.shard"] * (distopt.shard == "all"), why
    if not work.merging:
        warmup = Merging.of(work.spec, work.steps).warmup
        why = f"distopt.cross_block_warmup is {warmup}, and train.steps only {work.steps}"
        yield ["distopt.cross_block_every"], why
    if "shard" not in kinds and distopt.shard != "all":
        yield gathering, "each replica is alone in its block, so no parameters are gathered"

    if work.device == "cpu":
        yield ["network.in_block", "network.cross_block"], "on CPUs every group runs on gloo"
    if not any(group.crosses_blocks for group in groups):
        yield ["network.cross_block"], "no group spans blocks"
    # A pipeline's ranks talk in pairs, and a pair may lie inside a block.
    links = [g.ranks for g in groups if g.kind != "pipeline"]
    links += [list(pair) for g in groups if g.kind == "pipeline" for pair in pairwise(g.ranks)]
    if all(len({chosen.layout.seating.blocks[rank] for rank in link}) > 1 for link in links):
        yield ["network.in_block"], "no group lies inside a block"
    if all(node.block for node in nodes if all_of(node, work.device)):
        yield ["network.gpus_per_block"], "every node has a skerry/block label, which decides"
