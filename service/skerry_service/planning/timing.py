"""How long a step takes."""

import math
from functools import cached_property

from skerry_service.planning import hardware as constants
from skerry_service.planning.batches import Microbatches, ceil_div
from skerry_service.planning.hardware import MIB
from skerry_service.planning.layout import Layout
from skerry_service.planning.memory import sharers
from skerry_service.planning.pieces import Pieces
from skerry_service.planning.traffic import (
    attention_bytes,
    gradient_traffic,
    tensor_reductions,
    token_traffic,
)


class Timing:
    """The costs of one layout, for any size of microbatch."""

    def __init__(self, pieces: Pieces, layout: Layout) -> None:
        self.pieces, self.layout = pieces, layout
        self.work, self.hardware = pieces.workload, pieces.workload.hardware
        self.gradients = gradient_traffic(pieces, layout)
        self.tokens = token_traffic(pieces, layout)
        self.sharers = sharers(self.work, min(layout.island_sizes), len(layout.islands))

    def cross_block_bytes(self, batches: Microbatches) -> int:
        return round(self.gradients.total + self.tokens.total * batches.step_tokens)

    @property
    def crossing(self) -> list[str]:
        return sorted(self.gradients.kinds | self.tokens.kinds)

    def step_s(self, batches: Microbatches) -> float:
        distopt = self.work.spec.distopt
        tokens = batches.step_tokens / batches.count
        per_token, fixed, bubble = self._slowest_stage
        # With one forward and one backward in turn, a stage waits for each transfer.
        microbatch = fixed + tokens * (per_token + self._transfer_s)
        passes = microbatch * (batches.count + bubble)

        reduce, gather = self._sync_s
        if distopt.overlap_grad_sync:
            reduce = _exposed(reduce, microbatch * 2 / 3)
        if distopt.overlap_param_sync:
            gather = _exposed(gather, microbatch / 3)
        update = self.pieces.largest / self.sharers / self.hardware.updates_per_s
        return passes + reduce + update + gather

    @cached_property
    def bucket_cap_mb(self) -> float:
        given, hardware = self.work.spec.distopt.bucket_cap_mb, self.hardware
        if given != "auto":
            return given
        in_transit = hardware.latency_s * self._shard_link / max(self.layout.island_sizes)
        if "twin" in self.gradients.kinds:
            in_transit = max(in_transit, hardware.cross_block_latency_s * hardware.cross_block)
        size = max(
            4 * self.pieces.largest / constants.BUCKETS, constants.BUCKET_LATENCIES * in_transit
        )
        least, most = constants.BUCKET_MIB
        return float(min(max(round(size / MIB), least), most))

    @cached_property
    def _slowest_stage(self) -> tuple[float, float, float]:
        """Its seconds for a token and for a microbatch, and the bubble in its microbatches."""
        pieces, hardware, degrees = self.pieces, self.hardware, self.layout.degrees
        rate = hardware.flops * hardware.efficiency
        if self.work.precision == "fp32":
            rate /= hardware.fp32_slowdown
        flops = max(pieces.flops)
        stage = pieces.flops.index(flops)
        per_token = flops / rate
        fixed = hardware.overhead_tokens * per_token * degrees.tensor

        if degrees.tensor > 1:
            count = tensor_reductions(pieces, stage)
            size = 2 * count * self.work.shape.hidden * self.work.value_bytes
            per_token += size * (1 - 1 / degrees.tensor) / self._link(degrees.tensor)
            fixed += count * self._latency_s("tensor") * math.log2(2 * degrees.tensor)
        if degrees.sequence > 1:
            layers, part = pieces.layers[stage], pieces.slices[-1]
            size = layers * attention_bytes(pieces, part)
            per_token += size * (1 - 1 / degrees.sequence) / self._link(self.layout.cell)
            fixed += layers * 4 * self._latency_s("sequence") * math.log2(2 * degrees.sequence)
            # Attention is split by heads, so ranks wait for the one with the most.
            spare = ceil_div(part.heads, degrees.sequence) * degrees.sequence - part.heads
            attention = 6 * self.work.spec.data.seq_len * self.work.shape.head_dim
            per_token += layers * spare * attention / rate
        turns = len(pieces.stages) // degrees.pipeline
        if degrees.pipeline > 1:
            fixed += turns * self._latency_s("pipeline")
        return per_token, fixed, (sum(pieces.flops) / (flops or 1) - 1) / turns

    @cached_property
    def _transfer_s(self) -> float:
        """For a token on every rank: between stages, and on the uplink that a block shares."""
        seconds = self.tokens.busiest / self.hardware.cross_block
        if (stages := self.pieces.pipeline) > 1:
            size = self.work.shape.hidden * self.work.value_bytes
            seconds += size * len(self.pieces.stages) / stages / self._shard_link
        return seconds

    @cached_property
    def _sync_s(self) -> tuple[float, float]:
        """To reduce the gradients, and to gather the parameters."""
        work, hardware, layout = self.work, self.hardware, self.layout
        members, islands = max(layout.island_sizes), len(layout.islands)
        buckets = math.ceil(4 * self.pieces.largest / (self.bucket_cap_mb * MIB))
        per_byte = self.pieces.largest * (1 - 1 / members) / self._shard_link
        waits = buckets * hardware.latency_s * math.log2(members)
        reduce = per_byte * work.grad_sync_bytes + waits
        across = self.gradients.busiest / hardware.cross_block
        across += buckets * 2 * (islands - 1) * hardware.cross_block_latency_s
        # One bucket crosses while the next is reduced in the block.
        reduce = max(reduce, across) + min(reduce, across) / max(1, buckets)
        if work.spec.distopt.shard == "none":
            return reduce + per_byte * work.grad_sync_bytes + waits, 0.0
        return reduce, per_byte * work.param_sync_bytes + waits

    @property
    def _shard_link(self) -> float:
        one_node = self.layout.seating.one_node_per_block
        return self.hardware.in_node if one_node else self.hardware.in_block

    def _link(self, ranks: int) -> float:
        in_node = self.layout.seating.in_nodes(ranks)
        return self.hardware.in_node if in_node else self.hardware.in_block

    def _latency_s(self, kind: str) -> float:
        crosses = kind in self.tokens.kinds
        return self.hardware.cross_block_latency_s if crosses else self.hardware.latency_s


def _exposed(seconds: float, beside: float) -> float:
    """What is left of communication that runs beside a pass. One bucket's always is."""
    return max(seconds - constants.OVERLAP * beside, seconds / constants.BUCKETS)
