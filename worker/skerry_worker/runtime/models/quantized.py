"""Files in fp8 or MXFP4, in which some models are published, read as if they were plain."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from skerry.rules.ranges import ceil_div
from skerry_worker.errors import InputError
from skerry_worker.runtime.models.overrides import Settings
from skerry_worker.runtime.models.tensor_files import Index, Stored, by_expert, in_full, raw

SETTING = "quantization_config"
PARTS = {"fp8": ("", "_scale_inv"), "mxfp4": ("_blocks", "_scales")}
"""By method, what follows a tensor's name in the keys of its codes and of their scales."""
FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""The values of three bits. A fourth, the highest, is the sign."""


def readable(settings: Settings) -> Settings:
    """A config's quantization, if it is one of these. Otherwise nothing."""
    found = settings.get(SETTING)
    return found if isinstance(found, dict) and found.get("quant_method") in tuple(PARTS) else {}


def without_quantization(settings: Settings) -> Settings:
    return {k: v for k, v in settings.items() if k != SETTING} if readable(settings) else settings


def quantization_of(folder: Path) -> Settings:
    with suppress(OSError, ValueError, AttributeError):
        return readable(json.loads((folder / "config.json").read_bytes()))
    return {}


def quantized_keys(keys: Collection[str], method: Settings) -> dict[str, list[str]]:
    """For each quantized tensor, the keys of its codes, its scales and what else serves it."""
    if not method:
        return {}
    codes, scales = PARTS[method["quant_method"]]
    found = {}
    for name in (key.removesuffix(scales) for key in keys if key.endswith(scales)):
        of_inputs = f"{name.removesuffix('weight')}activation_scale", f"{name}_activation_scale"
        if name + codes in keys:
            found[name] = [name + codes, name + scales, *(key for key in of_inputs if key in keys)]
    return found


def dequantized(stored: dict[str, Stored], method: Settings) -> dict[str, Stored]:
    found = dict(stored)
    for name, keys in quantized_keys(stored, method).items():
        codes, scales, *_ = (found.pop(key) for key in keys)
        is_fp8 = method["quant_method"] == "fp8"
        found[name] = _fp8(codes, scales, method) if is_fp8 else _mxfp4(name, codes, scales)
    return found


@dataclass(frozen=True)
class Quantized(Stored):
    """`dtype`, `shape` and `size` are those of the plain tensor."""

    codes: Stored
    scales: Stored

    def exported_in(self, dtype: torch.dtype) -> Stored:
        return replace(self, dtype="F32", size=2 * self.size) if dtype == torch.float32 else self

    def chunks(self) -> Iterator[Any]:
        dtype = torch.float32 if self.dtype == "F32" else torch.bfloat16
        step = 1 if len(self.shape) > 2 else 2**10
        for start in range(0, self.shape[0], step):
            yield raw(self.read((slice(start, start + step),)).to(dtype))


@dataclass(frozen=True)
class Fp8(Quantized):
    block: list[int]
    """Along each dimension, how many codes share a scale."""

    def read(self, index: Index = ()) -> Tensor:
        index = in_full(index, self.shape)
        scales = self.scales.read().float().view(list(map(ceil_div, self.shape, self.block)))
        for dim, (run, size) in enumerate(zip(index, self.block, strict=True)):
            if scales.shape[dim] > 1:
                scales = scales.index_select(dim, torch.arange(run.start, run.stop) // size)
        return self.codes.read(index).float().mul_(scales)


@dataclass(frozen=True)
class Mxfp4(Quantized):
    """A layer's experts. The codes are [experts, outputs, inputs / 32, 16], two to a byte and the
    low one first, and each 32 share a power of two. The plain tensor is [experts, inputs, outputs].
    """

    def read(self, index: Index = ()) -> Tensor:
        signed = torch.tensor([*FP4, *(-v for v in FP4)])
        of_bytes = torch.cartesian_prod(signed, signed).flip(1)

        def expert(number: int) -> Tensor:
            one = (slice(number, number + 1),)
            values = of_bytes[self.codes.read(one)[0].int()].flatten(2)
            values *= (self.scales.read(one)[0, ..., None] - 127.0).exp2()
            return values.flatten(1).T

        return by_expert(expert, index, self.shape)


def _fp8(codes: Stored, scales: Stored, method: Settings) -> Stored:
    shape, grid = codes.shape, scales.shape
    if prod(grid) == 1:
        block = shape
    elif len(shape) == 3 and prod(grid) == shape[0]:  # a scale for each expert
        block = [1, *shape[1:]]
    else:
        block = [*[1] * (len(shape) - 2), *(method.get("weight_block_size") or (128, 128))]
    is_sound = len(block) == len(shape) and all(type(n) is int and n > 0 for n in block)
    is_sound = is_sound and prod(map(ceil_div, shape, block)) == prod(grid)
    _check(codes, is_sound and codes.dtype == "F8_E4M3" and scales.dtype in ("F32", "F16", "BF16"))
    return Fp8(codes.key, "BF16", shape, codes.file, 0, 2 * prod(shape), codes, scales, block)


def _mxfp4(name: str, codes: Stored, scales: Stored) -> Stored:
    is_sound = len(scales.shape) == 3 and codes.shape == [*scales.shape, 16]
    _check(codes, is_sound and codes.dtype == scales.dtype == "U8")
    experts, outputs, groups = scales.shape
    shape = [experts, 32 * groups, outputs]
    return Mxfp4(name, "BF16", shape, codes.file, 0, 2 * prod(shape), codes, scales)


def _check(codes: Stored, is_sound: bool) -> None:
    if not is_sound:
        message = f"{codes.key} is not quantized as its config.json says."
        raise InputError("model.name", f"{message} Dequantize the model, and save it in bf16.")
