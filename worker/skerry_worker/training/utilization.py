"""Model FLOPs utilization: the share of the GPUs' peak that the model's own products use."""

from typing import Any

import torch

from skerry_worker.models.blueprint import Blueprint
from skerry_worker.models.shape import measure

# Dense bf16 TFLOP/s, from NVIDIA's data sheets. The first name that matches counts.
PEAKS = {
    "GB200": 2500,
    "B200": 2250,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "H800": 989,
    "A100": 312,
    "A800": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
}


def flops_per_token(shape: dict[str, Any], seq_len: int) -> float:
    """Forward and backward, with causal attention over a whole sample and nothing recomputed."""
    lookups = shape["position_parameters"] + (
        0 if shape["tied"] else shape["vocab"] * shape["hidden"]
    )
    attention = shape["layers"] * shape["heads"] * shape["head_dim"] * seq_len
    return 6.0 * (shape["parameters"] - lookups + attention)


def ideal_step_s(job: dict[str, Any], blueprint: Blueprint, device: torch.device) -> float | None:
    """A step's time at the peak. None on CPUs, and on GPUs whose peak is not known."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    if (peak := next((flops for key, flops in PEAKS.items() if key in name), None)) is None:
        return None
    seq_len = job["spec"]["data"]["seq_len"]
    tokens = job["spec"]["train"]["global_batch_size"] * seq_len
    total_peak = peak * 1e12 * len(job["plan"]["ranks"])
    return tokens * flops_per_token(measure(blueprint), seq_len) / total_peak
