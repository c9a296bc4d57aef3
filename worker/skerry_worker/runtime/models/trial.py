"""Finds out what an unlisted model does with a few tokens, without its weights.

Which parameters does text reach, and what happens to the output layer's logits?
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

TOKENS = 4


class Head(NamedTuple):
    """A linear output layer, whose logits are then scaled and bounded."""

    scale: float
    cap: float | None


class Findings(NamedTuple):
    unused: list[str]
    """AdamW leaves alone what has no gradient, such as a vision tower in a job on text."""
    head: Head | None
    """None where the model does more to its logits, so that only it can compute them."""


def try_out(model: Any) -> Findings:
    """On a copy, since a forward pass can alter a model."""
    hollow, given = _hollow_copy(model).eval(), []

    def put_out_a_ramp(_: nn.Module, __: Any, logits: Tensor) -> Tensor:
        ramp = torch.linspace(-50, 50, logits.numel())
        ramp[0], ramp[1] = 2**-12, 2**40  # where any cap is straight, and where it is flat
        given.append(ramp.view(logits.shape))
        return logits.nan_to_num() * 0 + given[-1]

    if type(layer := hollow.get_output_embeddings()) is nn.Linear:
        layer.register_forward_hook(put_out_a_ramp)
    logits = hollow(input_ids=torch.zeros(1, TOKENS, dtype=torch.long), use_cache=False).logits
    used = _leaves(logits)
    # Other tokens reach other experts.
    unused = [n for n, p in hollow.named_parameters() if p not in used and "expert" not in n]
    is_plain = [ramp.shape for ramp in given] == [logits.shape] and logits.shape[1] == TOKENS
    head = _fit(given[0].flatten(), logits.detach().flatten()) if is_plain else None
    return Findings(unused, head)


def _hollow_copy(model: Any) -> Any:
    """In fp32 on the CPU, with all parameters in one buffer of zeros."""
    zeros = torch.zeros(max(parameter.numel() for parameter in model.parameters()))
    stand_ins: dict[int, Tensor] = {
        id(p): nn.Parameter(zeros[: p.numel()].view(p.shape), p.requires_grad)
        for p in model.parameters()
    }
    for buffer in model.buffers():
        real = torch.zeros_like(buffer, device="cpu") if buffer.is_meta else buffer.clone()
        stand_ins[id(buffer)] = real.float() if real.is_floating_point() else real
    return copy.deepcopy(model, stand_ins)


def _leaves(output: Tensor) -> set[Tensor]:
    seen, frontier = set(), [output.grad_fn]
    while frontier:
        if (node := frontier.pop()) is not None and node not in seen:
            seen.add(node)
            frontier += [parent for parent, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def _fit(ramp: Tensor, logits: Tensor) -> Head | None:
    scale, far = (logits[0] / ramp[0]).item(), logits[1].item()
    cap = far if far < scale * ramp[1] / 2 else None
    expected = torch.tanh(ramp * scale / cap) * cap if cap else ramp * scale
    return Head(scale, cap) if torch.allclose(logits.float(), expected, rtol=1e-5, atol=0) else None
