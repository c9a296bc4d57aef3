"""What Gemma 4's layers read besides the hidden state, and how that reaches later stages.

Each layer has an input of its own, which is made from the tokens. The last layers also use the keys
and values of earlier ones. Both travel beside the hidden state, with all their heads.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.models.gemma4.modeling_gemma4 import KVSharingDict

from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.models.families import Axis, Family
from skerry_worker.runtime.models.split import Division
from skerry_worker.runtime.mp.collectives import CopyToGroup, reduce_from_group

Arguments = dict[str, Any]
"""Of a stock model's `forward`, which takes any."""
TABLE = "embed_tokens_per_layer"
PROJECTION = "per_layer_model_projection", "per_layer_projection_norm"


def shared_layers(config: Any) -> dict[str, int]:
    """By type of layer: the one whose keys and values later ones use."""
    modes = list(zip(config.kv_sharing_modes, config.layer_types, strict=True))
    stored = ((kind, number) for number, (mode, kind) in enumerate(modes) if mode == "store")
    return {kind: number for kind, number in stored if ("reuse", kind) in modes}


def widths(config: Any) -> list[int]:
    """Of the hidden state, all layers' own inputs, and each shared layer's keys and values."""
    shared = (config.per_layer_config[number] for number in shared_layers(config).values())
    return [
        config.hidden_size,
        config.num_hidden_layers * (config.hidden_size_per_layer_input or 0),
        *(2 * layer.num_key_value_heads * layer.head_dim for layer in shared),
    ]


def stage_width(config: Any, family: Family) -> int:
    """Of what a stage sends to the next for each token. `config` is the language model's."""
    return sum(widths(config)) if family.has_side_inputs else config.hidden_size


class SideInputs:
    """For the stage with the layers in `span`."""

    def __init__(self, decoder: Any, span: range, group: Group) -> None:
        self.decoder, self.config, self.span, self.group = decoder, decoder.config, span, group
        self.shared, self.widths = shared_layers(self.config), widths(self.config)
        self.divisions = {
            kind: Division(self._heads(number), group.index, group.size)
            for kind, number in self.shared.items()
        }

    def prepare(self, view: Any) -> None:
        view.project_per_layer_inputs = lambda _, inputs: inputs  # `first` has done that

    def first(self, ids: Tensor) -> Arguments:
        """The model's arguments on the first stage."""
        decoder, own = self.decoder, None
        embedded = decoder.embed_tokens(ids)
        if self.widths[1]:
            own = decoder.project_per_layer_inputs(embedded, decoder.get_per_layer_inputs(ids))
        return {
            "inputs_embeds": embedded,
            "per_layer_inputs": own,
            "shared_kv_states": KVSharingDict(),
        }

    def later(self, received: Tensor) -> Arguments:
        hidden, own, *pairs = received.split(self.widths, dim=2)
        states = KVSharingDict()
        for (kind, number), pair in zip(self.shared.items(), pairs, strict=True):
            if number < self.span.start:
                division, pair = self.divisions[kind], CopyToGroup.apply(pair, self.group)
                pair = pair.unflatten(2, (2, division.sizes["kv"], -1))
                states[kind] = pair[:, :, :, division.heads("kv")].permute(2, 0, 3, 1, 4).unbind()
        own = own.unflatten(2, (self.config.num_hidden_layers, -1)) if self.widths[1] else None
        return {
            "inputs_embeds": hidden.detach(),
            "received": hidden,
            "per_layer_inputs": own,
            "shared_kv_states": states,
        }

    def to_send(self, hidden: Tensor, inputs: Arguments, received: Tensor | None) -> Tensor:
        """`inputs` are those with which the model has just computed `hidden`."""
        if received is None:
            parts = [hidden.new_zeros(*hidden.shape[:2], width) for width in self.widths]
        else:
            parts = list(received.split(self.widths, dim=2))
        parts[0] = hidden
        if self.widths[1]:
            parts[1] = inputs["per_layer_inputs"].flatten(2)
        for place, (kind, number) in enumerate(self.shared.items(), start=2):
            if number in self.span:
                parts[place] = self._all_heads(kind, inputs["shared_kv_states"][kind])
        return torch.cat(parts, dim=2)

    def _all_heads(self, kind: str, keys_and_values: tuple[Tensor, Tensor]) -> Tensor:
        division = self.divisions[kind]
        pair, heads = torch.stack(keys_and_values).permute(1, 3, 0, 2, 4), division.heads("kv")
        if division.is_whole("kv"):  # the ranks' gradients are summed, so only one may get it
            pair = pair * (self.group.index == 0)
        padded = pad(pair, (0, 0, heads.start, division.sizes["kv"] - heads.stop))
        part = padded.flatten(2).clone(memory_format=torch.contiguous_format)
        return reduce_from_group(part, self.group)

    def _heads(self, number: int) -> dict[Axis, int]:
        layer = self.config.per_layer_config[number]
        return {"query": layer.num_attention_heads, "kv": layer.num_key_value_heads}
