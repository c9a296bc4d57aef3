"""Follows the schedule on one rank. Sends never hold up the compute."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.profiler import record_function

from skerry.rules.pipeline import PipelineShape
from skerry_worker.runtime.comm.group import Group, Members, Pending
from skerry_worker.runtime.microbatch import Microbatch
from skerry_worker.runtime.objectives.objective import Loss, Objective, Outputs
from skerry_worker.runtime.pipeline.schedule import Action, schedule

SENDS_UNDER_WAY = 4
"""In one direction. By then the oldest has long arrived, so waiting only frees its tensor."""


Stage = Callable[[Microbatch, Tensor | None], Tensor | Outputs]
"""A microbatch and the previous stage's hidden states, to this stage's or the outputs."""


@dataclass(frozen=True)
class Edges:
    """A rank's groups of two with its neighbours, by whether they carry gradients.

    NCCL runs a group's messages one after another. In a group of its own, no message waits for
    one that goes the other way.
    """

    outgoing: dict[bool, Group]
    incoming: dict[bool, Group]
    slow: frozenset[int]
    """As in `PipelineShape`."""


@dataclass(frozen=True)
class Pipeline:
    stages: Mapping[int, Stage]
    """This rank's, by their index in the whole model."""
    objective: Objective
    group: Members
    edges: Edges
    tensor: Group
    """Its ranks hold the same hidden states, so each sends only a share of them."""
    hidden_size: int
    dtype: torch.dtype
    last_backward: Callable[[], AbstractContextManager[None]]
    """Entered for each stage's last backward pass of a step."""
    advanced: Callable[[], None]
    """Called after each pass, as a sign of life."""
    first_trained: int = 0
    """No earlier stage has a parameter that trains, so none has a backward pass."""

    @property
    def shape(self) -> PipelineShape:
        return PipelineShape(self.group.size, self.group.size * len(self.stages), self.edges.slow)

    def run(self, microbatches: Sequence[Microbatch], training: bool) -> list[Loss]:
        """Returns each microbatch's loss on the last stage's rank, and none on the others."""
        with torch.set_grad_enabled(training):
            return _Pass(self, microbatches, training).run()


class _Pass:
    def __init__(
        self, pipeline: Pipeline, microbatches: Sequence[Microbatch], training: bool
    ) -> None:
        self.pipeline, self.group, self.shape = pipeline, pipeline.group, pipeline.shape
        self.microbatches, self.training = microbatches, training
        self.inbox: dict[Action, tuple[Tensor, Pending]] = {}
        self.outboxes: dict[bool, deque[tuple[Tensor, Pending]]] = defaultdict(deque)
        self.graphs: dict[tuple[int, int], tuple[Tensor | None, Tensor]] = {}
        self.losses: list[Loss] = []

    def run(self) -> list[Loss]:
        for tick in schedule(self.shape, len(self.microbatches), self.training):
            result = None
            if (mine := tick[self.group.index]) and self._is_needed(mine):
                with record_function(str(mine)):
                    result = self._backward(mine) if mine.backward else self._forward(mine)
                self.pipeline.advanced()
            for action in filter(None, tick):
                consumer = action.consumer(self.shape.stages)
                if not consumer or not self._is_needed(consumer):
                    continue
                if action is mine and result is not None:
                    self._send(result, action.backward)
                elif consumer.stage in self.pipeline.stages:
                    self._expect(consumer)
        for outbox in self.outboxes.values():
            for _, pending in outbox:
                pending.wait()
        return self.losses

    def _is_needed(self, action: Action) -> bool:
        return not action.backward or action.stage >= self.pipeline.first_trained

    def _forward(self, action: Action) -> Tensor:
        received = self._receive(action)
        if received is not None:
            received.requires_grad_(self.training and action.stage > self.pipeline.first_trained)
        microbatch = self.microbatches[action.microbatch]
        output = self.pipeline.stages[action.stage](microbatch, received)
        if isinstance(output, Outputs):
            loss = self.pipeline.objective(output, microbatch)
            self.losses.append(loss.detached())
            output = loss.total
        if self.training and action.stage >= self.pipeline.first_trained:
            self.graphs[action.stage, action.microbatch] = received, output
        return output

    def _backward(self, action: Action) -> Tensor | None:
        received, output = self.graphs.pop((action.stage, action.microbatch))
        grad = self._receive(action)
        is_last = action.microbatch == len(self.microbatches) - 1
        with self.pipeline.last_backward() if is_last else nullcontext():
            if output.requires_grad:
                torch.autograd.backward(output, grad)
        return None if received is None else received.grad

    def _send(self, result: Tensor, backward: bool) -> None:
        edge, outbox = self.pipeline.edges.outgoing[backward], self.outboxes[backward]
        if len(outbox) == SENDS_UNDER_WAY:
            outbox.popleft()[1].wait()
        share = self._share(result.detach().contiguous())
        outbox.append((share, edge.exchange([(1 - edge.index, share)], [], "send")))

    def _expect(self, action: Action) -> None:
        ids, pipeline = self.microbatches[action.microbatch].ids, self.pipeline
        whole = ids.new_empty((*ids.shape, pipeline.hidden_size), dtype=pipeline.dtype)
        edge = pipeline.edges.incoming[action.backward]
        message = 1 - edge.index, self._share(whole)
        self.inbox[action] = whole, edge.exchange([], [message], "receive")

    def _receive(self, action: Action) -> Tensor | None:
        if not action.has_input(self.shape.stages):
            return None
        whole, pending = self.inbox.pop(action)
        pending.wait()
        self.pipeline.tensor.all_gather(whole.view(-1))
        return whole

    def _share(self, whole: Tensor) -> Tensor:
        tensor = self.pipeline.tensor
        return tensor.parts(whole.view(-1))[tensor.index]
