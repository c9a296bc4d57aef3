"""Copies of a rank's state in memory that outlives its process, for a restart in place."""

import math
import mmap
import os
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from skerry.events import StepEvent
from skerry.messages.tasks import Train
from skerry.rules.ranges import ceil_div
from skerry_worker.host_memory import available_bytes
from skerry_worker.runtime.checkpoint.folder import Position
from skerry_worker.runtime.checkpoint.state import Shards
from skerry_worker.runtime.comm.lanes import Lane

COST_RATIO = 60
"""The time between two copies, or two `auto` saves, is at least so many times the cost of one."""
MEMORY_SHARE = 1 / 3
"""Of what a node has to spare. A save stages half as much again, and other jobs may come."""
HEAD_BYTES = 2**21
"""Of a slot: one byte that says whether it is whole, then its notes."""
ALIGNMENT = 64
FIRST_REVIEW, REVIEW_EVERY = 4, 32
"""After so many copies, ranks agree anew on the steps between two."""


class Stamp(NamedTuple):
    """Which state a copy is of. It sorts among checkpoints' folders."""

    attempt: int
    step: int


class _Notes(NamedTuple):
    stamp: Stamp
    layout: int
    position: Position
    """Without its events."""
    events: list[bytes]


class _Slot:
    def __init__(self, memory: mmap.mmap, start: int, like: list[Tensor]) -> None:
        self._memory, self._start = memory, start
        self.tensors: list[Tensor] = []
        whole, at = torch.frombuffer(memory, dtype=torch.uint8), start + HEAD_BYTES
        for live in like:
            self.tensors.append(whole[at : at + live.nbytes].view(live.dtype).view(live.shape))
            at += _aligned(live.nbytes)

    def notes(self) -> _Notes | None:
        """None unless the copy is whole."""
        head = self._memory[self._start : self._start + HEAD_BYTES]
        return pickle.loads(head[1:]) if head[0] else None

    def open(self) -> None:
        """From now until `seal`, the process may die and leave the copy torn."""
        self._memory[self._start] = 0

    def seal(self, notes: bytes) -> None:
        if len(notes) < HEAD_BYTES:
            self._memory[self._start + 1 : self._start + 1 + len(notes)] = notes
            self._memory[self._start] = 1


class MemoryCopies:
    """Every rank makes the same calls, and all copy after the same steps.

    Two slots take turns. So wherever a rank dies, all still hold the copy before the last.
    """

    def __init__(
        self, task: Train, shards: Shards, lane: Lane, warn: Callable[[str], None]
    ) -> None:
        self._attempt, self._shards, self._mesh = task.attempt, shards, shards.mesh
        self._lane, self._thread = lane, ThreadPoolExecutor(1, "memory-copy")
        self._on_cpu = self._mesh.device.type == "cpu"
        self._sealing: Future[None] | None = None
        self._events: dict[int, bytes] = {}
        self._costs: deque[float] = deque(maxlen=REVIEW_EVERY)
        self._steps: deque[float] = deque(maxlen=REVIEW_EVERY)
        self._last_step_ended: float | None = None
        self._copies, self._due, self._every = 0, 0, 1
        self._slots = self._make_slots(task.memory, warn)
        """The one that is written next comes first."""

    def newest(self) -> Stamp | None:
        """Of the copies that every rank has whole."""
        if not self._slots:
            return None
        found = filter(None, (slot.notes() for slot in self._slots))
        own = {notes.stamp for notes in found if notes.layout == self._shards.layout}
        return max(set.intersection(*self._mesh.world.gather_objects(own)), default=None)

    def load(self, stamp: Stamp) -> Position:
        while not (notes := self._slots[1].notes()) or notes.stamp != stamp:
            self._slots.reverse()
        for live, kept in zip(self._live(), self._slots[1].tensors, strict=True):
            live.copy_(kept)
        recent = list(map(pickle.loads, notes.events))
        return notes.position.model_copy(update={"recent": recent})

    def after_step(self, step: int, position: Callable[[], Position]) -> None:
        if not self._slots:
            return
        if self._last_step_ended is not None:
            self._steps.append(time.perf_counter() - self._last_step_ended)
        if step >= self._due:
            if self._sealing:
                self._sealing.result()
            if self._copies == FIRST_REVIEW or (self._copies and not self._copies % REVIEW_EVERY):
                own = steps_between(self._costs, self._steps)
                self._every = self._mesh.world.decide(own, max)
            self._copy(position)
            self._copies, self._due = self._copies + 1, step + self._every
        self._last_step_ended = time.perf_counter()

    def _copy(self, position: Callable[[], Position]) -> None:
        """On a GPU all of its time counts as its cost, though the next step runs meanwhile."""
        clock = time.thread_time if self._on_cpu else time.perf_counter
        began, slot = clock(), self._slots[0]
        self._slots.reverse()
        notes, pairs = self._notes(position()), list(zip(slot.tensors, self._live(), strict=True))

        def fill() -> None:
            for kept, live in pairs:
                kept.copy_(live, non_blocking=True)

        def seal() -> None:
            slot.seal(notes)
            self._costs.append(clock() - began)

        def seal_when_filled() -> None:
            self._lane.drain()
            seal()

        slot.open()
        if self._on_cpu:  # another thread would only share the core
            fill()
            seal()
        else:
            self._shards.optimizer.reader = self._lane.submit(fill)
            self._sealing = self._thread.submit(seal_when_filled)

    def _notes(self, position: Position) -> bytes:
        def pickled(event: StepEvent) -> bytes:
            return self._events.get(event.step) or pickle.dumps(event)

        # To pickle all events anew would cost more than a small model's tensors do.
        self._events = {event.step: pickled(event) for event in position.recent}
        stamp, bare = Stamp(self._attempt, position.step), position.model_copy()
        bare.recent = []
        return pickle.dumps(_Notes(stamp, self._shards.layout, bare, [*self._events.values()]))

    def _live(self) -> list[Tensor]:
        optimizer = self._shards.optimizer
        states = (state for bucket in optimizer.buckets for state in bucket.states)
        held = [flat for s in states for flat in (s.master, s.exp_avg, s.exp_avg_sq)]
        return [*held, *optimizer.exchange.carried().values()]

    def _make_slots(self, file: int | None, warn: Callable[[str], None]) -> list[_Slot]:
        """On all ranks, or on none."""
        plan, world, like = self._mesh.plan, self._mesh.world, self._live()
        # A node's ranks all die with its fork server.
        if plan.rescues and len({place.node_id for place in plan.ranks}) > 1:
            return []
        if self._shards.merges:  # blocks that are apart stand at different steps
            return []
        if not world.decide(file is not None, all) or file is None:
            return []
        size = HEAD_BYTES + sum(_aligned(live.nbytes) for live in like)
        fault = self._lack_of_room(file, 2 * size)
        if not fault:
            try:
                memory = _allocate(file, 2 * size)
            except OSError as error:
                fault = f"{self._mesh.place.node} gave no memory for it ({error.strerror})"
        if fault := world.first_fault(fault):
            warn(
                f"No copy of the workers' state is kept in memory, since {fault}. "
                "A lost worker costs the steps since the last checkpoint."
            )
            os.ftruncate(file, 0)
            return []
        # Unpinned, a copy holds up the host. That shows in its cost, and copies become rarer.
        self._mesh.backend.pin(torch.frombuffer(memory, dtype=torch.uint8))
        return [_Slot(memory, start, like) for start in (0, size)]

    def _lack_of_room(self, file: int, size: int) -> str | None:
        """Every rank looks before any takes its share."""
        plan, here = self._mesh.plan, self._mesh.place
        held = os.fstat(file).st_size  # since an earlier attempt
        everyones = self._mesh.world.gather_objects((size, held, available_bytes()))
        neighbours = (everyones[p.rank] for p in plan.ranks if p.node_id == here.node_id)
        sizes, helds, frees = zip(*neighbours, strict=True)
        to_come = plan.memory_per_rank_bytes * len(sizes) if self._on_cpu else 0
        allowed = max(0, min(frees) + sum(helds) - to_come) * MEMORY_SHARE
        if sizes == helds or sum(sizes) <= allowed:
            return None
        return (
            f"it takes {sum(sizes) / 2**30:.1f} GiB on {here.node}, "
            f"which can spare {allowed / 2**30:.1f}"
        )


def steps_between(costs: Iterable[float], steps: Iterable[float]) -> int:
    return max(1, math.ceil(COST_RATIO * median(costs) / median(steps)))


def _allocate(file: int, size: int) -> mmap.mmap:
    """All of it now, since a page that the kernel refuses later ends the process."""
    if os.fstat(file).st_size != size:
        os.ftruncate(file, 0)
    os.posix_fallocate(file, 0, size)
    return mmap.mmap(file, size)


def _aligned(size: int) -> int:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT
