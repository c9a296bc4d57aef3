"""A plan's warnings: what will be slow, and settings that change nothing in its layout."""

from collections.abc import Iterator
from itertools import pairwise

from skerry.cluster import Node
from skerry.plan import Group
from skerry.rules.batches import largest_share
from skerry.spec.sections import MpSpec
from skerry_service.planning.blocks import devices
from skerry_service.planning.search import Candidate


def cautions(chosen: Candidate, groups: list[Group], nodes: list[Node]) -> list[str]:
    spec = chosen.pieces.workload.spec
    unused: dict[str, str] = {}
    for paths, why in _without_effect(chosen, groups, nodes):
        for path in paths:
            name, key = path.split(".")
            section = getattr(spec, name)
            if getattr(section, key) != type(section).model_fields[key].default:
                unused.setdefault(path, f"{path} has no effect: {why}.")
    return [*_waste(chosen, groups), *unused.values()]


def _waste(chosen: Candidate, groups: list[Group]) -> Iterator[str]:
    degrees, work = chosen.layout.degrees, chosen.pieces.workload
    for kind in ("tensor", "sequence"):
        if any(group.kind == kind and group.crosses_blocks for group in groups):
            yield (
                f"A {kind} group spans blocks, so every layer waits for the slow link. Choose "
                "degrees whose parallel.tensor x parallel.sequence (now "
                f"{degrees.tensor} x {degrees.sequence}) divides the devices of a block."
            )
    batch = work.spec.train.global_batch_size
    if degrees.data > batch:
        yield (
            f"parallel.data {degrees.data} is more than train.global_batch_size {batch}, "
            "so some replicas have no sample. Raise the batch, or use fewer workers."
        )
    samples, size = largest_share(batch, degrees), work.spec.train.device_microbatch_size
    if size != "auto" and round(size * degrees.sequence) > samples:
        yield (
            f"train.device_microbatch_size {size} asks for {round(size * degrees.sequence)} "
            f"samples at once, but a replica has only {samples} in a step."
        )
    gathers = {"block": ["shard"], "all": ["shard", "twin"], "none": []}[work.spec.distopt.shard]
    if work.param_sync_bytes < work.value_bytes and not any(g.kind in gathers for g in groups):
        yield (
            "distopt.param_sync_dtype saves no traffic, as no parameters are gathered in this "
            "layout. It only rounds them: remove it."
        )


def _without_effect(
    chosen: Candidate, groups: list[Group], nodes: list[Node]
) -> Iterator[tuple[list[str], str]]:
    degrees, work = chosen.layout.degrees, chosen.pieces.workload
    mp, distopt, kinds = work.spec.mp, work.spec.distopt, {group.kind for group in groups}
    if degrees.tensor == 1:
        yield [f"mp.{key}" for key in MpSpec.model_fields], "parallel.tensor is 1"
    if not (mp.sync_grad or mp.sync_param or mp.sync_moment):
        yield ["mp.sync_mode"], "mp.sync_grad, mp.sync_param and mp.sync_moment are all off"
    if degrees.pipeline == 1:
        yield ["train.pipeline_schedule"], "parallel.pipeline is 1"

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
        yield ["distopt.cross_block_dtype"] + ["distopt.shard"] * (distopt.shard == "all"), why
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
    if all(node.block for node in nodes if devices(node, work.device)[0]):
        yield ["network.gpus_per_block"], "every node has a skerry/block label, which decides"
