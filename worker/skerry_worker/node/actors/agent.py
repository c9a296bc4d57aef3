"""One agent per node and service: it keeps a warm fork server, and answers for the node."""

import asyncio
import os
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import ray

from skerry_worker.node.copies import drop_deleted
from skerry_worker.node.preflight import host, wire
from skerry_worker.node.preflight.sites import Site
from skerry_worker.node.process.child import Child
from skerry_worker.node.process.forks import ForkServer
from skerry_worker.node.process.logs import LogWriter

STORAGE_S = 8.0
COPIES_S = 60.0


class Agent:
    def __init__(self, tasks: str, retire_s: float | None, storage: str | None = None) -> None:
        """It exits once idle for `retire_s`, since no autoscaler removes a node with an actor."""
        self._tasks = tasks
        self._forks = ForkServer(tasks)
        self._versions = host.versions()
        self._outdated: list[ForkServer] = []
        self._responders: dict[str, wire.Responder] = {}
        self._threads = ThreadPoolExecutor(max_workers=1024)
        self._used = time.monotonic()
        self._progress: dict[str, dict[str, Any]] = {}
        """The last word of each running task."""
        if storage:
            self._tidying = asyncio.ensure_future(self._drop_copies(storage))
        if retire_s:
            self._retirement = asyncio.ensure_future(self._retire(retire_s))

    def __repr__(self) -> str:
        return "Skerry agent"

    async def ping(self) -> None:
        """Unlike other calls, this does not put off its retirement."""

    async def fork_server(self) -> str:
        self._used = time.monotonic()
        if not self._forks.alive:
            self._forks = ForkServer(self._tasks)
        return self._forks.address

    async def cores(self) -> int:
        await self.fork_server()
        return len(os.sched_getaffinity(0))

    async def run(
        self, function: str, request: Any, timeout: float, logs: str | None = None, name: str = ""
    ) -> dict[str, Any]:
        """Runs a task that takes no GPU, and returns its outcome. `progress` takes its `name`."""
        child = Child(await self.fork_server(), function, request, {"CUDA_VISIBLE_DEVICES": ""})
        name = name or uuid.uuid4().hex
        latest = self._progress[name] = {}
        try:
            return await self._in_thread(_collect, child, timeout, logs, latest.update)
        finally:
            del self._progress[name]
            child.kill()  # the call may have been cancelled

    async def progress(self, name: str) -> dict[str, Any]:
        return dict(self._progress.get(name, {}))

    async def hardware(self) -> dict[str, Any]:
        return await self._in_thread(host.hardware)

    async def facts(self, marker: str | None) -> dict[str, Any]:
        self._used = time.monotonic()
        self._follow_upgrade()
        try:
            async with asyncio.timeout(STORAGE_S):
                fault = marker and await self._in_thread(host.storage_fault, marker)
        except TimeoutError:
            fault = f"it did not answer in {STORAGE_S:g} s"
        return {
            "interfaces": host.interfaces(),
            "nccl_ifname": host.nccl_ifname(),
            "versions": self._versions,
            "storage_fault": fault,
            "rdma_speed": host.rdma_speed(),
        }

    async def listen(self, address: str) -> wire.Endpoint:
        if address not in self._responders:
            self._responders[address] = wire.Responder(address)
        return self._responders[address].endpoint

    async def reach(self, source: str | None, target: wire.Endpoint, speed: bool) -> dict[str, Any]:
        return await self._in_thread(wire.measure, source, target, speed)

    def _follow_upgrade(self) -> None:
        """New jobs get the packages that are installed now. Running ones keep their server."""
        if (versions := host.versions()) != self._versions:
            self._outdated.append(self._forks)
            self._forks, self._versions = ForkServer(self._tasks), versions
        for forks in [forks for forks in self._outdated if not forks.busy]:
            self._outdated.remove(forks)
            forks.close()

    async def _in_thread(self, function: Any, *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._threads.submit(function, *arguments))

    async def _drop_copies(self, storage: str) -> None:
        while True:
            try:
                await self._in_thread(drop_deleted, storage)
            except Exception as error:  # each file system has errors of its own
                print(f"Copies of deleted files cannot be looked for: {error!r}")
            await asyncio.sleep(COPIES_S)

    async def _retire(self, idle_s: float) -> None:
        while time.monotonic() - self._used < idle_s:
            await asyncio.sleep(idle_s / 10)
            if self._progress or any(f.busy for f in (self._forks, *self._outdated)):
                self._used = time.monotonic()
        self._forks.close()
        if ray.is_initialized():  # or Ray would take the exit for a crash, and restart it
            ray.kill(ray.get_runtime_context().current_actor)
        os._exit(0)


def site_of(agent: Any, **description: Any) -> Site:
    """Presents an agent to the preflight checks, which know nothing of Ray."""
    return Site(call=partial(_call, agent), **description)


async def _call(agent: Any, method: str, *arguments: Any) -> Any:
    try:
        return await getattr(agent, method).remote(*arguments)
    except (ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError) as error:
        if getattr(error, "actor_init_failed", False):
            raise
        raise ConnectionError("Ray lost the node's agent") from error


def _collect(
    child: Child, timeout: float, logs: str | None, on_event: Callable[[dict[str, Any]], None]
) -> dict[str, Any]:
    writer = LogWriter(logs, attempt=0) if logs else None
    outcome: dict[str, Any] = {}
    for kind, body in child.follow(timeout):
        if kind == "line":
            print(body[1])
            if writer:
                writer.add(0, *body)
        elif kind == "event":
            on_event(body)
        elif kind == "end":
            outcome |= body
    try:
        if writer:
            writer.flush()
    except Exception as error:  # each file system has errors of its own, and the result stands
        print(f"The task's output cannot be written to {logs}: {error!r}")
    return outcome
