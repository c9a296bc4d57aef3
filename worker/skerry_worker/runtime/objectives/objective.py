"""What an objective gets from the model, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor
from torch.nn.functional import pad

from skerry_worker.runtime.microbatch import Microbatch
from skerry_worker.runtime.mp.vocabulary import OutputLayer


@dataclass(frozen=True)
class Outputs:
    """What the last stage made of a microbatch, in one pass or in several."""

    hidden: list[Tensor]
    """[rows, width] for each pass."""
    head: OutputLayer | None
    """None where only the model can compute its logits. Then `hidden` holds those."""
    tokens: list[Tensor] | None = None
    """For each pass, the batch's token in each row, or one past the last for a blank row. None
    where the rows are the tokens, in order."""
    router_logits: Sequence[Sequence[Tensor]] = ()
    """[tokens, experts] for each layer and sample, without padding."""

    def by_row(self, values: Tensor, blank: int) -> list[Tensor]:
        """A value for each of the batch's tokens, arranged like `hidden`."""
        if self.tokens is None:
            return [values.flatten()]
        padded = pad(values.flatten(), (0, 1), value=blank)
        return [padded[rows] for rows in self.tokens]


@dataclass(frozen=True)
class Loss:
    """Sums, never means. The step divides by all ranks' `count`, so no layout changes it."""

    total: Tensor
    """What training lowers: the root of the backward pass. Add to `NextToken`'s, but never scale
    it, since its gradients are computed with it."""
    count: int
    figures: Tensor
    """What is reported, in fp64: the loss, and then each of the objective's `metrics`."""

    def detached(self) -> "Loss":
        return replace(self, total=self.total.detach(), figures=self.figures.detach())


class Objective(Protocol):
    @property
    def metrics(self) -> list[str]:
        """The names of what it reports beside the loss."""

    def __call__(self, outputs: Outputs, batch: Microbatch) -> Loss:
        """On each rank of the last stage. A tensor group's ranks must give the same."""
