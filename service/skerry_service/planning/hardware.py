"""Every constant of the cost model. Measured speeds replace the defaults."""

import math
from dataclasses import dataclass, replace
from typing import Literal

Device = Literal["cuda", "cpu"]

MIB = 2**20

USABLE_MEMORY = 0.95
"""The rest is lost to fragmentation."""
OVERLAP = 0.6
"""The share of a pass that hides communication: buckets are ready only as it goes."""
OVERLAP_OF_TWINS = 0.85
"""The same for parameters that cross blocks, which are all ready when the pass begins."""
GATHERS_EXPOSED = 0.1
"""The share of sharded parameters' traffic that no compute hides, such as the first layer's."""
BUCKETS = 16
"""Buckets to aim for, so that little is left to reduce when the backward pass ends."""
BUCKETS_ACROSS_BLOCKS = 32
"""Smaller ones start the slow link sooner, and keep its connections level with each other."""
BUCKET_LATENCIES = 20
"""A bucket takes at least so many of its link's latencies to send."""
SMALLEST_BUCKET_MIB = 1
PACKING, MERGING = 2, 2
"""To send an element in int8 or int4, and to merge one, takes as long as so many AdamW updates."""
UNEVEN_MICROBATCHES = 1.03
"""How much faster a size must be to win over one that divides a replica's samples."""


@dataclass(frozen=True)
class Speeds:
    """Measured on the cluster. Links are in bytes a second, each way; null is not measured."""

    flops: float | None = None
    """Of a rank's matrix products at speed 1, in its usual precision. On CPUs, with a core."""
    in_node: float | None = None
    in_block: float | None = None
    cross_block: float | None = None
    """Shared by all ranks of a block."""
    cross_block_latency_s: float | None = None
    cores: float | None = None
    """What all CPU slots get together, which is less than one each where they share cores."""


@dataclass(frozen=True)
class Hardware:
    """The first six fields are those of `Speeds`."""

    flops: float
    in_node: float
    in_block: float
    cross_block: float
    cross_block_latency_s: float
    cores: float
    latency_s: float
    """Of a collective inside a block."""
    efficiency: float
    """The share of `flops` that a whole layer reaches."""
    fp32_slowdown: float
    overhead_tokens: int
    """A microbatch's fixed cost, as the tokens that take as long."""
    microbatch_tokens: int
    """Beyond this many tokens on a rank, a larger microbatch is no faster."""
    updates_per_s: float
    """Parameters that AdamW updates."""
    largest_bucket_mib: int
    """Each bucket costs launches and a collective's latency, and a 16-bit wire a copy of it."""
    runtime_bytes: int
    """What a rank takes before it holds a model."""


DEFAULTS: dict[Device, Hardware] = {
    "cpu": Hardware(
        flops=4e10,
        in_node=1e9,
        in_block=1e9,
        cross_block=1.25e8,
        cross_block_latency_s=5e-4,
        cores=math.inf,
        latency_s=3e-4,
        efficiency=0.8,
        fp32_slowdown=1,
        overhead_tokens=24,
        microbatch_tokens=2048,
        updates_per_s=4e8,
        largest_bucket_mib=128,
        runtime_bytes=400 * MIB,
    ),
    "cuda": Hardware(
        flops=3e14,
        in_node=1.5e11,
        in_block=2.5e10,
        cross_block=3e9,
        cross_block_latency_s=2e-4,
        cores=math.inf,
        latency_s=2e-5,
        efficiency=0.6,
        fp32_slowdown=12,
        overhead_tokens=512,
        microbatch_tokens=16384,
        updates_per_s=4e10,
        largest_bucket_mib=1024,
        runtime_bytes=2048 * MIB,
    ),
}


def hardware(device: Device, speeds: Speeds) -> Hardware:
    measured = {name: value for name, value in vars(speeds).items() if value}
    return replace(DEFAULTS[device], **measured)
