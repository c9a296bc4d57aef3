"""A rank's actor. It holds the rank's place in Ray, and its forked children do the training."""

import threading
import time
from typing import Any

import ray

from skerry_worker.process.activity import ActivityMeter
from skerry_worker.process.child import Child, Message

Progress = tuple[int, float | None]

LEASE_S = 10.0
"""A child that no supervisor asks after for so long is aborted."""
PATIENCE_S = {"starting": 2.0, "rescuing": 1800.0}
"""How long a child may go on after an abort, in the phases where its steps don't say."""


class Rank:
    def __init__(self, job: str, rank: int, block: str) -> None:
        self._title = f"{job} rank {rank} block {block}"
        self._progress: Progress = (0, None)
        self._child: Child | None = None
        self._meter = ActivityMeter()
        self._polled = 0.0

    def __repr__(self) -> str:
        step, loss = self._progress
        return f"{self._title} step {step} loss {'-' if loss is None else f'{loss:.4f}'}"

    def gpus(self) -> list[str]:
        return [str(gpu) for gpu in ray.get_gpu_ids()]

    def start(self, server: str, function: str, request: Any, environment: dict[str, str]) -> None:
        self._child = Child(server, function, request, environment)
        self._polled = time.monotonic()
        threading.Thread(target=self._keep_lease, args=[self._child], daemon=True).start()

    def poll(self, progress: Progress, timeout: float) -> list[Message]:
        """The child's messages, after one for its `activity`.

        Only rank 0 hears of steps, so `progress` brings the job's to the others.
        """
        assert self._child
        self._progress, self._polled = progress, time.monotonic()
        messages = self._child.take(timeout)
        for kind, body in messages:
            if kind == "line":
                print(body[1])  # for Ray's dashboard
        return [("activity", self._meter.read(self._child.pid)), *messages]

    def pause(self) -> None:
        if self._child:
            self._child.tell("pause")

    def abort(self, patience_s: float = 60.0) -> None:
        """Lets the child rescue its state, and returns once it has ended or is killed."""
        if not (child := self._child):
            return
        child.tell("abort")
        since = time.monotonic()
        while not child.ended.wait(0.5):
            allowed = PATIENCE_S.get(child.phase, patience_s)
            if time.monotonic() - since > allowed or self._meter.read(child.pid) == "stopped":
                child.kill()
                return

    def kill(self) -> None:
        if self._child:
            self._child.kill()

    def _keep_lease(self, child: Child) -> None:
        """Behind a cut link, nothing else would tell the child that its job has moved on."""
        while not child.ended.wait(1):
            if time.monotonic() - self._polled > LEASE_S:
                self.abort()
                return
