"""Any other causal model of transformers. Each rank holds all of it."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from skerry_worker.comm.group import Group
from skerry_worker.data.words import IGNORED_LABEL
from skerry_worker.devices import upload
from skerry_worker.errors import InputError
from skerry_worker.microbatch import Microbatch
from skerry_worker.models.attention import seed_draws
from skerry_worker.models.blueprint import Blueprint
from skerry_worker.models.pieces import Piece
from skerry_worker.models.trial import try_out
from skerry_worker.models.weights import derive_seed, is_stored_in_bf16
from skerry_worker.mp.linear import Matrix
from skerry_worker.mp.vocabulary import VocabularyLoss
from skerry_worker.pipeline.executor import Stage


def load_whole(blueprint: Blueprint, seed: int, dtype: torch.dtype = torch.float32) -> Any:
    """On the CPU, by transformers' own means: in `dtype` if that loses no bit, or else in fp32.

    In the files' own type the weights are their mapped pages, which a node's ranks share.
    """
    torch.default_generator.manual_seed(derive_seed(seed))
    if (folder := blueprint.folder(weights=True)) is None:
        return blueprint.instantiate()
    model, report = AutoModelForCausalLM.from_pretrained(
        folder,
        config=blueprint.config,
        dtype=dtype if is_stored_in_bf16(folder) else torch.float32,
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
        self,
        blueprint: Blueprint,
        device: torch.device,
        dtype: torch.dtype,
        seed: int,
        alone: Group,
    ) -> None:
        skeleton = blueprint.skeleton(dtype=dtype)
        is_rehearsal = device.type == "meta"
        self.module = model = skeleton if is_rehearsal else load_whole(blueprint, seed, dtype)
        self.hidden_size = 0  # no hidden state ever leaves the rank
        self.stages: dict[int, Stage] = {0: self._loss}
        unused, head = try_out(model)
        for name in unused:
            model.get_parameter(name).requires_grad_(False)
        for name, wanted in skeleton.named_buffers():
            model.get_buffer(name).data = model.get_buffer(name).to(wanted.dtype)
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._initial = {name: parameter.data for name, parameter in trained.items()}
        for parameter in model.parameters():
            # The optimizer gives those that train their memory.
            hollow = torch.zeros((), device=device).expand(parameter.shape)
            parameter.data = hollow if parameter.requires_grad else parameter.data.to(device, dtype)
        model.to(device)
        self._chunked_loss = None
        if head:
            layer = model.get_output_embeddings()
            matrix, vocab = Matrix(layer.weight, layer.bias), len(layer.weight)
            self._chunked_loss = VocabularyLoss(matrix, slice(0, vocab), vocab, alone, *head)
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
        for piece in self.pieces:
            load(piece.parameter, self._initial.pop(piece.name))

    def forget_initial_values(self) -> None:
        self._initial.clear()

    def _loss(self, batch: Microbatch, _: Tensor | None) -> Tensor:
        seed_draws(batch.seed, batch.ids.device)
        ids, labels = zip(*_unpack(batch), strict=True)
        flat_labels = [rows.flatten() for rows in labels]
        if self._chunked_loss:
            hidden = torch.cat([self._last_hidden(rows).flatten(0, 1) for rows in ids])
            return self._chunked_loss(hidden, torch.cat(flat_labels))
        losses = []
        for rows, targets in zip(ids, flat_labels, strict=True):
            logits = self.module(input_ids=rows, use_cache=False).logits.flatten(0, 1).float()
            losses.append(nn.functional.cross_entropy(logits, targets, reduction="sum"))
        return torch.stack(losses).double().sum()

    def _last_hidden(self, ids: Tensor) -> Tensor:
        """What the output layer is called with. It gets to see only a token of each row."""
        seen: list[Tensor] = []

        def intercept(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            seen.extend(inputs)
            return inputs[0][:, :1].detach()

        with self.module.get_output_embeddings().register_forward_pre_hook(intercept):
            self.module(input_ids=ids, use_cache=False)
        return seen[0]


def _unpack(batch: Microbatch) -> Iterator[tuple[Tensor, Tensor]]:
    """Give each document a row of its own, among others of a similar length.

    That keeps documents apart in any causal model, even one with no notion of a mask.
    """
    lengths = torch.tensor(batch.documents.lengths)
    starts, sizes = lengths.cumsum(0) - lengths, lengths.log2().ceil()
    padding = batch.ids.numel()
    ids = nn.functional.pad(batch.ids.flatten(), (0, 1))
    labels = nn.functional.pad(batch.labels.flatten(), (0, 1), value=IGNORED_LABEL)
    for size in sizes.unique():
        similar = sizes == size
        column = torch.arange(int(lengths[similar].max()))
        tokens = (starts[similar, None] + column).where(column < lengths[similar, None], padding)
        tokens = upload(tokens, ids.device)
        yield ids[tokens], labels[tokens]
