"""What a job trains, by the names of a whole model. It needs no weights."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from fnmatch import translate
from typing import Any

import torch
from torch import Tensor

from skerry.spec import JobSpec
from skerry_worker.errors import InputError
from skerry_worker.runtime.lora.targets import Target, candidates, named_by, with_keys
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.overrides import did_you_mean
from skerry_worker.runtime.models.trial import try_out
from skerry_worker.runtime.models.weights import derive_seed


@dataclass(frozen=True)
class NewRows:
    """Those of new tokens in a frozen table. Their values take the place of the table's own."""

    weight: str
    """The embedding's name, or that of an output layer which is not tied to it."""
    ids: tuple[int, ...]
    width: int

    @property
    def module(self) -> str:
        return self.weight.rpartition(".")[0]

    @property
    def name(self) -> str:
        """Among a rank's pieces, in checkpoints, and in peft's files."""
        return f"{self.module}.token_adapter.trainable_tokens_delta"

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.ids), self.width])

    def merged(self, table: Tensor, rows: Tensor) -> Tensor:
        return table.index_copy(0, torch.tensor(self.ids), rows)


@dataclass(frozen=True)
class Selection:
    trained: frozenset[str]
    """Names of the model's own parameters (a tied one by its first), adapters and new rows."""
    targets: list[Target]
    new_rows: list[NewRows]
    seed: int
    given: dict[str, Tensor] = field(default_factory=dict)
    """By name, what `lora.adapter` holds."""

    def first_values(self, target: Target) -> tuple[Tensor, Tensor]:
        """Of A and B, whole and in fp32. No layout changes them."""
        a, b = target.names
        if a in self.given:
            return self.given[a].float(), self.given[b].float()
        return target.drawn(torch.Generator().manual_seed(derive_seed(self.seed, a)))

    def peft_settings(self) -> dict[str, Any]:
        """The entries of peft's `LoraConfig` that make just this adapter, by whole names."""
        targets = self.targets
        rank, alpha = Counter((t.rank, t.alpha) for t in targets).most_common(1)[0][0]
        return {
            "r": rank,
            "lora_alpha": alpha,
            "target_modules": [t.peft_name for t in targets if t.kind != "parameter"],
            "target_parameters": [t.peft_name for t in targets if t.kind == "parameter"] or None,
            "rank_pattern": {t.peft_name: t.rank for t in targets if t.rank != rank},
            "alpha_pattern": {t.peft_name: t.alpha for t in targets if t.alpha != alpha},
            "fan_in_fan_out": all(t.kind == "linear" and t.transposed for t in targets),
            "trainable_token_indices": {r.module: list(r.ids) for r in self.new_rows} or None,
        }


def select(spec: JobSpec, blueprint: Blueprint) -> Selection:
    model = blueprint.skeleton()
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    first = {name: first_names[p] for name, p in model.named_parameters(remove_duplicate=False)}
    reached = _reached_by_text(model, blueprint)
    possible = candidates(model, {name for name in first if first[name] in reached})
    targets = named_by(spec.lora, model, possible) if spec.lora else []

    added = [name for target in targets for name in target.names]
    frozen = {first.get(name, name) for name in _matched(spec.model.freeze, [*first, *added])}
    for target in targets:
        if first[target.weight] in frozen:
            frozen.update(target.names)
    # One whose zero matrix stays zero would never change anything.
    targets = [t for t in targets if t.names[t.kind != "embedding"] not in frozen]
    own = set() if spec.lora else reached - frozen
    new_rows = _new_rows(model, (), first_names, own)
    _refuse_tables(targets, new_rows, first)

    adapters = {name for target in targets for name in target.names} - frozen
    trained = own | adapters | {rows.name for rows in new_rows}
    if not trained and spec.model.freeze:
        raise InputError("model.freeze", "it leaves nothing to train. Remove a pattern.")
    if not trained:
        raise InputError("lora.targets", "the model has no linear layer. Name the modules.")
    return Selection(frozenset(trained), with_keys(targets), new_rows, spec.train.seed)


def _reached_by_text(model: Any, blueprint: Blueprint) -> set[str]:
    """The parameters that a job trains without `lora` and `model.freeze`."""
    if blueprint.family:
        parts = model.get_decoder(), model.get_output_embeddings()
        used = {parameter for part in parts for parameter in part.parameters()}
        unused = {name for name, parameter in model.named_parameters() if parameter not in used}
    else:
        unused = set(try_out(model).unused)
    return {name for name, p in model.named_parameters() if p.requires_grad} - unused


def _matched(patterns: list[str], names: list[str]) -> set[str]:
    matched: set[str] = set()
    for pattern in patterns:
        if not (found := list(filter(re.compile(translate(pattern)).match, names))):
            near = (p for p in (f"{pattern}.*", f"*.{pattern}", f"*{pattern}*") if _any(p, names))
            hint = next((f" Did you mean {p}?" for p in near), did_you_mean(pattern, names))
            message = f"{pattern} matches no parameter.{hint} Their names are like {names[1]}."
            raise InputError("model.freeze", message)
        matched.update(found)
    return matched


def _any(pattern: str, names: list[str]) -> bool:
    return any(map(re.compile(translate(pattern)).match, names))


def _new_rows(
    model: Any, ids: Collection[int], names: dict[Tensor, str], trained: set[str]
) -> list[NewRows]:
    if not ids:
        return []
    tables = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    widths = {names[table]: table.shape[1] for table in tables}
    return [NewRows(name, tuple(ids), n) for name, n in widths.items() if name not in trained]


def _refuse_tables(targets: list[Target], new_rows: list[NewRows], first: dict[str, str]) -> None:
    tied = {name for pair in first.items() if pair[0] != pair[1] for name in pair}
    for target in targets:
        if target.weight in tied:
            why = "shares its weight with another layer, so its adapter could not be merged"
        elif any(rows.weight == target.weight for rows in new_rows):
            why = "trains the rows of new tokens, and can't have an adapter too"
        else:
            continue
        raise InputError("lora.targets", f"{target.module} {why}. Leave it out.")
