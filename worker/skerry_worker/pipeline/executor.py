"""Follows the timetable on one rank. Sends never hold up the compute."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.profiler import record_function

from skerry_worker.comm.group import Group, Message, Pending
from skerry_worker.microbatch import Microbatch
from skerry_worker.pipeline.timetable import Action, Shape, Tick, timetable

Stage = Callable[[Microbatch, Tensor | None], Tensor]
"""A microbatch and the previous stage's hidden states, to this stage's, or to the summed loss."""


@dataclass(frozen=True)
class Pipeline:
    stages: Mapping[int, Stage]
    """This rank's, by their index in the whole model."""
    group: Group
    slow_link: bool
    """Whether any of the job's pipelines crosses blocks. Its tensor and sequence groups tie them
    together, so all must follow one timetable."""
    hidden_size: int
    dtype: torch.dtype
    last_backward: Callable[[], AbstractContextManager[None]]
    """Entered for each stage's last backward pass of a step."""
    advanced: Callable[[], None]
    """Called after each pass, as a sign of life."""

    @property
    def shape(self) -> Shape:
        return Shape(self.group.size, self.group.size * len(self.stages), self.slow_link)

    def run(self, microbatches: Sequence[Microbatch], training: bool) -> list[Tensor]:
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
        self.outbox: deque[tuple[Tensor, Pending]] = deque()
        self.graphs: dict[tuple[int, int], tuple[Tensor | None, Tensor]] = {}
        self.losses: list[Tensor] = []

    def run(self) -> list[Tensor]:
        ticks = timetable(self.shape, len(self.microbatches), self.training)
        if self.group.receives_ahead:
            self._exchange([], ticks[:1])
        for number, tick in enumerate(ticks):
            sends = []
            if action := tick[self.group.index]:
                with record_function(str(action)):
                    result = self._backward(action) if action.backward else self._forward(action)
                self.pipeline.advanced()
                if (consumer := self.shape.consumer(action)) and result is not None:
                    sends = [(consumer.stage % self.group.size, result.detach().contiguous())]
            arriving = number + self.group.receives_ahead
            self._exchange(sends, ticks[arriving : arriving + 1])
        for _, pending in self.outbox:
            pending.wait()
        return self.losses

    def _forward(self, action: Action) -> Tensor:
        received = self._receive(action)
        if received is not None:
            received.requires_grad_(self.training)
        output = self.pipeline.stages[action.stage](self.microbatches[action.microbatch], received)
        if self.training:
            self.graphs[action.stage, action.microbatch] = received, output
        if action.stage == self.shape.stages - 1:
            self.losses.append(output.detach())
        return output

    def _backward(self, action: Action) -> Tensor | None:
        received, output = self.graphs.pop((action.stage, action.microbatch))
        grad = self._receive(action)
        is_last = action.microbatch == len(self.microbatches) - 1
        with self.pipeline.last_backward() if is_last else nullcontext():
            torch.autograd.backward(output, grad)
        return None if received is None else received.grad

    def _receive(self, action: Action) -> Tensor | None:
        if not self.shape.has_input(action):
            return None
        tensor, pending = self.inbox.pop(action)
        pending.wait()
        return tensor

    def _exchange(self, sends: list[Message], ticks: list[Tick]) -> None:
        """Start `sends`, and the receives of what other ranks make in `ticks`."""
        expected = {
            consumer: (peer, self._buffer(consumer))
            for tick in ticks
            for peer, action in enumerate(tick)
            if action and (consumer := self.shape.consumer(action))
            if consumer.stage in self.pipeline.stages
        }
        if self.group.receives_ahead:  # apart, so that using one message waits for no other
            for action, message in expected.items():
                self.inbox[action] = message[1], self.group.exchange([], [message], "receive")
            expected = {}
        if sends or expected:
            pending = self.group.exchange(sends, list(expected.values()), "send")
            self.inbox.update({action: (into, pending) for action, (_, into) in expected.items()})
            self.outbox.extend((tensor, pending) for _, tensor in sends)
        while len(self.outbox) > 2 * self.shape.stages:  # long gone: this only frees the tensor
            self.outbox.popleft()[1].wait()

    def _buffer(self, action: Action) -> Tensor:
        ids = self.microbatches[action.microbatch].ids
        return ids.new_empty((*ids.shape, self.pipeline.hidden_size), dtype=self.pipeline.dtype)
