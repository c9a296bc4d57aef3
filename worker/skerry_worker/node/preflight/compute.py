"""How fast one rank multiplies matrices."""

import time
from collections.abc import Callable
from typing import Any

SETTLE_S = 0.3
"""Work before and after the timed part, so that it overlaps with every other slot's work."""
MEASURE_S = 0.5


def matmul_flops(request: dict[str, Any], emit: Callable[[dict[str, Any]], None]) -> Any:
    """A task for a child process. On a CPU: the rate of a whole core, and its share of one."""
    import torch

    torch.set_num_threads(1)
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
    began, used = time.perf_counter(), time.thread_time()
    flops = work(MEASURE_S)
    share = min(1, (time.thread_time() - used) / (time.perf_counter() - began))
    work(SETTLE_S)
    return flops if cuda else [flops / share, share]


def ready(request: None, emit: Callable[[dict[str, Any]], None]) -> None:
    """A task that ends as soon as its node's fork server is warm."""
