"""Weigh every layout that the spec allows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby

from skerry.plan import Degrees
from skerry.rules.ranges import ceil_div
from skerry_service.planning.batches import Microbatches, microbatch_options
from skerry_service.planning.blocks import Blocks, free_devices, with_room
from skerry_service.planning.degrees import fillings, worker_counts
from skerry_service.planning.hardware import UNEVEN_MICROBATCHES
from skerry_service.planning.layout import Layout, Outer
from skerry_service.planning.memory import fits, peak_bytes
from skerry_service.planning.pieces import Pieces
from skerry_service.planning.placement import Placer
from skerry_service.planning.shares import share_options
from skerry_service.planning.state import Replicas, least_bytes
from skerry_service.planning.timing import Timing
from skerry_service.planning.workload import Workload


@dataclass(frozen=True)
class Candidate:
    timing: Timing
    batches: Microbatches
    peak_bytes: int
    fits: bool
    step_s: float
    """The mean over the job."""

    @property
    def work(self) -> Workload:
        return self.timing.work

    @property
    def pieces(self) -> Pieces:
        return self.timing.pieces

    @property
    def layout(self) -> Layout:
        return self.timing.layout

    @classmethod
    def of(cls, timing: Timing, batches: Microbatches, step_s: float | None = None) -> "Candidate":
        pieces, layout = timing.pieces, timing.layout
        peak = peak_bytes(pieces, batches, timing.replicas, layout.slow_edges)
        has_room = fits(pieces, layout, batches, peak)
        return cls(timing, batches, peak, has_room, step_s or timing.mean_step_s(batches))

    @classmethod
    def fastest(cls, timing: Timing) -> "Candidate":
        """With the fastest microbatch that fits, or else the smallest."""
        options = microbatch_options(timing.work, timing.layout.degrees, timing.shares.largest)
        step_s = {batches: timing.mean_step_s(batches) for batches in options}
        by_speed = sorted(options, key=lambda b: step_s[b] * (1 if b.even else UNEVEN_MICROBATCHES))
        too_large = math.inf
        for batches in by_speed:
            if batches.tokens < too_large:
                if (candidate := cls.of(timing, batches, step_s[batches])).fits:
                    return candidate
                too_large = batches.tokens
        return candidate

    def retimed(self, work: Workload) -> "Candidate":
        """The same layout, shares and microbatches, with other settings or speeds."""
        pieces = replace(self.pieces, work=work)
        return self.of(Timing(pieces, self.layout, self.timing.shares), self.batches)


def capacity(work: Workload, blocks: Blocks) -> int:
    """The most workers that the job's placement allows."""
    one_block = work.spec.network.placement == "require_one_block"
    return max(free_devices(blocks), default=0) if one_block else sum(free_devices(blocks))


def fitting(
    work: Workload, fixed: dict[str, int], blocks: Blocks, any_will_do: bool = False
) -> list[Candidate]:
    """The job's layouts that fit, the best first. `any_will_do` is that of `Search`.

    `auto` shards parameters only if none fits otherwise, or to keep a group from spanning blocks.
    """
    workers, best = work.spec.resources.workers, list[Candidate]()
    for settled in work.settled():
        search = Search(settled, fixed, blocks, any_will_do)
        found = search.ranked(workers) if workers else search.on_fewest_workers()
        if found and (not best or found[0].layout.straddles < best[0].layout.straddles):
            best = found
        if best and not best[0].layout.straddles:
            break
    return best


class Search:
    def __init__(
        self, work: Workload, fixed: dict[str, int], blocks: Blocks, any_will_do: bool = False
    ) -> None:
        """With `any_will_do`, it ends at the first layout that fits and straddles nothing."""
        self.work, self.fixed, self.blocks = work, fixed, blocks
        self._any_will_do = any_will_do
        self._pieces = cache(partial(Pieces, work))
        hosts = [host for hosts in blocks.values() for host in hosts]
        self._most_memory = max((host.memory or math.inf for host in hosts), default=0)
        self._all_memory = sum(
            (host.memory or math.inf) * (host.free if work.device == "cuda" else 1)
            for host in hosts
        )
        self._rank_sizes = {
            host.memory // ranks
            for host in hosts
            if host.memory
            for ranks in range(1, 2 if work.device == "cuda" else host.node.cpus + 1)
        }
        self._placers: dict[tuple[int, int], Placer] = {}

    def on_fewest_workers(self) -> list[Candidate]:
        """But on more, if that keeps auto degrees from splitting a group across blocks."""
        least = math.prod(self.fixed.values())
        most = capacity(self.work, self.blocks) if len(self.fixed) < 4 else least
        given_cell = self.fixed.get("tensor", 1) * self.fixed.get("sequence", 1)
        first: list[Candidate] = []
        # Stages beyond one for each layer and one for the head would save no memory.
        stages = self.fixed.get("pipeline", self.work.shape.layers + 1)
        for found in filter(None, (self.ranked(n, stages) for n in worker_counts(least, most))):
            if not found[0].layout.straddles:
                return found
            first = first or found
            if found[0].layout.cell == given_cell:
                break
        return first

    def ranked(self, workers: int, most_stages: float = math.inf) -> list[Candidate]:
        """The layouts that fit in memory, the best first."""
        if least_bytes(self.work) + workers * self.work.hardware.runtime_bytes > self._all_memory:
            return []
        placer = Placer(self.blocks, self.work.spec.network.placement, workers)

        def oddness(degrees: Degrees) -> tuple[int, bool, int]:
            """Groups that straddle blocks, and stages with nothing to do, are last resorts."""
            idle_stages = degrees.pipeline > self.work.shape.layers + 1
            return placer.straddles(degrees), idle_stages, -placer.spread(degrees)

        allowed = (d for d in fillings(self.work, self.fixed, workers) if d.pipeline <= most_stages)
        for _, tier in groupby(sorted(allowed, key=oddness), key=oddness):
            found = []
            for each in (c for d in tier if self._may_fit(d) for c in self._candidates(placer, d)):
                if self._any_will_do and not each.layout.straddles:
                    return [each]
                found.append(each)
            if found:
                # A move to roomier devices can make a layout straddle more than its tier.
                least = min(candidate.layout.straddles for candidate in found)
                found = [candidate for candidate in found if candidate.layout.straddles == least]
                return sorted(found, key=lambda candidate: candidate.step_s)
        return []

    def smallest_peak(self, workers: int) -> int | None:
        """Of the layout that comes nearest to fitting. None if no block holds an expert group."""
        placer = Placer(self.blocks, self.work.spec.network.placement, workers)
        for degrees in sorted(fillings(self.work, self.fixed, workers), key=self._least_bytes):
            if peaks := [self._weigh(layout).peak_bytes for layout in _layouts(placer, degrees)]:
                return min(peaks)
        return None

    def _may_fit(self, degrees: Degrees) -> bool:
        if self._most_memory == math.inf:
            return True
        holders = degrees.tensor * degrees.pipeline * degrees.expert
        mean = least_bytes(self.work, degrees.data * degrees.sequence) / holders  # needs no cut
        return mean <= self._most_memory and self._least_bytes(degrees) <= self._most_memory

    def _least_bytes(self, degrees: Degrees) -> int:
        """A bound that needs no placement: the smallest microbatch, and all replicas in a block."""
        samples = ceil_div(self.work.spec.train.global_batch_size, degrees.data)
        return peak_bytes(
            self._pieces(degrees.tensor, degrees.pipeline, degrees.expert),
            microbatch_options(self.work, degrees, samples)[0],
            Replicas(degrees.data * degrees.sequence, 1),
            slow_edges=frozenset(),
        )

    def _candidates(self, placer: Placer, degrees: Degrees) -> Iterator[Candidate]:
        for layout in _layouts(placer, degrees):
            candidate = self._weigh(layout)
            if not candidate.fits:
                # Larger GPUs, or fewer ranks on each host, may still hold it.
                roomy = self._roomy(candidate.peak_bytes, placer.workers)
                moved = roomy.place(degrees, layout.outer)
                candidate = self._weigh(moved) if moved else candidate
            if candidate.fits:
                yield candidate

    def _roomy(self, rank_bytes: int, workers: int) -> Placer:
        """Over the devices that hold such a rank. Only a few sizes make a difference."""
        size = min((s for s in self._rank_sizes if s >= rank_bytes), default=rank_bytes)
        if (size, workers) not in self._placers:
            blocks = with_room(self.blocks, self.work.device, size)
            self._placers[size, workers] = Placer(blocks, self.work.spec.network.placement, workers)
        return self._placers[size, workers]

    def _weigh(self, layout: Layout) -> Candidate:
        """On unequal devices, with the fastest stages and shares that fit."""
        sizes = layout.degrees.tensor, layout.degrees.pipeline, layout.degrees.expert
        cuts = [self._pieces(*sizes)]
        if layout.stage_speeds:
            cuts.append(self._pieces(*sizes, layout.stage_speeds))
        found = (
            Candidate.fastest(Timing(pieces, layout, shares))
            for pieces in cuts
            for shares in share_options(pieces, layout)
        )
        return min(found, key=lambda c: (not c.fits, c.step_s if c.fits else c.peak_bytes))


def _layouts(placer: Placer, degrees: Degrees) -> Iterator[Layout]:
    """With data crossing blocks and, where that is another layout, with the pipeline crossing."""
    outers: tuple[Outer, ...] = ("data", "pipeline")
    for outer in outers:
        if layout := placer.place(degrees, outer):
            yield layout
        if len(layout.seating.block_sizes) == 1 if layout else degrees.expert == 1:
            return
        if 1 in (degrees.data, degrees.pipeline):
            return
