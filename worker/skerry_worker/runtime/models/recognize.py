"""Finds out by trial whether a stock module computes what a fused one would. Names can't tell."""

from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import rms_norm

from skerry_worker.runtime.private import torch_calls


def as_rms_norm(module: Any) -> tuple[float, bool] | None:
    """Its epsilon, and whether it adds one to its weight. None for any other module."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    is_stock = type(module).__module__.startswith("transformers.")
    names = [name for name, _ in module.named_parameters()]
    if not is_stock or eps is None or names != ["weight"] or not _takes_one_input(module):
        return None
    weight = _ramp(-1, 2, module.weight.numel())
    x = _ramp(1, 3, 2 * len(weight)).view(2, -1)
    found = functional_call(module, {"weight": weight}, x)
    for adds_one in (False, True):
        if _agree(found, rms_norm(x, weight.shape, weight + adds_one, eps)):
            return eps, adds_one
    return None


def is_plainly_gated(mlp: Any) -> bool:
    """Whether it is `down_proj(act_fn(gate_proj(x)) * up_proj(x))`, with no bound or scale."""
    names = {name for name, _ in mlp.named_children()}
    if names != {"gate_proj", "up_proj", "down_proj", "act_fn"} or not _takes_one_input(mlp):
        return False
    bare, x = torch_calls.shallow_copy(mlp), _ramp(-100, 100, 64)
    bare.gate_proj, bare.up_proj, bare.down_proj = nn.Identity(), nn.LeakyReLU(0.5), nn.Identity()
    return _agree(bare.forward(x), mlp.act_fn(x) * bare.up_proj(x))


def _takes_one_input(module: nn.Module) -> bool:
    return len(signature(module.forward).parameters) == 1


def _ramp(first: float, last: float, steps: int) -> Tensor:
    return torch.linspace(first, last, steps, device="cpu")


def _agree(found: Tensor, expected: Tensor) -> bool:
    return torch.allclose(found, expected, rtol=1e-5, atol=1e-5)
