"""A rank's actor. It holds the rank's place in Ray, and its forked children do the training."""

import threading
import time
from typing import Any

import ray

from skerry_worker.node.actors.dashboard import Progress, Ticker, show
from skerry_worker.node.process.activity import ActivityMeter
from skerry_worker.node.process.child import Child, Message

LEASE_S = 9.0
"""A child that no supervisor asks after for so long is aborted."""
PATIENCE_S = {"starting": 2.0, "rescuing": 1800.0}
"""How long a child may go on after an abort, in the phases where its steps don't say."""


class Rank:
    def __init__(self, job: str, rank: int, block: str) -> None:
        self._title = f"{job} rank {rank} block {block}"
        self._ticker = Ticker(self._title)
        self._child: Child | None = None
        self._meter = ActivityMeter()
        self._polled = 0.0

    def __repr__(self) -> str:
        return self._title

    def gpus(self) -> list[str]:
        return [str(gpu) for gpu in ray.get_gpu_ids()]

    def start(self, server: str, function: str, request: Any, environment: dict[str, str]) -> None:
        self._child = Child(server, function, request, environment)
        self._polled = time.monotonic()
        threading.Thread(target=self._keep_lease, args=[self._child], daemon=True).start()

    def poll(self, progress: Progress, timeout: float, gather_s: float = 0) -> list[Message]:
        """The child's heartbeats, its `activity`, and its other messages, which end the wait.

        A heartbeat comes as a `beat`, with its age in seconds. Only rank 0 hears of steps, so
        `progress` brings the job's to the others. For `gather_s`, only the child's end is news.
        """
        child = self._child
        assert child
        self._polled = time.monotonic()
        deadline = self._polled + timeout
        self._ticker.tick(progress)
        child.ended.wait(gather_s)
        news: list[Message] = []
        beats = []
        while not news and (left := deadline - time.monotonic()) > 0:
            for kind, body in child.take(left):
                if kind == "event" and body.get("type") == "heartbeat":
                    beats.append((time.monotonic(), body))
                else:
                    news.append((kind, body))
                if kind == "line":
                    show(body[1])
        now = self._polled = time.monotonic()
        aged = [("beat", (now - when, beat)) for when, beat in beats]
        return [*aged, ("activity", self._meter.read(child.pid)), *news]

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
        while not child.ended.wait(max(0, self._polled + LEASE_S - time.monotonic())):
            if time.monotonic() - self._polled > LEASE_S:
                self.abort()
                return
