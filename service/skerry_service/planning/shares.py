"""Each replica's share of the global batch, by its speed."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from skerry.rules.batches import even_samples, own_microbatch
from skerry.rules.ranges import ceil_div
from skerry_service.planning.layout import Layout
from skerry_service.planning.pieces import Pieces


@dataclass(frozen=True)
class Shares:
    samples: list[int]
    """This and the next: by data index."""
    speeds: list[float]
    """The speed at which equal devices would take as long for a sample."""
    in_step: Sequence[Sequence[int]] = ()
    """Sets of unequal replicas that meet in every pass."""

    @cached_property
    def largest(self) -> int:
        return max(self.samples)

    @cached_property
    def top_speed(self) -> float:
        return max(self.speeds)

    def loads(self, rows: int) -> Iterator[tuple[float, float]]:
        """Microbatches and samples that take as long at the top speed as each kind of replica."""
        for samples, speed in self._kinds:
            passes = ceil_div(samples, own_microbatch(rows, samples, self.largest))
            yield passes * self.top_speed / speed, samples * self.top_speed / speed
        for replicas in self.in_step:  # A blank pass takes as long as a sample.
            kinds = {(self.samples[data], self.speeds[data]) for data in replicas}
            cuts = [(n, own_microbatch(rows, n, self.largest), speed) for n, speed in kinds]
            passes = max(ceil_div(n, size) for n, size, _ in cuts)
            for samples, size, speed in cuts:
                blanks = passes - ceil_div(samples, size)
                yield passes * self.top_speed / speed, (samples + blanks) * self.top_speed / speed

    @cached_property
    def _kinds(self) -> set[tuple[int, float]]:
        return set(zip(self.samples, self.speeds, strict=True))


def share_options(pieces: Pieces, layout: Layout) -> Iterator[Shares]:
    """By speed. Replicas that meet in every pass may do better with equal shares."""
    batch, degrees = pieces.work.spec.train.global_batch_size, layout.degrees
    if layout.seating.has_one_speed:
        yield _even(batch, degrees.data, layout.seating.speeds[0])
        return
    most = max(pieces.flops)
    speeds = [
        min(most / flops * speed for flops, speed in zip(pieces.flops, own, strict=True) if flops)
        for own in layout.cell_speeds
    ]
    in_step = []
    if pieces.work.shards_params or degrees.expert > 1:
        sets = ([c // degrees.sequence for c in shard.copies] for shard in layout.shard_groups)
        in_step = [own for own in sets if len({speeds[data] for data in own}) > 1]
    yield Shares(samples_by_speed(batch, speeds), speeds, in_step)
    if in_step:
        slowest = {data: min(speeds[other] for other in own) for own in in_step for data in own}
        levelled = [slowest.get(data, speed) for data, speed in enumerate(speeds)]
        yield Shares(samples_by_speed(batch, levelled), speeds, in_step)


def samples_by_speed(batch: int, speeds: Sequence[float]) -> list[int]:
    """Such that the last replica to finish does so soonest. Each gets one, if there are enough."""
    if len(set(speeds)) == 1:
        return even_samples(batch, len(speeds))
    least = int(batch >= len(speeds))
    each = (batch - least * len(speeds)) / sum(speeds)
    samples = [max(least, int(each * speed)) for speed in speeds]
    ends = [((samples[data] + 1) / speed, data) for data, speed in enumerate(speeds)]
    heapq.heapify(ends)
    for _ in range(batch - sum(samples)):
        _, data = ends[0]
        samples[data] += 1
        heapq.heapreplace(ends, ((samples[data] + 1) / speeds[data], data))
    return samples


@lru_cache
def _even(batch: int, replicas: int, speed: float) -> Shares:
    return Shares(even_samples(batch, replicas), [speed] * replicas)
