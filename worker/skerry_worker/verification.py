"""Compares a finished job with the one-process reference, for `skerry verify`."""

import math
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from skerry_worker import reference, tasks
from skerry_worker.models.blueprint import Blueprint


def dropout_in_use(spec: dict[str, Any], storage: str) -> list[str]:
    """The config's settings that must be 0 for two layouts to agree."""
    settings = Blueprint.read(spec["model"], storage).config.to_dict()
    return [k for k, rate in settings.items() if "drop" in k and isinstance(rate, float) and rate]


def differences(
    spec: dict[str, Any], storage: str, steps: list[dict[str, Any]], model: Path
) -> dict[str, dict[str, Any]]:
    """For loss, gradient norm and weights: the largest difference, and where it is."""
    logging.disable_progress_bar()
    dataset = tasks.prepare({"spec": spec, "storage": storage}, print)
    expected = reference.train(spec, dataset, storage)
    found = {}
    for key, wanted in (("loss", expected.losses), ("grad_norm", expected.grad_norms)):
        gaps = {
            f"step {step['step']}": _relative(step[key], value)
            for step, value in zip(steps, wanted, strict=True)
        }
        found[key] = _largest(gaps)
    trained = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).state_dict()
    found["weights"] = _largest(
        {
            name: (trained[name] - weight).abs().nan_to_num(torch.inf).max().item()
            for name, weight in expected.model.state_dict().items()
        }
    )
    return found


def _relative(value: float | None, expected: float) -> float:
    if value is None or not math.isfinite(expected):  # max() would pass over a NaN
        return math.inf
    return abs(value - expected) / (abs(expected) or 1)


def _largest(gaps: dict[str, float]) -> dict[str, Any]:
    where = max(gaps, key=lambda key: gaps[key])
    return {"difference": gaps[where], "where": where}
