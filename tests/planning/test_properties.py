"""The planner's rules, held against any small cluster and job. Only the plan is looked at."""

import math
from collections import Counter, defaultdict
from fractions import Fraction
from itertools import accumulate, pairwise

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from skerry.faults import SpecError
from skerry.spec.rules import DEGREES
from skerry_service.planning import Shortage, idle, plan
from tests.planning.cases import adapted, cluster, crossing, job, llama, members, mixture

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)

idle_node = st.sampled_from([(size, size) for size in range(1, 9)])
node = idle_node | st.sampled_from([(n, size) for size in range(1, 9) for n in range(size + 1)])
blocks = st.lists(st.lists(node, min_size=1, max_size=3), min_size=2, max_size=5)
clusters = st.builds(lambda sizes, gpus: cluster(*sizes, gpus=gpus), blocks, st.booleans())
dense = st.builds(
    llama,
    layers=st.integers(1, 7),
    hidden=st.just(48),
    heads=st.just(6),
    kv_heads=st.sampled_from([1, 2, 6]),
    mlp=st.just(101),
    vocab=st.sampled_from([257, 5000]),
    tied=st.booleans(),
)
mixtures = st.builds(mixture, dense, st.sampled_from([9, 16]), st.just(2), st.just(20), st.just(0))
mixtures |= st.builds(mixture, dense.filter(lambda s: s.layers > 1), *map(st.just, (9, 2, 20, 1)))
shapes = dense | mixtures
any_shapes = shapes | shapes.map(adapted)


def specs(auto=True, experts=False):
    """Not a composite, which would make its strategies again for each example."""
    return st.builds(
        spec_of,
        sizes=st.tuples(*[st.sampled_from([1, 1, 2, 2, 3])] * len(DEGREES)),
        automatic=st.sets(st.sampled_from(DEGREES)) if auto else st.just(()),
        expert=st.sampled_from(([2, 3, "auto"] if auto else [2, 3]) if experts else [1]),
        shard=st.sampled_from(["block", "all", "none"]),
        sharded=st.sampled_from(["auto", False, True]),
        batch=st.integers(1, 20),
        seq_len=st.sampled_from([17, 64, 4096]),
        schedule=st.sampled_from(["1f1b", "interleaved"]),
        placement=st.sampled_from(["prefer_one_block"] * 3 + ["spread", "require_one_block"]),
    )


def spec_of(sizes, automatic, expert, shard, sharded, batch, seq_len, schedule, placement):
    degrees = dict(zip(DEGREES, sizes, strict=True))
    degrees["data"] *= 2 if expert == "auto" else expert
    return job(
        degrees | dict.fromkeys(automatic, "auto") | {"expert": expert},
        workers=math.prod(degrees.values()),
        batch=batch,
        seq_len=seq_len,
        train={"pipeline_schedule": schedule},
        distopt={"shard": shard, "shard_params": shard != "none" if sharded is True else sharded},
        network={"placement": placement},
    )


jobs = st.tuples(specs(), any_shapes) | st.tuples(specs(experts=True), mixtures)


def planned_or_skipped(spec, shape, nodes):
    try:
        return plan(spec, shape, nodes)
    except Shortage:
        assume(False)


def free_by_block(nodes):
    free = Counter()
    for node in nodes:
        free[node.block] += node.free_gpus + node.free_cpus
    return list(free.values())


@seeded
@given(jobs, clusters)
def test_a_plan_keeps_the_spec_and_takes_only_free_devices(spec_and_shape, nodes):
    spec, shape = spec_and_shape
    planned = planned_or_skipped(spec, shape, nodes)
    degrees, workers = planned.parallel, spec.resources.workers
    assert all(getattr(spec.parallel, name) in ("auto", degree) for name, degree in degrees)
    assert [rank.rank for rank in planned.ranks] == list(range(workers))
    indices = {tuple(getattr(rank, name) for name in DEGREES) for rank in planned.ranks}
    assert len(indices) == degrees.workers == workers
    taken = Counter((rank.node_id, rank.block) for rank in planned.ranks)
    assert taken <= Counter({(n.id, n.block): n.free_gpus + n.free_cpus for n in nodes})

    size = planned.device_microbatch_size
    assert isinstance(size, int) or size == 1 / degrees.sequence
    assert sum(planned.stages) == shape.layers and len(planned.stages) % degrees.pipeline == 0
    assert planned.memory_per_rank_bytes == max(rank.memory_bytes for rank in planned.ranks)
    assert all(planned.step_s <= other.step_s for other in planned.alternatives)
    assert planned.shard_params == (spec.distopt.shard_params is True)  # all of these fit
    assert plan(spec, shape, nodes[::-1]) == planned


@seeded
@given(specs(), shapes, clusters)
def test_groups_differ_along_their_own_degree_and_know_their_network(spec, shape, nodes):
    planned = planned_or_skipped(spec, shape, nodes)
    for group in planned.groups:
        ranks = [planned.ranks[rank] for rank in group.ranks]
        varying = {name for name in DEGREES if len({getattr(r, name) for r in ranks}) > 1}
        if group.kind in DEGREES:
            indices = [getattr(rank, group.kind) for rank in ranks]
            assert indices == list(range(getattr(planned.parallel, group.kind)))
            assert varying == {group.kind}
        else:
            assert varying <= ({"pipeline"} if group.kind == "embedding" else {"data", "sequence"})
        assert len(set(group.ranks)) == len(ranks) > 1
        assert group.crosses_blocks == (len({rank.block for rank in ranks}) > 1)
        assert group.network == ("Socket" if group.crosses_blocks else "auto")
    for kind in ("tensor", "pipeline", "sequence"):
        joined = sorted(rank for group in members(planned, kind) for rank in group)
        expected = planned.parallel.workers if getattr(planned.parallel, kind) > 1 else 0
        assert joined == list(range(expected))
    assert "shard" not in crossing(planned)


def owned_runs(planned, kind="shard"):
    runs = {rank.rank: (Fraction(0), Fraction(1)) for rank in planned.ranks}
    for group in members(planned, kind):
        for index, rank in enumerate(group):
            runs[rank] = Fraction(index, len(group)), Fraction(index + 1, len(group))
    return runs


def segment(runs, twins):
    return max(runs[rank][0] for rank in twins), min(runs[rank][1] for rank in twins)


@seeded
@given(specs(auto=False, experts=True), mixtures, clusters)
def test_an_expert_group_is_in_a_block_and_its_replicas_hold_the_same_experts(spec, shape, nodes):
    planned = planned_or_skipped(spec, shape, nodes)
    size, groups = planned.parallel.expert, members(planned, "expert")
    assert sorted(rank for group in groups for rank in group) == list(range(len(planned.ranks)))
    for group in groups:
        ranks = [planned.ranks[rank] for rank in group]
        assert (
            len({(r.block, r.data // size, r.tensor, r.pipeline, r.sequence) for r in ranks}) == 1
        )
        assert [rank.expert for rank in ranks] == list(range(size))
    for group in members(planned, "expert_shard") + members(planned, "expert_twin"):
        ranks = [planned.ranks[rank] for rank in group]
        assert len({(rank.expert, rank.tensor, rank.pipeline) for rank in ranks}) == 1
    assert "expert_shard" not in crossing(planned)


@seeded
@given(specs(auto=False) | specs(auto=False, experts=True), mixtures, clusters, st.booleans())
def test_every_part_of_a_gradient_is_summed_over_all_replicas_once(spec, shape, nodes, of_experts):
    planned = planned_or_skipped(spec, shape, nodes)
    replicas, prefix = planned.parallel.data * planned.parallel.sequence, ""
    if of_experts and planned.parallel.expert > 1:
        replicas, prefix = replicas // planned.parallel.expert, "expert_"
    runs, segments = owned_runs(planned, f"{prefix}shard"), defaultdict(list)
    shard_of = {rank: group for group in members(planned, f"{prefix}shard") for rank in group}
    for twins in members(planned, f"{prefix}twin"):
        summed = [replica for rank in twins for replica in shard_of.get(rank, [rank])]
        assert len(set(summed)) == len(summed) == replicas
        for rank in twins:
            segments[rank].append(segment(runs, twins))
    for rank, (start, stop) in runs.items():
        if parts := segments[rank]:
            assert (parts[0][0], parts[-1][1]) == (start, stop)
            assert all(a[0] < a[1] == b[0] < b[1] for a, b in pairwise(parts))
        else:
            assert len(shard_of.get(rank, [rank])) == replicas
    # Shards line up wherever ranks reconcile the parts that they own.
    for group in members(planned, "tensor") + members(planned, "pipeline"):
        assert len({runs[rank] for rank in group}) == 1


@seeded
@given(specs(auto=False), shapes, clusters)
def test_a_job_takes_the_right_blocks_and_straddles_only_if_it_must(spec, shape, nodes):
    workers, cell = spec.resources.workers, spec.parallel.tensor * spec.parallel.sequence
    whole, free = ([n // cell for n in free_by_block(each)] for each in (idle(nodes), nodes))
    cells, placement = workers // cell, spec.network.placement
    holds = max if placement == "require_one_block" else sum
    if holds(whole) >= cells > holds(free):
        with pytest.raises(Shortage) as shortage:
            plan(spec, shape, nodes)
        assert shortage.value.ever
        return
    planned = planned_or_skipped(spec, shape, nodes)
    straddles = bool(crossing(planned) & {"tensor", "sequence"})
    assert straddles == (holds(whole) < cells) == ("spans blocks, so" in str(planned.warnings))
    if not straddles:
        fewest = 1 + sum(held < cells for held in accumulate(sorted(free, reverse=True)))
        most = min(cells, sum(map(bool, free)))
        assert len({r.block for r in planned.ranks}) == (most if placement == "spread" else fewest)


@seeded
@given(specs(auto=False), shapes, st.lists(node, min_size=2, max_size=8))
def test_tensor_groups_are_in_nodes_whenever_a_blocks_nodes_allow(spec, shape, sizes):
    planned = planned_or_skipped(spec, shape, cluster(sizes))
    tensor = spec.parallel.tensor
    if sum(free // tensor for free, _ in sizes) * tensor >= spec.resources.workers:
        for group in members(planned, "tensor"):
            assert len({planned.ranks[rank].node for rank in group}) == 1


@seeded
@given(specs(auto=False), shapes, clusters)
def test_cross_block_bytes_are_the_sum_of_the_groups_messages(spec, shape, nodes):
    spec.train.precision = "fp32"
    spec.distopt.shard, spec.distopt.shard_params = "block", False
    planned = planned_or_skipped(spec, shape, nodes)
    assume(not crossing(planned) & {"tensor", "sequence"})
    degrees, ranks, runs = planned.parallel, planned.ranks, owned_runs(planned)

    def far(path):
        return sum(ranks[a].block != ranks[b].block for a, b in pairwise(path))

    def all_reduce(group, size):
        return far([*group, group[0]]) * 2 * size * (len(group) - 1) / len(group)

    def part(length, index, count):
        return (index + 1) * length // count - index * length // count

    total = 0
    for twins in members(planned, "twin"):
        (start, stop), (low, high) = segment(runs, twins), runs[twins[0]]
        parameters = ranks[twins[0]].state_bytes / (8 + 8 * (high - low))
        total += all_reduce(twins, 4 * parameters * (stop - start))
    for ends in members(planned, "embedding"):
        low, high = runs[ends[0]]
        rows = part(shape.vocab, ranks[ends[0]].tensor, degrees.tensor)
        total += all_reduce(ends, 4 * rows * shape.hidden * (high - low))
    for stages in members(planned, "pipeline"):
        samples = part(spec.train.global_batch_size, ranks[stages[0]].data, degrees.data)
        tokens = samples * math.ceil(spec.data.seq_len / degrees.sequence)
        share = 4 * tokens * shape.hidden / degrees.tensor
        total += far(stages * (len(planned.stages) // len(stages))) * 2 * share
    assert planned.cross_block_bytes == pytest.approx(total, rel=1e-3)


@settings(seeded, max_examples=40)
@given(jobs, blocks, st.booleans(), st.sampled_from([0.5, 0.6, 1, 2, 4]))
def test_a_plan_fits_in_memory_or_is_refused(spec_and_shape, sizes, gpus, gib):
    spec, shape = spec_and_shape
    nodes = cluster(*sizes, gpu_gib=2.1 + gib / 8) if gpus else cluster(*sizes, host_gib=gib)
    try:
        planned = planned_or_skipped(spec, shape, nodes)
    except SpecError as error:
        assert "does not fit in memory" in str(error)
        return
    for node in nodes:
        held = [rank.memory_bytes for rank in planned.ranks if rank.node_id == node.id]
        if gpus:
            assert max(held, default=0) <= node.gpu_memory_bytes
        else:
            assert sum(held) <= node.memory_bytes
