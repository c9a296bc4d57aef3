"""How fast one rank multiplies matrices."""

import time

import torch

from skerry.messages.tasks import Rate

SETTLE_S = 0.3
"""Work before and after the timed part, so that it overlaps with every other slot's work."""
MEASURE_S = 0.5


def measure_rate(device: str) -> Rate:
    torch.set_num_threads(1)
    cuda = device == "cuda"
    size, dtype = (8192, torch.bfloat16) if cuda else (512, torch.float32)
    left, right, product = torch.randn(3, size, size, dtype=dtype, device=device)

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
    return Rate(flops, 1) if cuda else Rate(flops / share, share)
