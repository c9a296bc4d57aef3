"""A whole model with its first weights, for an unlisted family and for the judge."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from skerry_worker.errors import InputError
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.files import refuse_dropped
from skerry_worker.runtime.models.stored import stored_tensors
from skerry_worker.runtime.models.weights import BuiltWeights, Weights, derive_seed, first_weights


def load_whole(blueprint: Blueprint, seed: int, dtype: torch.dtype = torch.float32) -> Any:
    """On the CPU, by transformers' own means: in `dtype` if that loses no bit, or else in fp32.

    In the files' own type the weights are their mapped pages, which a node's ranks share.
    """
    if (folder := blueprint.folder(weights=True)) is None:
        model = BuiltWeights(blueprint, seed).model
        if blueprint.family:
            _fill(model, first_weights(blueprint, seed), dict(model.named_parameters()))
        return model
    torch.default_generator.manual_seed(derive_seed(seed))
    blueprint.check_files(blueprint.skeleton(), weights=True)
    model, report = AutoModelForCausalLM.from_pretrained(
        folder,
        config=blueprint.config,
        dtype=dtype if _is_stored_in_bf16(folder) else torch.float32,
        use_safetensors=True,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    mismatched = {key for key, *_ in report["mismatched_keys"] if blueprint.table_dim(key) is None}
    if lacking := sorted({*report["missing_keys"], *mismatched}):
        message = f"the model's files have no {lacking[0]} of the size that the config gives it."
        raise InputError(blueprint.field, message)
    refuse_dropped(report["unexpected_keys"], model, blueprint.sets_layers)
    if blueprint.new_tokens:
        model.tie_weights()
        _fill(model, first_weights(blueprint, seed), blueprint.token_tables)
    return model


def _fill(model: Any, weights: Weights, names: Iterable[str]) -> None:
    for name in names:
        tensor = model.get_parameter_or_buffer(name)
        tensor.data = weights.whole(name).to(tensor.dtype, copy=True)


def _is_stored_in_bf16(folder: Path) -> bool:
    """By the files themselves, since a config's `dtype` is often not theirs."""
    return {t.dtype for t in stored_tensors(folder).values() if "F" in t.dtype} == {"BF16"}
