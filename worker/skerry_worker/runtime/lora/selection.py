"""What a job trains, by the names of a whole model. It needs no weights."""

import fnmatch
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from skerry.spec import JobSpec
from skerry_worker.errors import InputError
from skerry_worker.runtime.lora.adapter_files import ROWS, StoredAdapter, other_model
from skerry_worker.runtime.lora.targets import Target, candidates, held_in, named_by, with_keys
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.families import decoder_of
from skerry_worker.runtime.models.overrides import Settings, did_you_mean
from skerry_worker.runtime.models.trial import try_out
from skerry_worker.runtime.models.weights import derive_seed, first_weights


@dataclass(frozen=True)
class NewRows:
    """Those of new tokens in a frozen table. Their values take the place of the table's own."""

    weight: str
    """The embedding's name, or that of an output layer which is not tied to it."""
    ids: range
    width: int

    @property
    def module(self) -> str:
        return self.weight.rpartition(".")[0]

    @property
    def name(self) -> str:
        """Among a rank's pieces, in checkpoints, and in peft's files."""
        return self.module + ROWS

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.ids), self.width])

    def merged(self, table: Tensor, rows: Tensor) -> Tensor:
        return table.slice_scatter(rows, 0, self.ids.start, self.ids.stop)


@dataclass(frozen=True)
class Selection:
    trained: frozenset[str]
    """Names of the model's own parameters (a tied one by its first), adapters and new rows."""
    targets: list[Target]
    new_rows: list[NewRows]
    blueprint: Blueprint
    seed: int
    given: dict[str, Tensor]
    """By peft's keys, what `lora.adapter` holds."""

    def first_values(self, target: Target) -> tuple[Tensor, Tensor]:
        """Of A and B, whole and in fp32. No layout changes them."""
        if self.given:
            return target.from_peft(*(self.given[key].float() for key in target.keys))
        seed = derive_seed(self.seed, target.names[0])
        return target.drawn(torch.Generator().manual_seed(seed))

    def first_rows(self, rows: NewRows) -> Tensor:
        if rows.name in self.given:
            return self.given[rows.name].float()
        run = slice(rows.ids.start, rows.ids.stop)
        return first_weights(self.blueprint, self.seed).part(rows.weight, (run,))

    def peft_settings(self) -> Settings:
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
    model = blueprint.outline
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    first = {name: first_names[p] for name, p in model.named_parameters(remove_duplicate=False)}
    reached = _reached_by_text(model, blueprint)
    possible = candidates(model, {name for name in first if first[name] in reached})
    given: dict[str, Tensor] = {}
    if spec.lora and spec.lora.adapter:
        stored = StoredAdapter.read(spec.lora, blueprint)
        given = stored.without({name for name in first if first[name] not in reached})
        targets = held_in(given, stored.alpha, possible)
        if "targets" in spec.lora.model_fields_set:
            _refuse_others(named_by(spec.lora, model, possible), targets)
    else:
        targets = named_by(spec.lora, model, possible) if spec.lora else []

    added = [name for target in targets for name in target.names]
    frozen = {first.get(name, name) for name in _matched(spec.model.freeze, [*first, *added])}
    for target in targets:
        if first[target.weight] in frozen:
            frozen.update(target.names)
    if not given:  # one whose zero matrix stays zero would never change anything
        targets = with_keys([t for t in targets if t.names[t.kind != "embedding"] not in frozen])
    own = set() if spec.lora else reached - frozen
    new_rows = [
        NewRows(name, blueprint.new_tokens, table.shape[1])
        for name, table in model.named_parameters()
        if blueprint.token_tables.get(name) == 0 and table.ndim == 2 and name in reached - own
    ]
    _refuse_unused(given, targets, new_rows)
    _refuse_tables(targets, new_rows, first)

    adapters = {name for target in targets for name in target.names} - frozen
    trained = own | adapters | {rows.name for rows in new_rows}
    if not trained and spec.model.freeze:
        raise InputError("model.freeze", "it leaves nothing to train. Remove a pattern.")
    if spec.lora and not targets and spec.model.freeze:  # peft's files can't hold new rows alone
        message = "it leaves no weight with an adapter. To train only the new tokens, remove lora"
        raise InputError("model.freeze", f'{message} and write ["*"].')
    if not trained or (spec.lora and not targets):
        raise InputError("lora.targets", "the model has no linear layer. Name the modules.")
    return Selection(frozenset(trained), targets, new_rows, blueprint, spec.train.seed, given)


def _reached_by_text(model: Any, blueprint: Blueprint) -> set[str]:
    """The parameters that a job trains without `lora` and `model.freeze`."""
    if blueprint.family:
        parts = decoder_of(model), model.get_output_embeddings()
        used = {parameter for part in parts for parameter in part.parameters()}
        unused = {name for name, parameter in model.named_parameters() if parameter not in used}
    else:
        unused = set(try_out(model).unused)
    return {name for name, p in model.named_parameters() if p.requires_grad} - unused


def _matched(patterns: list[str], names: list[str]) -> set[str]:
    matched: set[str] = set()
    for pattern in patterns:
        if not (found := fnmatch.filter(names, pattern)):
            wider = f"{pattern}.*", f"*.{pattern}", f"*{pattern}*"
            near = (p for p in wider if fnmatch.filter(names, p))
            hint = next((f" Did you mean {p}?" for p in near), did_you_mean(pattern, names))
            message = f"{pattern} matches no parameter.{hint} Their names are like {names[1]}."
            raise InputError("model.freeze", message)
        matched.update(found)
    return matched


def _refuse_others(named: list[Target], held: list[Target]) -> None:
    if others := {t.peft_name for t in named} ^ {t.peft_name for t in held}:
        message = f"lora.adapter sets them, and differs from these in {min(others)}. Remove this."
        raise InputError("lora.targets", message)


def _refuse_unused(
    given: dict[str, Tensor], targets: list[Target], new_rows: list[NewRows]
) -> None:
    used = {key for target in targets for key in target.keys}
    used |= {rows.name for rows in new_rows if given.get(rows.name, rows).shape == rows.shape}
    if key := next((key for key in given if key not in used), None):
        size = list(given[key].shape)
        raise other_model(f"its {key} of size {size} fits nothing that text reaches in this one")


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
