"""How often each token may ask."""

import time
from collections.abc import Callable

BURST_S = 10


class Rates:
    """A leaky bucket for each name. Call it from the event loop alone."""

    def __init__(self, per_s: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._per_s, self._clock = per_s, clock
        self._buckets: dict[str, tuple[float, float]] = {}

    def allow(self, name: str) -> bool:
        """A refused request costs nothing, so a client that retries gets through."""
        now = self._clock()
        level, then = self._buckets.get(name, (0.0, now))
        level = max(0.0, level - (now - then) * self._per_s) + 1
        if level > BURST_S * self._per_s:
            return False
        self._buckets[name] = level, now
        return True
