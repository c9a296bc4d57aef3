"""A rank's actor. It holds the rank's place in Ray, and its forked child does the training."""

from typing import Any

import ray

from skerry_worker.process.child import Child, Message

Progress = tuple[int, float | None]


class Rank:
    def __init__(self, job: str, rank: int, block: str) -> None:
        self._title = f"{job} rank {rank} block {block}"
        self._progress: Progress = (0, None)
        self._child: Child | None = None

    def __repr__(self) -> str:
        step, loss = self._progress
        return f"{self._title} step {step} loss {'-' if loss is None else f'{loss:.4f}'}"

    def gpus(self) -> list[str]:
        return [str(gpu) for gpu in ray.get_gpu_ids()]

    def start(self, server: str, function: str, request: Any, environment: dict[str, str]) -> None:
        self._child = Child(server, function, request, environment)

    def poll(self, progress: Progress, timeout: float) -> list[Message]:
        """Only rank 0 hears of steps, so `progress` brings the job's to the others."""
        assert self._child
        self._progress = progress
        messages = self._child.take(timeout)
        for kind, body in messages:
            if kind == "line":
                print(body[1])  # for Ray's dashboard
        return messages

    def stop(self) -> None:
        if self._child:
            self._child.kill()
