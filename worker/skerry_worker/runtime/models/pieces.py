"""What a rank holds of a model, in the terms of the whole model's files."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from skerry_worker.runtime.objectives.routing import Routers
from skerry_worker.runtime.pipeline.executor import Stage

Copies = Literal["none", "replicated", "partial", "tied", "partial_tied"]
"""Who else in this copy of the model holds a parameter:

- `none`: nobody.
- `replicated`: the whole tensor group, and each rank computes the same gradient.
- `partial`: the whole tensor group, and each rank computes a term of the gradient.
- `tied`: the other end of the pipeline, which computes the other term.
- `partial_tied`: the tensor groups at both ends, and each rank computes a term.
"""


@dataclass(frozen=True)
class Piece:
    """A parameter of this rank, which is a run along one dimension of a whole tensor."""

    parameter: nn.Parameter
    name: str
    whole_shape: torch.Size
    dim: int
    run: slice
    copies: Copies
    is_expert: bool = False
    """Whether the expert group divides it, so that only some of the rank's replicas hold it."""

    @property
    def index(self) -> tuple[slice, ...]:
        return (*[slice(None)] * self.dim, self.run) if self.whole_shape else ()


class RankModel(Protocol):
    module: Any
    """The transformers model. Parts that this rank does not hold stay on the meta device."""
    layers: list[nn.Module]
    """This rank's decoder layers."""
    pieces: list[Piece]
    """In the order of their use. They have neither memory nor values yet."""
    stages: dict[int, Stage]
    units: list[tuple[nn.Module, list[nn.Parameter]]]
    """Modules, with the parameters that must be current when each is called."""
    hidden_size: int
    """Of what a stage sends to the next for each token."""
    routers: Routers | None
    """Of a split mixture."""

    def initial_value(self, piece: Piece) -> Tensor:
        """Exact: the pretrained one, or a seeded draw. Ask once for each piece."""

    def forget_initial_values(self) -> None:
        """They have been taken, or a checkpoint has made them needless."""
