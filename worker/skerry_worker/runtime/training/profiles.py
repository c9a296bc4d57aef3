"""Perfetto traces of chosen steps, with the ranks one above the other."""

import gzip
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile

from skerry import storage
from skerry.messages.tasks import Train
from skerry.plan import Rank
from skerry_worker.runtime.bootstrap.mesh import Mesh
from skerry_worker.runtime.private import torch_calls

TraceEvent = dict[str, Any]

MOST_RANKS = 8
"""More would make a trace too large for a browser."""


class Profiles:
    """Every rank makes the same calls."""

    def __init__(self, task: Train, mesh: Mesh, warn: Callable[[str], None]) -> None:
        self.mesh, self.output, self.warn = mesh, task.output, warn
        chosen = task.spec.train.profile or []
        self.steps = set(chosen if isinstance(chosen, list) else [chosen])
        self._recording: profile | None = None
        self._began_ns = 0
        if late := sorted(step for step in self.steps if step > task.dataset.steps):
            warn(f"train.profile: the job ends before step {late[0]}, so that gets no trace.")

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._began_ns = time.time_ns() - 10**9  # a second early, for clocks that differ
        if self.mesh.rank not in traced_ranks(self.mesh.world.size):
            self.mesh.world.barrier()
            yield
            return
        on_gpu = self.mesh.device.type == "cuda"
        with profile(
            activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu],
            experimental_config=torch_calls.profiling_all_threads(),  # the lanes too
        ) as self._recording:
            self.mesh.backend.meter.is_traced = True
            self.mesh.world.barrier()  # or the trace would show a wait for a profiler to start
            yield
            self.mesh.backend.synchronize()
            self.mesh.backend.meter.is_traced = False

    def publish(self, step: int) -> None:
        recording, self._recording = self._recording, None
        origin_ns = self.mesh.world.from_first(lambda: self._began_ns)
        mine = _events(recording, self.mesh.place, origin_ns) if recording else []
        if everyones := self.mesh.world.gather(mine):
            self._write(step, [event for events in everyones for event in events])
        self.mesh.world.barrier()

    def _write(self, step: int, events: list[TraceEvent]) -> None:
        uri = storage.join(self.output, "profile", f"step-{step}.json.gz")
        try:
            with storage.publish(uri) as path:
                path.write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode(), 3))
        except Exception as error:  # each file system has errors of its own
            self.warn(f"train.profile: the trace of step {step} could not be saved: {error}")


def traced_ranks(ranks: int) -> set[int]:
    """Evenly spaced from the first to the last."""
    return {number * (ranks - 1) // (MOST_RANKS - 1) for number in range(MOST_RANKS)}


def _events(recording: profile, place: Rank, origin_ns: int) -> list[TraceEvent]:
    """With ids that no other rank uses, and times from one origin on the wall clock."""
    with tempfile.TemporaryDirectory() as folder:
        recording.export_chrome_trace(str(file := Path(folder, "trace.json")))
        trace = json.loads(file.read_bytes())
    rank, origin_us = place.rank, (trace["baseTimeNanoseconds"] - origin_ns) / 1000
    events, tracks = [], {}
    for event in trace["traceEvents"]:
        if isinstance(event.get("pid"), int) and not event["name"].startswith("process_"):
            on_gpu = event["pid"] != os.getpid()
            event["pid"] = 2 * rank + 1 + on_gpu
            event["ts"] += origin_us
            if "id" in event:
                event["id"] = f"{rank}:{event['id']}"
            if event["ph"] == "X":
                tracks[event["pid"]] = f"rank {rank}{' GPU' * on_gpu}, block {place.block}"
            events.append(event)
    names = [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
        for pid, name in tracks.items()
    ]
    return names + [event for event in events if event["pid"] in tracks]
