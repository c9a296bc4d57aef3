"""How fast one rank multiplies matrices."""

import time
from collections.abc import Callable
from typing import Any

SETTLE_S = 0.3
"""Work before and after the timed part, so that it overlaps with every other slot's work."""
MEASURE_S = 0.5

# Dense bf16 TFLOP/s from the data sheets. The first name that a GPU's name contains counts.
PEAK_TFLOPS = {
    "B200": 2250,
    "H200": 989,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H800": 989,
    "A100": 312,
    "A800": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "A10G": 70,
    "A10": 125,
    "RTX A6000": 155,
    "RTX 4090": 165,
    "RTX 3090": 71,
}
SUSTAINED = 0.65
"""About the share of its peak that a GPU holds in large products."""


def listed_flops(gpu_name: str) -> float | None:
    words = f" {gpu_name.replace('-', ' ').replace('GH200', 'H200').replace('GB200', 'B200')} "
    peak = next((peak for name, peak in PEAK_TFLOPS.items() if f" {name} " in words), None)
    return peak and peak * 1e12 * SUSTAINED


def matmul_flops(request: dict[str, Any], emit: Callable[[dict[str, Any]], None]) -> float:
    """A task for a child process."""
    import torch

    cuda = request["device"] == "cuda"
    size, dtype = (8192, torch.bfloat16) if cuda else (512, torch.float32)
    left, right, product = torch.randn(3, size, size, dtype=dtype, device=request["device"])

    def work(seconds: float) -> float:
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            torch.mm(left, right, out=product)
            if cuda:
                torch.cuda.synchronize()
            count += 1
        return count * 2 * size**3 / elapsed

    work(SETTLE_S)
    flops = work(MEASURE_S)
    work(SETTLE_S)
    return flops


def ready(request: None, emit: Callable[[dict[str, Any]], None]) -> None:
    """A task that ends as soon as its node's fork server is warm."""
