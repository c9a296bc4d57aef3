"""How far each rank of a pipeline runs ahead, which decides its schedule and its memory."""

from dataclasses import dataclass
from itertools import accumulate

from skerry.rules.ranges import ceil_div


@dataclass(frozen=True)
class PipelineShape:
    ranks: int
    stages: int
    """A multiple of `ranks`: stage i runs on rank i mod `ranks`."""
    slow_edges: frozenset[int] = frozenset()
    """The ranks whose next rank lies in another block."""

    def delay(self, edge: int) -> int:
        """The ticks of other work that a rank has, while a message from `edge` is on its way.

        Two, a forward and a backward pass, hide as much as the link can carry in that time. Each
        costs the ranks before the edge one more microbatch's activations.
        """
        return 2 if edge in self.slow_edges else int(self.stages > self.ranks)

    def rounds(self, microbatches: int) -> int:
        """A rank with several stages takes a round of microbatches through one before the next."""
        return max(1, microbatches // (self.ranks + len(self.slow_edges)))

    def leads(self, microbatches: int) -> list[int]:
        """By rank: the forward passes that it runs ahead, and so holds the activations of."""
        turns = self.stages // self.ranks
        last = (turns - 1) * ceil_div(microbatches, self.rounds(microbatches))
        edges = (1 + self.delay(edge) for edge in reversed(range(self.ranks - 1)))
        return [min(ahead, turns * microbatches) for ahead in accumulate(edges, initial=last)][::-1]
