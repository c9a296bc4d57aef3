"""A rank's actor. It holds the rank's place in Ray, and its forked children do the training."""

import threading
import time

import ray

from skerry.messages.child import Assignment, Heartbeat, LastStep, Line, News, Observation, Phase
from skerry_worker.node.actors.dashboard import StepLogger, show
from skerry_worker.node.process.activity import ActivityMeter
from skerry_worker.node.process.child import Child

LEASE_S = 9.0
"""A child that no supervisor asks after for so long is aborted."""
PATIENCE_S: dict[Phase, float] = {"starting": 2.0, "rescuing": 1800.0}
"""How long a child may go on after an abort, in the phases where its steps don't say."""


class Rank:
    def __init__(self, job: str, rank: int, block: str) -> None:
        self._title = f"{job} rank {rank} block {block}"
        self._log = StepLogger(self._title)
        self._child: Child | None = None
        self._meter = ActivityMeter()
        self._polled = 0.0

    def __repr__(self) -> str:
        return self._title

    def gpus(self) -> list[str]:
        return [str(gpu) for gpu in ray.get_gpu_ids()]

    def start(self, server: str, assignment: Assignment) -> None:
        self._child = Child(server, assignment)
        self._polled = time.monotonic()
        threading.Thread(target=self._keep_lease, args=[self._child], daemon=True).start()

    def poll(self, progress: LastStep, timeout: float, gather_s: float = 0) -> Observation:
        """Any news but a heartbeat ends the wait. For `gather_s`, only the child's end does.

        Only rank 0 hears of steps, so `progress` brings the job's to the others.
        """
        child = self._child
        assert child
        self._polled = time.monotonic()
        deadline = self._polled + timeout
        self._log.tick(progress)
        child.ended.wait(gather_s)
        news: list[News] = []
        beats = []
        while not news and (left := deadline - time.monotonic()) > 0:
            for item in child.take(left):
                if isinstance(item, Heartbeat):
                    beats.append((time.monotonic(), item))
                else:
                    news.append(item)
                if isinstance(item, Line):
                    show(item.text)
        now = self._polled = time.monotonic()
        aged = [(now - when, beat) for when, beat in beats]
        return Observation(aged, self._meter.read(child.pid), news)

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
