"""Finds a rank that is always the slow one."""

from collections import Counter
from collections.abc import Iterator
from statistics import median_low

from skerry.plan import Plan
from skerry_worker.runtime.ranges import share, width

SLOWER, AT_LEAST_S, STEPS_IN_A_ROW = 1.5, 0.02, 20


class Stragglers:
    def __init__(self, plan: Plan, global_batch_size: int) -> None:
        self.ranks, copies = plan.ranks, plan.parallel.data
        # Only ranks with the same layers and as many samples have the same work.
        self._alike: dict[tuple[int, int], list[int]] = {}
        for place in self.ranks:
            samples = width(share(global_batch_size, place.data, copies))
            self._alike.setdefault((place.pipeline, samples), []).append(place.rank)
        self._streaks: Counter[int] = Counter()
        self._named: set[int] = set()

    def observe(self, compute_s: list[float]) -> Iterator[str]:
        """Takes each rank's time in a step less its waiting. Warns once of each slow rank."""
        for alike in self._alike.values():
            usual = median_low(compute_s[rank] for rank in alike)
            for rank in alike:
                is_slow = compute_s[rank] > max(SLOWER * usual, usual + AT_LEAST_S)
                self._streaks[rank] = self._streaks[rank] + 1 if is_slow else 0
                if self._streaks[rank] == STEPS_IN_A_ROW and rank not in self._named:
                    self._named.add(rank)
                    yield (
                        f"Rank {rank} on {self.ranks[rank].node} has been the slow one for "
                        f"{STEPS_IN_A_ROW} steps: it computes for {compute_s[rank]:.2g} s a step "
                        f"where its peers take {usual:.2g} s. Check that node's device and load."
                    )
