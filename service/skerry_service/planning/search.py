"""Weigh every layout that the spec allows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

from skerry.plan import Degrees
from skerry_service.planning.batches import Microbatches, microbatch_options
from skerry_service.planning.blocks import Blocks, free_devices, with_room
from skerry_service.planning.degrees import fillings, worker_counts
from skerry_service.planning.hardware import UNEVEN_MICROBATCHES
from skerry_service.planning.layout import Layout, Outer
from skerry_service.planning.memory import fits, peak_bytes, sharers
from skerry_service.planning.pieces import Pieces
from skerry_service.planning.placement import Placer
from skerry_service.planning.timing import Timing
from skerry_service.planning.workload import Workload


@dataclass(frozen=True)
class Candidate:
    pieces: Pieces
    layout: Layout
    timing: Timing
    batches: Microbatches
    peak_bytes: int
    fits: bool
    step_s: float


def capacity(work: Workload, blocks: Blocks) -> int:
    """The most workers that the job's placement allows."""
    one_block = work.spec.network.placement == "require_one_block"
    return max(free_devices(blocks), default=0) if one_block else sum(free_devices(blocks))


class Search:
    def __init__(self, work: Workload, fixed: dict[str, int], blocks: Blocks) -> None:
        self.work, self.fixed, self.blocks = work, fixed, blocks
        self._pieces = cache(partial(Pieces, work))
        hosts = [host for hosts in blocks.values() for host in hosts]
        self._most_memory = max((host.memory or math.inf for host in hosts), default=0)
        self._even_gpus = work.device == "cuda" and len({host.memory for host in hosts}) == 1
        self._largest_block = max(free_devices(blocks), default=0)

    def on_fewest_workers(self) -> list[Candidate]:
        least = math.prod(self.fixed.values())
        most = capacity(self.work, self.blocks) if len(self.fixed) < 4 else least
        return next(filter(None, map(self.ranked, worker_counts(least, most))), [])

    def ranked(self, workers: int) -> list[Candidate]:
        """The layouts that fit in memory, the best first."""
        placer = Placer(self.blocks, self.work.spec.network.placement, workers)
        allowed = list(fillings(self.work, self.fixed, workers))
        # The odd ones are many, and dear to weigh: they are a last resort.
        for odd in (False, True):
            found = [
                candidate
                for degrees in allowed
                if self._is_odd(degrees) == odd and self._may_fit(degrees)
                for candidate in self._candidates(placer, degrees)
            ]
            found.sort(key=lambda candidate: (candidate.layout.straddles, candidate.step_s))
            if found:
                return [c for c in found if c.layout.straddles == found[0].layout.straddles]
        return []

    def smallest_peak(self, workers: int) -> int:
        """Of the layout that comes nearest to fitting."""
        placer = Placer(self.blocks, self.work.spec.network.placement, workers)
        degrees = min(fillings(self.work, self.fixed, workers), key=self._least_bytes)
        return min(self._weigh(layout).peak_bytes for layout in _layouts(placer, degrees))

    def _is_odd(self, degrees: Degrees) -> bool:
        return degrees.tensor * degrees.sequence > self._largest_block

    def _may_fit(self, degrees: Degrees) -> bool:
        return self._least_bytes(degrees) <= self._most_memory

    def _least_bytes(self, degrees: Degrees) -> int:
        """A bound that needs no placement: the smallest microbatch, and all replicas in a block."""
        return peak_bytes(
            self._pieces(degrees.tensor, degrees.pipeline),
            microbatch_options(self.work, degrees)[0],
            sharers(self.work, degrees.data * degrees.sequence, 1),
        )

    def _candidates(self, placer: Placer, degrees: Degrees) -> Iterator[Candidate]:
        for layout in _layouts(placer, degrees):
            candidate = self._weigh(layout)
            if not candidate.fits and not self._even_gpus:
                # Larger GPUs, or fewer ranks on each host, may still hold it.
                roomy = with_room(self.blocks, self.work.device, candidate.peak_bytes)
                moved = Placer(roomy, placer.policy, placer.workers).place(degrees, layout.outer)
                candidate = self._weigh(moved) if moved else candidate
            if candidate.fits:
                yield candidate

    def _weigh(self, layout: Layout) -> Candidate:
        """With the fastest microbatch that fits, or else the smallest."""
        pieces = self._pieces(layout.degrees.tensor, layout.degrees.pipeline)
        timing = Timing(pieces, layout)
        options = microbatch_options(self.work, layout.degrees)
        by_speed = sorted(
            options, key=lambda b: timing.step_s(b) * (1 if b.even else UNEVEN_MICROBATCHES)
        )
        for batches in (*by_speed, options[0]):
            peak = peak_bytes(pieces, batches, timing.sharers)
            if fitting := fits(pieces, layout, batches, peak):
                break
        return Candidate(pieces, layout, timing, batches, peak, fitting, timing.step_s(batches))


def _layouts(placer: Placer, degrees: Degrees) -> Iterator[Layout]:
    """With data crossing blocks and, where that is another layout, with the pipeline crossing."""
    outers: tuple[Outer, ...] = ("data", "pipeline")
    for outer in outers:
        if layout := placer.place(degrees, outer):
            yield layout
        if not layout or len(layout.seating.block_ends) == 1:
            return
        if 1 in (degrees.data, degrees.pipeline):
            return
