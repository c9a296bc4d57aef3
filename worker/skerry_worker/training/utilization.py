"""Model FLOPs utilization: the share of the GPUs' peak that the model's own products use."""

from typing import Any

import torch

from skerry_worker.models.blueprint import Blueprint
from skerry_worker.models.shape import measure
from skerry_worker.peaks import peak_flops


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
    if (peak := peak_flops(name)) is None:
        return None
    seq_len = job["spec"]["data"]["seq_len"]
    tokens = job["spec"]["train"]["global_batch_size"] * seq_len
    total_peak = peak * len(job["plan"]["ranks"])
    return tokens * flops_per_token(measure(blueprint), seq_len) / total_peak
