"""Any other causal model of transformers. Each rank holds all of it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from skerry_worker.runtime.bootstrap.mesh import Mesh
from skerry_worker.runtime.devices import DTYPES, upload
from skerry_worker.runtime.microbatch import Microbatch
from skerry_worker.runtime.models.attention import seed_draws
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.loading import load_lazily
from skerry_worker.runtime.models.pieces import Piece
from skerry_worker.runtime.models.rope import forget_earlier_calls, longest_alike
from skerry_worker.runtime.models.trial import try_out
from skerry_worker.runtime.mp.linear import Matrix
from skerry_worker.runtime.mp.vocabulary import OutputLayer
from skerry_worker.runtime.objectives.objective import Outputs
from skerry_worker.runtime.objectives.router_loss import RouterLoss
from skerry_worker.runtime.objectives.routing import Routers
from skerry_worker.runtime.pipeline.executor import Stage
from skerry_worker.runtime.private.transformers_calls import layer_classes


class WholeModel:
    def __init__(self, blueprint: Blueprint, seed: int, mesh: Mesh) -> None:
        device, dtype, alone = mesh.device, DTYPES[mesh.plan.precision], mesh.tensor
        skeleton = blueprint.skeleton(dtype=dtype)
        is_rehearsal = device.type == "meta"
        model, self._files = (
            (skeleton, None) if is_rehearsal else load_lazily(blueprint, seed, dtype)
        )
        self.module = model
        self.hidden_size = 0  # no hidden state ever leaves the rank
        self.stages: dict[int, Stage] = {0: self._outputs}
        self._in_step = mesh.shard_hosts
        self.routers: Routers | None = None
        self._has_routers = RouterLoss.of(model) is not None
        forget_earlier_calls(model)
        unused, head = try_out(model)
        for name in unused:
            model.get_parameter(name).requires_grad_(False)
        for name, wanted in skeleton.named_buffers():
            model.get_buffer(name).data = model.get_buffer(name).to(wanted.dtype)
        self._initial = {name: parameter.data for name, parameter in model.named_parameters()}
        for parameter in model.parameters():
            parameter.data = torch.zeros((), device=device).expand(parameter.shape)
        model.to(device)
        if dtype != torch.float32 and blueprint.config.model_type == "xlstm" and not is_rehearsal:
            # Its cells multiply fp32 states by 16-bit inputs.
            model.forward = torch.autocast(device.type, dtype)(model.forward)
        self._head = None
        if head:
            layer = model.get_output_embeddings()
            matrix, vocab = Matrix(layer.weight, layer.bias), len(layer.weight)
            self._head = OutputLayer(matrix, slice(0, vocab), vocab, alone, *head)
        self.pieces = [
            Piece(p, name, p.shape, 0, slice(0, len(p) if p.ndim else 1), "none")
            for name, p in model.named_parameters()
        ]
        kinds = layer_classes(model)
        self.layers = [module for module in model.modules() if type(module).__name__ in kinds]
        self.units = [(layer, list(layer.parameters())) for layer in self.layers]
        in_layers = {parameter for _, held in self.units for parameter in held}
        self.units.append((model, [p for p in model.parameters() if p not in in_layers]))
        if self._head:
            self.units.append((self._head, self._head.matrix.parameters))

    def initial_value(self, piece: Piece) -> Tensor:
        return self._files.read(piece) if self._files else self._initial.pop(piece.name)

    def forget_initial_values(self) -> None:
        self._initial.clear()

    def _outputs(self, batch: Microbatch, _: Tensor | None) -> Outputs:
        seed_draws(batch.seed, batch.ids.device)
        groups = _unpack(batch, self.module.config)
        # Replicas that gather each layer together must make equally many passes.
        blank = torch.full_like(groups[0][:1], batch.ids.numel())
        groups += [blank] * (self._in_step.decide(len(groups), max) - len(groups))
        ids = nn.functional.pad(batch.ids.flatten(), (0, 1))
        tokens = [upload(group, ids.device) for group in groups]
        hidden, passes = zip(*(self._forward(ids[rows]) for rows in tokens), strict=True)
        routers = _router_logits(passes, groups, batch) if self._has_routers else []
        return Outputs(list(hidden), self._head, [rows.flatten() for rows in tokens], routers)

    def _forward(self, ids: Tensor) -> tuple[Tensor, Any]:
        """The model's output, after a row for each token: its logits or, with a `_head`, what
        the output layer is called with. That layer then gets to see only a token of each row."""
        options = {"output_router_logits": True} if self._has_routers else {}
        run = partial(self.module, input_ids=ids, use_cache=False, **options)
        if not self._head:
            output = run()
            return output.logits.flatten(0, 1), output
        seen: list[Tensor] = []

        def intercept(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            seen.extend(inputs)
            return inputs[0][:, :1].detach()

        with self.module.get_output_embeddings().register_forward_pre_hook(intercept):
            output = run()
        return seen[0].flatten(0, 1), output


def _router_logits(
    passes: Sequence[Any], groups: list[Tensor], batch: Microbatch
) -> list[Sequence[Tensor]]:
    """By layer and sample, from the model's outputs for the rows in `groups`."""
    places = torch.cat([group.flatten() for group in groups]).argsort()[: batch.ids.numel()]
    sizes = [max(1, size) for size in batch.sample_tokens]  # one for a sample that is all padding
    rows = places.split(sizes) if batch.pairs else places.view(batch.ids.shape)
    real = [row[:size] for row, size in zip(rows, sizes, strict=True)]
    tokens = upload(torch.cat(real), batch.ids.device)
    layers = zip(*(output.router_logits for output in passes), strict=True)
    return [torch.cat(parts).index_select(0, tokens).float().split(sizes) for parts in layers]


def _unpack(batch: Microbatch, config: Any) -> list[Tensor]:
    """Give each document a row of its own, among others of a similar length and the same rope.

    That keeps documents apart in any causal model, even one with no notion of a mask. The rows hold
    the numbers of the batch's tokens, and are filled up with the number after the last.
    """
    lengths = torch.tensor(batch.documents.lengths)
    ropes = torch.tensor(longest_alike(config, batch.documents.lengths, batch.documents.longest))
    starts = lengths.cumsum(0) - lengths
    kinds, groups = torch.stack([lengths.log2().ceil().long(), ropes], dim=1), []
    for kind in kinds.unique(dim=0):
        similar = (kinds == kind).all(1)
        column = torch.arange(int(lengths[similar].max()))
        is_token = column < lengths[similar, None]
        groups.append((starts[similar, None] + column).where(is_token, batch.ids.numel()))
    return groups
