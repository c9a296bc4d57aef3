"""A whole model with its first weights, for an unlisted family and for the judge."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from skerry_worker.errors import InputError
from skerry_worker.runtime.models.blueprint import Blueprint, auto_class
from skerry_worker.runtime.models.files import refuse_dropped
from skerry_worker.runtime.models.quantized import quantization_of
from skerry_worker.runtime.models.stored import stored_tensors
from skerry_worker.runtime.models.weights import (
    BuiltWeights,
    StoredWeights,
    WeightSource,
    derive_seed,
    first_weights,
)


def load_whole(blueprint: Blueprint, seed: int, dtype: torch.dtype = torch.float32) -> Any:
    """On the CPU, by transformers' own means: in `dtype` if that loses no bit, or else in fp32.

    In the files' own type the weights are their mapped pages, which a node's ranks share.
    """
    if (folder := blueprint.folder(weights=True)) is None:
        model = BuiltWeights(blueprint, seed).model
        if blueprint.family:
            _fill(model, first_weights(blueprint, seed), dict(model.named_parameters()))
        return model
    if quantization_of(folder):  # transformers would keep it so, or need a GPU
        weights = first_weights(blueprint, seed)
        model = _hollow(blueprint, seed, weights)
        return _fill(model, weights, dict(model.named_parameters()))
    torch.default_generator.manual_seed(derive_seed(seed))
    blueprint.check_files(blueprint.outline, weights=True)
    model, report = auto_class(type(blueprint.config)).from_pretrained(
        folder,
        config=blueprint.config,
        dtype=dtype if _is_stored_in_bf16(folder) else torch.float32,
        use_safetensors=True,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    mismatched = {key for key, *_ in report["mismatched_keys"] if key not in blueprint.stored_rows}
    if lacking := sorted({*report["missing_keys"], *mismatched}):
        message = f"the model's files have no {lacking[0]} of the size that the config gives it."
        raise InputError(blueprint.field, message)
    refuse_dropped(report["unexpected_keys"], model, blueprint.sets_layers)
    if blueprint.new_tokens:
        model.tie_weights()
        _fill(model, first_weights(blueprint, seed), blueprint.token_tables)
    return model


def load_lazily(
    blueprint: Blueprint, seed: int, dtype: torch.dtype
) -> tuple[Any, WeightSource | None]:
    """The model without its parameters' values, and where to read them one by one. Files that
    need more than that, and a new model, give what `load_whole` does, and None."""
    if blueprint.spec.name:
        weights = first_weights(blueprint, seed)
        if isinstance(weights, StoredWeights) and _is_plain(weights):
            return _hollow(blueprint, seed, weights), weights
    return load_whole(blueprint, seed, dtype), None


def _is_plain(weights: StoredWeights) -> bool:
    """Whether the files hold each tensor once, and nothing that needs transformers' judgment."""
    names, model = weights.names, weights.skeleton
    unused = [names.target(key).name for key in weights.stored.keys() - names.targets.keys()]
    try:
        refuse_dropped(unused, model, weights.blueprint.sets_layers)
    except InputError:
        return False
    converted = {names.unit_of(name) for name in names.conversions}
    counts = {name: len(names.keys_of(name)) for name in model.state_dict()}
    return all(n == 1 or (not n and names.unit_of(name) in converted) for name, n in counts.items())


def _hollow(blueprint: Blueprint, seed: int, weights: WeightSource) -> Any:
    """On the CPU, with its buffers. Each parameter is a single zero, repeated."""

    def to_meta(_: nn.Module, __: str, parameter: nn.Parameter | None) -> Any:
        if parameter is None or parameter.is_meta:  # such as one that is being tied
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):
        model = BuiltWeights(blueprint, seed).model
    zeros = {
        p: nn.Parameter(torch.zeros((), dtype=p.dtype).expand(p.shape), p.requires_grad)
        for p in model.parameters()
    }
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, zeros[parameter])
    stored = dict(model.named_buffers()).keys() & model.state_dict().keys()
    return _fill(model, weights, stored).eval()


def _fill(model: Any, weights: WeightSource, names: Iterable[str]) -> Any:
    for name in names:
        tensor = model.get_parameter_or_buffer(name)
        tensor.data = weights.whole(name).to(tensor.dtype, copy=True)
    return model


def _is_stored_in_bf16(folder: Path) -> bool:
    """By the files themselves, since a config's `dtype` is often not theirs."""
    return {t.dtype for t in stored_tensors(folder).values() if "F" in t.dtype} == {"BF16"}
