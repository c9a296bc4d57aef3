"""A job with its device and number types settled: all that is known before a layout is chosen."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

from skerry.cluster import Node
from skerry.spec import JobSpec
from skerry_service.planning.facts import ModelShape, Speeds
from skerry_service.planning.hardware import Device, Hardware, hardware

BYTES = {"fp32": 4, "bf16": 2}


@dataclass(frozen=True)
class Workload:
    spec: JobSpec
    shape: ModelShape
    device: Device
    precision: Literal["fp32", "bf16"]
    hardware: Hardware

    @classmethod
    def on(cls, nodes: list[Node], spec: JobSpec, shape: ModelShape, speeds: Speeds) -> Self:
        usual: Device = "cuda" if any(node.gpus for node in nodes) else "cpu"
        device = usual if spec.resources.device == "auto" else spec.resources.device
        precision = spec.train.precision
        if precision == "auto":
            precision = "bf16" if device == "cuda" else "fp32"
        return cls(spec, shape, device, precision, hardware(device, speeds))

    @cached_property
    def value_bytes(self) -> int:
        """Of a parameter or an activation."""
        return BYTES[self.precision]

    @cached_property
    def grad_sync_bytes(self) -> int:
        return BYTES[self.spec.distopt.grad_sync_dtype]

    @cached_property
    def twin_sync_bytes(self) -> int:
        return BYTES[self.spec.distopt.cross_block_dtype or self.spec.distopt.grad_sync_dtype]

    @cached_property
    def param_sync_bytes(self) -> int:
        return BYTES[self.spec.distopt.param_sync_dtype or self.precision]

    @cached_property
    def forward_passes(self) -> int:
        """Through each layer, for one backward pass."""
        return 2 if self.spec.train.activation_checkpointing else 1
