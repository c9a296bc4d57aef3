"""How long a step takes."""

import math
from functools import cached_property

from skerry.messages.shape import Weights
from skerry.rules.replicas import is_narrow
from skerry_service.planning import hardware as constants
from skerry_service.planning.batches import Microbatches, row_tokens
from skerry_service.planning.hardware import MIB
from skerry_service.planning.layout import Layout
from skerry_service.planning.pieces import Pieces
from skerry_service.planning.shares import Shares
from skerry_service.planning.state import Replicas
from skerry_service.planning.traffic import (
    Traffic,
    expert_trades,
    message_bytes,
    tensor_reductions,
    traded_bytes,
)
from skerry_service.planning.workload import is_exact


class Timing:
    """The costs of one layout, for any size of microbatch."""

    def __init__(self, pieces: Pieces, layout: Layout, shares: Shares) -> None:
        self.pieces, self.layout, self.shares = pieces, layout, shares
        self.work, self.hardware = pieces.work, pieces.work.hardware
        self.traffic = Traffic(pieces, layout, shares.samples)
        self.replicas = Replicas(min(layout.shard_sizes), len(layout.shard_groups))
        """Of the ranks that have the fewest."""
        self.merging = self.work.merging if "twin" in self.traffic.kinds else None
        """None where blocks never part."""
        self._trained = sum(weights.trained for weights in pieces.largest)
        self.core_share = min(1, self.hardware.cores / layout.degrees.workers)

    def mean_step_s(self, batches: Microbatches) -> float:
        """Over the whole job."""
        if not self.merging:
            return self.together_s(batches)
        early = min(1, self.merging.warmup / self.work.steps)
        return early * self.together_s(batches) + (1 - early) * self.step_s(batches)

    def step_s(self, batches: Microbatches) -> float:
        """Once any warm-up is over."""
        if not (merging := self.merging):
            return self.together_s(batches)
        reduce, gather = self._in_block_sync_s
        own = self._with_sync_s(batches, reduce, gather)
        own += (self._packing_s + constants.MERGING * self._shard_update_s) / merging.every
        sending = self.traffic.merged * self.traffic.reduce.busiest / self.hardware.cross_block
        if not merging.delay:
            return own + sending + self._round_trips_s
        return max(own, sending, (sending + self._round_trips_s) / merging.delay)

    def together_s(self, batches: Microbatches) -> float:
        """Of a step in which every gradient is exchanged."""
        (reduce, gather), uplink = self._in_block_sync_s, self.hardware.cross_block
        across = self.traffic.reduce.busiest / uplink + self._buckets * self._round_trips_s
        # One bucket crosses while the next is reduced in the block.
        reduce = max(reduce, across) + min(reduce, across) / self._buckets
        gather += self.traffic.gather.busiest / uplink
        return self._with_sync_s(batches, reduce, gather) + self._packing_s

    def _with_sync_s(self, batches: Microbatches, reduce: float, gather: float) -> float:
        """A step that takes so long to reduce the gradients and to gather the parameters."""
        work, traffic, uplink = self.work, self.traffic, self.hardware.cross_block
        per_token, fixed, bubble = self._slowest_stage
        row = row_tokens(work, self.layout.degrees)
        loads = self.shares.loads(batches.tokens // row)
        busy = max(number * fixed + samples * row * per_token for number, samples in loads)
        busy += traffic.in_layers.busiest / uplink
        if work.shards_params:  # each layer's weights travel beside the one before
            gathers = batches.number * self._gathers_s
            busy += max(gathers - constants.OVERLAP * busy, constants.GATHERS_EXPOSED * gathers)
        microbatch = busy / batches.number
        # Activations cross beside other microbatches' work, but for the first out and last back.
        crossing = traffic.between_stages.busiest / uplink
        lent = self._lending * (busy * (1 - self._balance) + bubble * microbatch)
        passes = max(busy - lent, crossing) + bubble * microbatch + 2 * crossing / batches.number

        if work.spec.distopt.overlap_grad_sync:
            reduce = self._exposed(reduce, constants.OVERLAP * microbatch * 2 / 3)
        if work.overlaps_params and work.shard != "none":
            hiding = constants.OVERLAP_OF_TWINS if traffic.gather.busiest else constants.OVERLAP
            gather = self._exposed(gather, hiding * microbatch / 3)
        return passes + reduce + traffic.reconcile.busiest / uplink + self._update_s + gather

    @cached_property
    def bucket_cap_mb(self) -> float:
        given, hardware = self.work.spec.distopt.bucket_cap_mb, self.hardware
        if given != "auto":
            return given
        if not is_exact(self.work.spec):  # A resume must find the buckets of what is carried.
            hardware = constants.DEFAULTS[self.work.device]
        link = hardware.in_node if self.layout.seating.one_node_per_block else hardware.in_block
        in_transit = hardware.latency_s * link / max(self.layout.shard_sizes)
        buckets = constants.BUCKETS
        if "twin" in self.traffic.kinds:
            buckets = constants.BUCKETS_ACROSS_BLOCKS
            # The slow link hides some of the latency in the block.
            in_block = in_transit / 2 if max(self.layout.shard_sizes) > 1 else 0
            in_transit = max(in_block, hardware.cross_block_latency_s * hardware.cross_block)
        size = max(4 * self._trained / buckets, constants.BUCKET_LATENCIES * in_transit)
        least, most = constants.SMALLEST_BUCKET_MIB, hardware.largest_bucket_mib
        return float(min(max(round(size / MIB, 1), least), most))

    def _exposed(self, seconds: float, beside: float) -> float:
        """What is left of communication that runs beside a pass. One bucket's always is."""
        return max(seconds - beside, seconds / self._buckets)

    @cached_property
    def _buckets(self) -> int:
        return math.ceil(4 * self._trained / (self.bucket_cap_mb * MIB))

    @cached_property
    def _update_s(self) -> float:
        (dense, experts), replicas = self.pieces.largest, self.replicas
        owned = dense.trained / replicas.sharers(self.work)
        owned += experts.trained / replicas.of_experts(self.pieces.expert).sharers(self.work)
        return owned / self.hardware.updates_per_s

    def _in_block_s(self, dense: float, experts: float) -> float:
        """To gather or to scatter so many bytes of each among their replicas in the block."""
        members = max(self.layout.shard_sizes)
        others = dense * (1 - 1 / members) + experts * (1 - self.pieces.expert / members)
        return others / self._shard_link

    @cached_property
    def _gathers_s(self) -> float:
        """With sharded parameters, for each microbatch: two gathers, and the gradients' scatter."""
        work, pieces = self.work, self.pieces
        each = 2 * work.param_sync_bytes + work.grad_sync_bytes

        def sent(weights: Weights) -> int:
            return 2 * work.value_bytes * (weights.held - weights.trained) + each * weights.trained

        waits = 3 * max(pieces.stages) * pieces.turns * math.log2(max(self.layout.shard_sizes))
        slowest = max(self._in_block_s(*map(sent, pair)) for pair in pieces.fullest)
        return slowest + waits * self.hardware.latency_s

    @cached_property
    def _lending(self) -> float:
        """Where ranks share cores, the share of a bubble in which others use the idle ones.

        As a pipeline fills, 1, 2, 3... of its stages work, and only cores beyond those are wasted.
        """
        stages = self.layout.degrees.pipeline
        wasted = sum(max(0, self.core_share - busy / stages) for busy in range(1, stages))
        return 1 - 2 * wasted / (stages - 1) if stages > 1 else 0

    @cached_property
    def _balance(self) -> float:
        """The mean stage's work, as a share of the slowest's."""
        loads = self.pieces.loads
        return sum(loads) / len(loads) / (max(loads) or 1)

    @cached_property
    def _slowest_stage(self) -> tuple[float, float, float]:
        """Its seconds for a token and for a microbatch, and the bubble in its microbatches."""
        pieces, hardware, degrees = self.pieces, self.hardware, self.layout.degrees
        rate = hardware.flops * hardware.efficiency * self.core_share * self.shares.top_speed
        if self.work.precision == "fp32":
            rate /= hardware.fp32_slowdown
        flops = max(pieces.flops)
        stage = pieces.flops.index(flops)
        per_token = flops / rate
        # Each microbatch reads every expert, and adds to its gradient, however few tokens chose it.
        unchosen = pieces.one_expert[stage].flops() * max(0, pieces.most_experts - pieces.slots)
        fixed = hardware.overhead_tokens * (per_token * degrees.tensor + unchosen / rate)

        if degrees.tensor > 1:
            count = tensor_reductions(pieces, stage)
            size = 2 * count * self.work.shape.hidden * self.work.value_bytes
            per_token += size * (1 - 1 / degrees.tensor) / self._link(degrees.tensor)
            fixed += count * self._latency_s("tensor") * math.log2(2 * degrees.tensor)
        if degrees.sequence > 1:
            size = traded_bytes(pieces, stage, -1, degrees.sequence)
            per_token += size * (1 - 1 / degrees.sequence) / self._link(self.layout.cell)
            for kind, layers in pieces.layers[stage]:
                fixed += layers * 4 * self._latency_s("sequence") * math.log2(2 * degrees.sequence)
                # Attention is split by heads, so ranks wait for the one with the most.
                part, seq_len = pieces.widest[kind], self.work.spec.data.seq_len
                spare = part.layer.attention_flops(-part.heads % degrees.sequence, seq_len)
                per_token += layers * 3 * spare / rate
        if degrees.expert > 1:
            count = expert_trades(pieces, stage)
            sent = count * pieces.arrivals * self.work.shape.hidden * self.work.value_bytes
            per_token += sent * (1 - 1 / degrees.expert) / self._link(self.layout.expert_span)
            fixed += 2 * count * hardware.latency_s * math.log2(2 * degrees.expert)
        if degrees.pipeline > 1:
            size = pieces.turns * message_bytes(self.work)
            per_token += size / degrees.tensor / self._shard_link
            per_token += size * (1 - 1 / degrees.tensor) / self._link(degrees.tensor)
            fixed += pieces.turns * self._latency_s("pipeline")
        return per_token, fixed, (pieces.pipeline * self._balance - 1) / pieces.turns

    @cached_property
    def _in_block_sync_s(self) -> tuple[float, float]:
        """To reduce the gradients, and to gather the parameters."""
        work = self.work
        if work.shards_params:  # Its work in the block is part of each microbatch.
            return 0, 0
        per_byte = self._in_block_s(*(weights.trained for weights in self.pieces.largest))
        waits = self._buckets * self.hardware.latency_s * math.log2(max(self.layout.shard_sizes))
        # Without shards it gathers gradients instead.
        gathered = work.grad_sync_bytes if work.shard == "none" else work.param_sync_bytes
        return per_byte * work.grad_sync_bytes + waits, per_byte * gathered + waits

    @cached_property
    def _round_trips_s(self) -> float:
        """Of one sum over twins."""
        return 2 * (self.replicas.blocks - 1) * self.hardware.cross_block_latency_s

    @cached_property
    def _shard_update_s(self) -> float:
        """For all of a rank's shard in its block."""
        dense, experts = self.pieces.largest
        elements = (dense.trained + experts.trained * self.pieces.expert) / self.replicas.in_block
        return elements / self.hardware.updates_per_s

    @cached_property
    def _packing_s(self) -> float:
        packs = "twin" in self.traffic.kinds and is_narrow(self.work.dtypes.cross_block)
        return constants.PACKING * self._shard_update_s if packs else 0

    @property
    def _shard_link(self) -> float:
        one_node = self.layout.seating.one_node_per_block
        return self.hardware.in_node if one_node else self.hardware.in_block

    def _link(self, ranks: int) -> float:
        in_node = self.layout.seating.in_nodes(ranks)
        return self.hardware.in_node if in_node else self.hardware.in_block

    def _latency_s(self, kind: str) -> float:
        crosses = kind in self.traffic.kinds
        return self.hardware.cross_block_latency_s if crosses else self.hardware.latency_s
