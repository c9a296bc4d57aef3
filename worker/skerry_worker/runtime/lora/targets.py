"""The weights that get an adapter, and how its two matrices relate to each, as in peft."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from skerry.spec.sections import LoraSpec
from skerry_worker.errors import InputError
from skerry_worker.runtime.models.overrides import did_you_mean
from skerry_worker.runtime.private.transformers_calls import stored_like

FORMER_LAYERS = {
    "mixtral": {"gate": "gate.weight", "w1": "gate_up_proj", "w3": "gate_up_proj"}
    | {"w2": "down_proj"},
    "qwen2_moe": {"gate": "gate.weight", "gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}
    | {"down_proj": "down_proj"},
}
"""These mixtures' routers and experts were once linear layers. peft still takes their names."""

MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""Their kernels read `out_proj`'s weight without calling it, so peft refuses an adapter there."""


@dataclass(frozen=True)
class Target:
    weight: str
    kind: Literal["linear", "embedding", "parameter"]
    """A `parameter` is a router's weight or a stack of experts, which no linear layer holds."""
    shape: torch.Size
    transposed: bool
    """Whether the weight's last two dimensions are [in, out]."""
    rank: int = 0
    alpha: float = 0
    key: str = ""
    """What the keys of its matrices start with in peft's files, after `base_model.model.`."""

    @property
    def module(self) -> str:
        return self.weight.rpartition(".")[0]

    @property
    def stem(self) -> str:
        return self.weight.removesuffix(".weight")

    @property
    def peft_name(self) -> str:
        """What peft's config calls it."""
        return self.weight if self.kind == "parameter" else self.module

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def names(self) -> tuple[str, str]:
        """Of A and B, among a rank's pieces and in checkpoints."""
        return self._pair(self.stem)

    @property
    def keys(self) -> tuple[str, str]:
        return self._pair(self.key)

    @property
    def shapes(self) -> tuple[torch.Size, torch.Size]:
        """A is [rank, in] and B is [out, rank], each after the number of experts, if any."""
        *stack, rows, columns = self.shape
        inputs, outputs = (rows, columns) if self.transposed else (columns, rows)
        return torch.Size([*stack, self.rank, inputs]), torch.Size([*stack, outputs, self.rank])

    def drawn(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """First values of A and B, whose product is zero."""
        a, b = map(torch.zeros, self.shapes)
        if self.kind == "embedding":
            return a, b.normal_(generator=generator)
        bound = 1 / math.sqrt(a.shape[-1])
        return a.uniform_(-bound, bound, generator=generator), b

    def merged(self, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """In the type of the three. They may be the same few of a stack's experts."""
        left, right = (a.mT, b.mT) if self.transposed else (b, a)
        add = torch.addmm if weight.ndim == 2 else torch.baddbmm
        return add(weight, left, right, alpha=self.scale)

    def to_peft(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """peft lays a stack's matrices side by side, with B's columns interleaved."""
        return (a, b) if a.ndim == 2 else (a.flatten(0, 1), b.permute(1, 2, 0).flatten(1))

    def from_peft(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        if len(self.shape) == 2:
            return a, b
        experts = self.shape[0]
        return a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)

    def _pair(self, stem: str) -> tuple[str, str]:
        if self.kind == "embedding":
            return f"{stem}.lora_embedding_A", f"{stem}.lora_embedding_B"
        return f"{stem}.lora_A.weight", f"{stem}.lora_B.weight"


def candidates(model: Any, reached: Collection[str]) -> list[Target]:
    """All that could get an adapter among the `reached` parameters, without a rank yet."""
    found = [target for target in _candidates(model) if target.weight in reached]
    is_mamba = model.config.model_type in MAMBAS
    return [target for target in found if not (is_mamba and _ends(target.module, "out_proj"))]


def _candidates(model: Any) -> Iterator[Target]:
    for name, module in model.named_modules():
        for leaf, held in module.named_parameters(recurse=False):
            weight = f"{name}.{leaf}"
            if isinstance(module, nn.Linear | Conv1D) and leaf == "weight":
                yield Target(weight, "linear", held.shape, isinstance(module, Conv1D))
            elif module is model.get_input_embeddings() and leaf == "weight":
                yield Target(weight, "embedding", held.shape, True)
            elif held.ndim == 3 and name.endswith("experts"):
                transposed = getattr(module, "is_transposed", False)
                yield Target(weight, "parameter", held.shape, transposed)
            elif held.ndim == 2 and weight.endswith((".gate.weight", ".router.weight")):
                yield Target(weight, "parameter", held.shape, False)


def named_by(lora: LoraSpec, model: Any, possible: list[Target]) -> list[Target]:
    """Those of the `possible` that `lora.targets` names."""
    former = FORMER_LAYERS.get(stored_like(model.config.model_type), {})
    head = model.get_output_embeddings()
    if lora.targets == "all-linear":
        wanted = list(former)
        linear = [target for target in possible if target.kind == "linear"]
        chosen = {t for t in linear if model.get_submodule(t.module) is not head}
    else:
        wanted, chosen = lora.targets, set()
    stacks = [target for target in possible if target.kind == "parameter"]
    halves: dict[Target, set[str]] = {}
    for name in wanted:
        stem, dot, leaf = name.rpartition(".")
        modules = [t for t in possible if t.kind != "parameter" and _ends(t.module, name)]
        now = stem + dot + former[leaf] if leaf in former else None
        renamed = [t for t in stacks if now and _ends(t.weight, now)]
        bare = name.removesuffix(".weight")
        found = modules + renamed or [t for t in stacks if _ends(t.stem, bare)]
        if not found and lora.targets != "all-linear":
            raise InputError("lora.targets", _nothing_named(name, possible))
        chosen.update(found)
        for target in renamed:
            if target.weight.endswith(".gate_up_proj"):
                halves.setdefault(target, set()).add(leaf)
    if lone := next((names for names in halves.values() if len(names) == 1), None):
        both = " and ".join(name for name in former if former[name] == "gate_up_proj")
        message = f"the experts' {both} are one matrix, so {min(lone)} alone gets no adapter."
        raise InputError("lora.targets", f"{message} Name both, or neither.")
    # Two fused layers share one adapter of twice the rank.
    ranked = [(target, 2 if target in halves else 1) for target in possible if target in chosen]
    return [replace(target, rank=lora.r * n, alpha=lora.alpha * n) for target, n in ranked]


def held_in(
    tensors: Mapping[str, Tensor], alpha: Callable[[str, int], float], possible: list[Target]
) -> list[Target]:
    """Those of the `possible` for which an adapter's `tensors` have matrices of the right size."""
    found: list[Target] = []
    for bare in reversed(possible):
        target = replace(bare, key=_key(bare, found))
        if all(key in tensors and tensors[key].ndim == 2 for key in target.keys):
            a, b = (tensors[key] for key in target.keys)
            rank = max(1, len(a) // math.prod(target.shape[:-2]))
            target = replace(target, rank=rank, alpha=alpha(target.peft_name, rank))
            wanted = target.to_peft(*(torch.empty(s, device="meta") for s in target.shapes))
            if [a.shape, b.shape] == [matrix.shape for matrix in wanted]:
                found.append(target)
    return found[::-1]


def with_keys(targets: list[Target]) -> list[Target]:
    keyed: list[Target] = []
    for target in reversed(targets):
        keyed.append(replace(target, key=_key(target, keyed)))
    return keyed[::-1]


def _key(target: Target, later: list[Target]) -> str:
    """peft wraps a module once for each of its targets, the first innermost."""
    is_inner = later and later[-1].module == target.module
    return f"{later[-1].key}.base_layer" if is_inner else target.module


def _ends(name: str, suffix: str) -> bool:
    return f".{name}".endswith(f".{suffix}")


def _nothing_named(name: str, possible: list[Target]) -> str:
    leaves = list(dict.fromkeys(t.stem.split(".")[-1] for t in possible))
    return (
        f"{name} names no module that can get an adapter.{did_you_mean(name, leaves)} "
        f"The model has {', '.join(leaves)}."
    )
