"""A job with its device and number types settled: all that is known before a layout is chosen."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Literal, Self

from skerry.cluster import Node
from skerry.messages.shape import ModelShape
from skerry.rules.merges import Merging
from skerry.rules.replicas import Dtypes, Precision, is_narrow, wire_bytes
from skerry.spec import JobSpec
from skerry_service.planning.blocks import device_on
from skerry_service.planning.gpus import fastest_flops, has_bf16
from skerry_service.planning.hardware import Device, Hardware, Speeds, hardware

BYTES = {"fp32": 4, "bf16": 2}
USUAL_STEPS = 10_000
"""Stands for the length of a job that counts epochs, since a plan reads no data."""

Change = Mapping[str, str | float | bool]
"""Settings of a spec, by their dotted paths."""


def with_change(spec: JobSpec, change: Change) -> JobSpec:
    """A copy, which is not validated again."""
    for path, value in change.items():
        name, key = path.split(".")
        spec = spec.model_copy(update={name: getattr(spec, name).model_copy(update={key: value})})
    return spec


def is_exact(spec: JobSpec) -> bool:
    """Whether blocks carry nothing from one exchange to the next."""
    distopt = spec.distopt
    return distopt.cross_block_every == 1 and not is_narrow(distopt.cross_block_dtype or "fp32")


@dataclass(frozen=True)
class Workload:
    spec: JobSpec
    shape: ModelShape
    device: Device
    precision: Precision
    hardware: Hardware

    @classmethod
    def on(cls, nodes: list[Node], spec: JobSpec, shape: ModelShape, speeds: Speeds) -> Self:
        device, precision = device_on(nodes, spec.resources.device), spec.train.precision
        names = {node.gpu_name for node in nodes if node.gpus} if device == "cuda" else set()
        if precision == "auto":
            is_fast = device == "cuda" and any(map(has_bf16, names or [None]))
            precision = "bf16" if is_fast else "fp32"
        speeds = replace(speeds, flops=speeds.flops or fastest_flops(names))
        return cls(spec, shape, device, precision, hardware(device, speeds))

    def changed(self, change: Change) -> tuple[Self, str]:
        """With these settings, and those of them that are news, in words."""
        news = {path: new for path, new in change.items() if attrgetter(path)(self.spec) != new}
        words = ", ".join(f"{path}: {str(new).lower()}" for path, new in news.items())
        return replace(self, spec=with_change(self.spec, news)), words

    def settled(self) -> list[Self]:
        """With each value that `distopt.shard_params` may take, in the order to try them."""
        distopt = self.spec.distopt
        if distopt.shard_params != "auto" or distopt.shard == "none":
            return [self]
        return [self, self.changed({"distopt.shard_params": True})[0]]

    @cached_property
    def shards_params(self) -> bool:
        return self.spec.distopt.shard_params is True

    @cached_property
    def shard(self) -> Literal["block", "all", "none"]:
        """This and the next: layouts are weighed with `auto` at its plainest."""
        return self.spec.distopt.sharding

    @cached_property
    def overlaps_params(self) -> bool:
        return self.spec.distopt.overlap_param_sync is True

    @cached_property
    def steps(self) -> int:
        return self.spec.train.steps or USUAL_STEPS

    @cached_property
    def merging(self) -> Merging | None:
        """None unless blocks are to train apart before the job ends."""
        merging = Merging.of(self.spec, self.steps)
        is_late = self.spec.train.steps and merging.warmup >= self.steps
        return merging if merging.every > 1 and not is_late else None

    @cached_property
    def dtypes(self) -> Dtypes:
        return Dtypes.of(self.spec.distopt, self.precision)

    @cached_property
    def value_bytes(self) -> int:
        """Of a parameter or an activation."""
        return BYTES[self.precision]

    @cached_property
    def grad_sync_bytes(self) -> int:
        return BYTES[self.dtypes.grad_sync]

    @cached_property
    def twin_sync_bytes(self) -> float:
        return wire_bytes(self.dtypes.cross_block)

    @cached_property
    def param_sync_bytes(self) -> int:
        return BYTES[self.dtypes.param_sync]

    @cached_property
    def forward_passes(self) -> int:
        """Through each layer, for one backward pass."""
        return 2 if self.spec.train.activation_checkpointing else 1
