"""Choose a layout, and write it out as a plan."""

from skerry.cluster import Node
from skerry.faults import SpecError
from skerry.messages.shape import ModelShape
from skerry.plan import Alternative, Group, Plan, Rank
from skerry.rules.replicas import is_narrow
from skerry.spec import JobSpec
from skerry_service.planning.blocks import all_of, find_blocks, free_of, idle
from skerry_service.planning.cautions import cautions
from skerry_service.planning.degrees import fixed_degrees
from skerry_service.planning.exact import overlapped, tuned
from skerry_service.planning.gpus import peak_flops
from skerry_service.planning.groups import groups
from skerry_service.planning.hardware import DEFAULTS, Speeds
from skerry_service.planning.memory import rank_bytes
from skerry_service.planning.refusals import nothing_fits, too_busy, too_large
from skerry_service.planning.search import Candidate, Search, capacity, fitting
from skerry_service.planning.slow_link import link_warnings
from skerry_service.planning.workload import Change, Workload

RUNNERS_UP = 5
UNMEASURED = Speeds()


def plan(
    spec: JobSpec,
    shape: ModelShape,
    nodes: list[Node],
    speeds: Speeds = UNMEASURED,
    choose_unmeasured: bool = False,
) -> Plan:
    """The fastest layout on the nodes' free devices.

    With `choose_unmeasured`, `speeds` have no say in the layout, the microbatch or the buckets.

    Raises `SpecError` if the job can never run as written, and `Shortage` if it lacks devices.
    """
    work, link_is_known = Workload.on(nodes, spec, shape, speeds), bool(speeds.cross_block)
    if choose_unmeasured:
        guessed = _ranked(Workload.on(nodes, spec, shape, UNMEASURED), nodes)
        settled: Change = {
            "distopt.bucket_cap_mb": guessed[0].timing.bucket_cap_mb,
            "distopt.shard_params": guessed[0].work.shards_params,
        }
        plain = guessed[0].retimed(work.changed(settled)[0])
        chosen = tuned(plain, link_is_known)
        others = [overlapped(other) for other in guessed[1 : RUNNERS_UP + 1]]
    else:
        best = [(tuned(c, link_is_known), c) for c in _ranked(work, nodes)[: RUNNERS_UP + 1]]
        best.sort(key=lambda pair: pair[0].step_s)
        (chosen, plain), others = best[0], [other for other, _ in best[1:]]
    listed = groups(chosen.layout, shape.tied, spec.network)
    _refuse_parting_a_sequence(chosen, listed)
    warnings = cautions(chosen, plain, listed, nodes)
    if link_is_known:  # from a guess, the warning would be one too
        whole = find_blocks(idle(nodes), work.device, spec.network.gpus_per_block)
        warnings += link_warnings(chosen, plain, whole)
    return _written_out(chosen, others, listed, warnings)


def rehearsed(chosen: Plan, tensor_bytes: int) -> Plan:
    """With a rehearsal's result. That sees only tensors, so the runtime's own memory is added."""
    peak, warnings = tensor_bytes + DEFAULTS["cuda"].runtime_bytes, list(chosen.warnings)
    if (room := chosen.gpu_memory_bytes) and peak > room:
        warnings.append(
            f"The job does not fit after all: the rehearsal needs {peak / 1e9:.1f} GB of a GPU's "
            f"{room / 1e9:.1f} GB. Give a smaller train.device_microbatch_size, turn on "
            "train.activation_checkpointing or distopt.shard_params, or split the model further."
        )
    return chosen.model_copy(update={"rehearsed_memory_bytes": peak, "warnings": warnings})


def _ranked(work: Workload, nodes: list[Node]) -> list[Candidate]:
    """The idle cluster settles the job's size and whether groups may straddle, not today's load."""
    fixed, per_block = fixed_degrees(work), work.spec.network.gpus_per_block
    whole = find_blocks(idle(nodes), work.device, per_block)
    if (workers := work.spec.workers()) > capacity(work, whole):
        raise too_large(work, workers, whole)

    is_busy = any(free_of(node, work.device) < all_of(node, work.device) for node in nodes)
    if not (ranked := fitting(work, fixed, whole, any_will_do=is_busy)):
        raise nothing_fits(work, fixed, whole, workers)
    if not is_busy:
        return ranked

    work, ideal = ranked[0].work, ranked[0].layout
    free = find_blocks(nodes, work.device, per_block)
    workers = ideal.degrees.workers
    ranked = Search(work, fixed, free).ranked(workers) if workers <= capacity(work, free) else []
    if not ranked or ranked[0].layout.straddles > ideal.straddles:
        raise too_busy(work, workers, free, whole)
    return ranked


def _refuse_parting_a_sequence(chosen: Candidate, listed: list[Group]) -> None:
    degrees, every = chosen.layout.degrees, chosen.work.spec.distopt.cross_block_every
    if every > 1 and any(g.kind == "sequence" and g.crosses_blocks for g in listed):
        raise SpecError.at(
            "distopt.cross_block_every",
            f"{every} lets blocks train apart, but a sequence group spans them, and meets in every "
            f"layer. Write 1, or choose degrees whose parallel.tensor x parallel.sequence (now "
            f"{degrees.tensor} x {degrees.sequence}) divides the devices of a block.",
        )


def _written_out(
    chosen: Candidate, others: list[Candidate], listed: list[Group], warnings: list[str]
) -> Plan:
    work, shape, timing, batches = chosen.work, chosen.work.shape, chosen.timing, chosen.batches
    sizes = (host.node.gpu_memory_bytes for host, _ in chosen.layout.seating.runs)
    return Plan(
        parallel=chosen.layout.degrees,
        device=work.device,
        precision=work.precision,
        device_microbatch_size=batches.size,
        bucket_cap_mb=timing.bucket_cap_mb,
        shard=work.shard,
        overlap_param_sync=work.overlaps_params,
        shard_params=work.shards_params,
        rescues=_rescues(chosen),
        parameters=shape.parameters,
        trained_parameters=shape.weights.trained,
        experts=shape.experts,
        pairs=shape.pairs,
        stages=chosen.pieces.stages,
        ranks=_ranks(chosen),
        groups=listed,
        memory_per_rank_bytes=chosen.peak_bytes,
        gpu_memory_bytes=min(filter(None, sizes), default=None) if work.device == "cuda" else None,
        cross_block_bytes=timing.traffic.total,
        step_s=timing.step_s(batches),
        warmup_step_s=timing.together_s(batches)
        if timing.merging and timing.merging.warmup
        else None,
        ideal_step_s=_ideal_step_s(chosen),
        alternatives=[_alternative(other) for other in others],
        warnings=warnings,
    )


def _rescues(chosen: Candidate) -> bool:
    work, degrees, timing = chosen.work, chosen.layout.degrees, chosen.timing
    if "twin" not in timing.traffic.kinds:
        return work.shard == "none" and degrees.data * degrees.sequence > degrees.expert
    return work.shard != "all" and not timing.merging and not is_narrow(work.dtypes.cross_block)


def _ranks(chosen: Candidate) -> list[Rank]:
    layout, network = chosen.layout, chosen.work.spec.network
    held = rank_bytes(chosen.pieces, layout, chosen.batches)
    ranks, samples = [], chosen.timing.shares.samples
    for data, pipeline, sequence, tensor in layout.indices():
        rank = layout.rank(data, pipeline, sequence, tensor)
        host = layout.seating.hosts[rank]
        ranks.append(
            Rank(
                rank=rank,
                node=host.node.address,
                node_id=host.node.id,
                block=host.block,
                data=data,
                tensor=tensor,
                pipeline=pipeline,
                sequence=sequence,
                expert=data % layout.degrees.expert,
                samples=samples[data],
                speed=host.speed,
                block_ifname=host.node.block_ifname,
                socket_ifname=network.socket_ifname or host.node.socket_ifname,
                state_bytes=held[rank][0],
                memory_bytes=held[rank][1],
            )
        )
    return sorted(ranks, key=lambda rank: rank.rank)


def _ideal_step_s(chosen: Candidate) -> float | None:
    work = chosen.work
    peaks = [peak_flops(host.node.gpu_name) for host in chosen.layout.seating.hosts]
    if work.device != "cuda" or None in peaks or work.shape.pairs:  # whose lengths vary
        return None
    seq_len = work.spec.data.seq_len
    flops = work.spec.train.global_batch_size * seq_len * work.shape.flops_per_token(seq_len)
    return flops / sum(filter(None, peaks))


def _alternative(other: Candidate) -> Alternative:
    return Alternative(
        parallel=other.layout.degrees,
        device_microbatch_size=other.batches.size,
        crosses_blocks=sorted(other.timing.traffic.kinds),
        memory_per_rank_bytes=other.peak_bytes,
        cross_block_bytes=other.timing.traffic.total,
        step_s=other.timing.step_s(other.batches),
    )
