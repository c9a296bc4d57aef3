"""Any other causal model of transformers. Each rank holds all of it."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from shutil import move
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from skerry_worker.data.words import IGNORED_LABEL
from skerry_worker.errors import InputError
from skerry_worker.microbatch import Microbatch
from skerry_worker.models.attention import seed_draws
from skerry_worker.models.blueprint import Blueprint
from skerry_worker.models.pieces import Piece, Publish
from skerry_worker.models.weights import derive_seed
from skerry_worker.pipeline.executor import Stage


def load_whole(blueprint: Blueprint, seed: int) -> Any:
    """In fp32 on the CPU, by transformers' own means."""
    torch.default_generator.manual_seed(derive_seed(seed))
    if (folder := blueprint.folder(weights=True)) is None:
        return blueprint.instantiate()
    model, report = AutoModelForCausalLM.from_pretrained(
        folder,
        config=blueprint.config,
        dtype=torch.float32,
        use_safetensors=True,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    if lacking := sorted(
        {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    ):
        message = f"the model's files have no {lacking[0]} of the size that the config gives it."
        raise InputError(blueprint.field, message)
    return model


class WholeModel:
    def __init__(
        self, blueprint: Blueprint, device: torch.device, dtype: torch.dtype, seed: int
    ) -> None:
        self.module = model = load_whole(blueprint, seed)
        self.blueprint, self.seed = blueprint, seed
        self.hidden_size = 0  # no hidden state ever leaves the rank
        self.stages: dict[int, Stage] = {0: self._loss}
        for name in _unused(load_whole(blueprint, seed)):  # on a copy: a forward pass can alter it
            model.get_parameter(name).requires_grad_(False)
        for name, wanted in blueprint.skeleton(dtype=dtype).named_buffers():
            model.get_buffer(name).data = model.get_buffer(name).to(wanted.dtype)
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        for parameter in model.parameters():
            if parameter.requires_grad:  # the optimizer gives these their memory
                parameter.data = torch.zeros(()).expand(parameter.shape)
            else:
                parameter.data = parameter.data.to(dtype)
        model.to(device)
        self.pieces = [
            Piece(p, name, p.shape, 0, slice(0, len(p) if p.ndim else 1), "none")
            for name, p in trained.items()
        ]
        kinds = model._no_split_modules or ()
        self.layers = [module for module in model.modules() if type(module).__name__ in kinds]
        self.units = [
            (layer, [p for p in layer.parameters() if p.requires_grad]) for layer in self.layers
        ]
        in_layers = {parameter for _, held in self.units for parameter in held}
        self.units.append((model, [p for p in trained.values() if p not in in_layers]))

    def initial_values(self, load: Callable[[nn.Parameter, Tensor], None]) -> None:
        source = load_whole(self.blueprint, self.seed)
        for piece in self.pieces:
            load(piece.parameter, source.get_parameter(piece.name).detach())

    def write_weights(self, publish: Publish) -> None:
        # Out of the flat buffer, or transformers would take them all for one tied tensor.
        for piece in self.pieces:
            piece.parameter.data = piece.parameter.data.clone()
        with tempfile.TemporaryDirectory() as folder:
            self.module.save_pretrained(folder, max_shard_size="4GB")
            for file in Path(folder).glob("*.safetensors*"):
                with publish(file.name) as path:
                    move(file, path)

    def _loss(self, batch: Microbatch, _: Tensor | None) -> Tensor:
        seed_draws(batch.seed, batch.ids.device)
        losses = []
        for ids, labels in _unpack(batch):
            logits = self.module(input_ids=ids, use_cache=False).logits.flatten(0, 1).float()
            losses.append(nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum"))
        return torch.stack(losses).double().sum()


def _unpack(batch: Microbatch) -> Iterator[tuple[Tensor, Tensor]]:
    """Give each document a row of its own, among others of a similar length.

    That keeps documents apart in any causal model, even one with no notion of a mask.
    """
    lengths = [length for sample in batch.documents for length in sample]
    documents = zip(*(x.flatten().split(lengths) for x in (batch.ids, batch.labels)), strict=True)
    by_size: dict[int, list[tuple[Tensor, Tensor]]] = {}
    for ids, labels in documents:
        by_size.setdefault((len(ids) - 1).bit_length(), []).append((ids, labels))
    for similar in by_size.values():
        yield (
            nn.utils.rnn.pad_sequence([ids for ids, _ in similar], True),
            nn.utils.rnn.pad_sequence([labels for _, labels in similar], True, IGNORED_LABEL),
        )


def _unused(model: Any) -> list[str]:
    """AdamW leaves alone what has no gradient, such as a vision tower in a job on text."""
    logits = model.eval()(input_ids=torch.zeros(1, 4, dtype=torch.long), use_cache=False).logits
    seen, frontier = set(), [logits.grad_fn]
    while frontier:
        if (node := frontier.pop()) is not None and node not in seen:
            seen.add(node)
            frontier += [parent for parent, _ in node.next_functions]
    used = {node.variable for node in seen if hasattr(node, "variable")}
    # Other tokens reach other experts.
    return [name for name, p in model.named_parameters() if p not in used and "expert" not in name]
