"""A run of decoder layers, called through the stock model's own `forward`.

That keeps whatever a family does around its layers: masks by layer type, rotary tables, scales.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from skerry_worker.runtime.microbatch import Documents, Microbatch
from skerry_worker.runtime.models.attention import Attend, seed_draws
from skerry_worker.runtime.models.families import Family
from skerry_worker.runtime.models.rope import RotaryTables
from skerry_worker.runtime.models.side_inputs import SideInputs
from skerry_worker.runtime.mp.vocabulary import OutputLayer
from skerry_worker.runtime.objectives.objective import Outputs
from skerry_worker.runtime.objectives.routing import Routers, Routing
from skerry_worker.runtime.private import torch_calls


class _Elsewhere(nn.Module):
    """Stands in for a layer of another stage."""

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden


class _Entry(nn.Module):
    """A later stage's first layer. It takes what was received, not what the model made of it."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, _: Tensor, *args: Any, received: Tensor, **kwargs: Any) -> Tensor:
        return self.layer(received, *args, **kwargs)


class _NoPositions(nn.Module):
    def forward(self, positions: Tensor) -> Tensor:
        return positions.new_zeros(())


def view_of(base: Any, family: Family, layers: range, is_first: bool) -> nn.Module:
    """A shallow copy of the base model that runs only `layers`, and no final norm."""
    view = torch_calls.shallow_copy(base)
    kept = [
        layer if number in layers else _Elsewhere()
        for number, layer in enumerate(getattr(base, family.layers))
    ]
    if not is_first:
        if layers:
            kept[layers.start] = _Entry(kept[layers.start])
        if family.position_table:
            setattr(view, family.position_table, _NoPositions())
    setattr(view, family.layers, nn.ModuleList(kept))
    setattr(view, family.final_norm, nn.Identity())
    return view


@dataclass(frozen=True)
class DecoderStage:
    index: int
    view: nn.Module | None
    """None for a later stage that has no layers."""
    ending: tuple[nn.Module, OutputLayer] | None
    """On the last stage: the final norm, and the output layer."""
    attend: Callable[[Documents], Attend]
    routers: Routers | None
    side_inputs: SideInputs | None
    read_as: Mapping[int, int]
    """Ids in whose place the model embeds another."""

    def __call__(self, batch: Microbatch, received: Tensor | None) -> Tensor | Outputs:
        seed_draws(batch.seed + self.index, batch.ids.device)
        hidden: Any = received
        if self.view is not None:
            inputs = self._inputs(batch.ids, received)
            if isinstance(rotary := getattr(self.view, "rotary_emb", None), RotaryTables):
                rotary.documents = batch.documents
            if routing := self.routers and Routing(self.routers, batch):
                inputs["routing"] = routing
            hidden = self.view(
                **inputs,
                position_ids=batch.positions,
                attend=self.attend(batch.documents),
                use_cache=False,
                return_dict=True,
            ).last_hidden_state
            hidden = routing.end(hidden) if routing else hidden
            if self.side_inputs and self.ending is None:
                return self.side_inputs.to_send(hidden, inputs, received)
        elif self.side_inputs and self.ending:
            hidden = hidden[..., : self.side_inputs.widths[0]]
        if self.ending is None:
            return hidden
        norm, head = self.ending
        return Outputs([norm(hidden).flatten(0, -2)], head)

    def _inputs(self, ids: Tensor, received: Tensor | None) -> dict[str, Any]:
        if received is not None:
            if self.side_inputs:
                return self.side_inputs.later(received)
            return {"inputs_embeds": received.detach(), "received": received}
        for given, read in self.read_as.items():
            ids = ids.masked_fill(ids == given, read)
        return self.side_inputs.first(ids) if self.side_inputs else {"input_ids": ids}
