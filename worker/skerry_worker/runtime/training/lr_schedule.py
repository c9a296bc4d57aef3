"""The learning rate of each step."""

import math

from skerry.spec.sections import OptimizerSpec


def learning_rate(optimizer: OptimizerSpec, step: int, steps: int) -> float:
    """Steps count from 1."""
    peak, warmup, floor = optimizer.lr, optimizer.warmup_steps, optimizer.min_lr_ratio
    if step <= warmup:
        return peak * step / warmup
    way = (step - 1 - warmup) / (steps - warmup)
    left = {"constant": 1, "linear": 1 - way, "cosine": (1 + math.cos(math.pi * way)) / 2}
    return peak * (floor + (1 - floor) * left[optimizer.schedule])
