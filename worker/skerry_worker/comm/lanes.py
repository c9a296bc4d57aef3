"""A lane runs tasks in order, beside the compute: on a thread for CPUs, on a stream for GPUs."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import torch


class Ticket(Protocol):
    def wait(self) -> None:
        """Hold back the calling thread, or its stream, until the task is done."""


class Lane(Protocol):
    def submit(self, task: Callable[[], None], after: Ticket | None = None) -> Ticket:
        """Run `task` after the compute so far, this lane's earlier tasks and `after`."""

    def drain(self) -> None:
        """Wait until every task has ended, well or not."""


class ThreadTicket:
    def __init__(self, future: Future[None]) -> None:
        self._future = future

    def wait(self) -> None:
        self._future.result()  # bounded by the timeout of the task's collectives


class ThreadLane:
    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)

    def submit(self, task: Callable[[], None], after: Ticket | None = None) -> Ticket:
        def run() -> None:
            if after:
                after.wait()
            task()

        return ThreadTicket(self._thread.submit(run))

    def drain(self) -> None:
        self.submit(lambda: None).wait()


class StreamLane:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1)

    def submit(self, task: Callable[[], None], after: Ticket | None = None) -> Ticket:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if after:
                after.wait()
            task()
        return self._stream.record_event()

    def drain(self) -> None:
        self._stream.synchronize()
