"""A job's data to tokens. What is too much for one task is shared among all nodes."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from typing import Any

from skerry_service.cluster.agents import GLANCE_S, Agents, Errand, Site

THREADS = 2
"""For each process. Reading rows and filling chat templates is Python, and could not feed more."""
PARTS_AT_ONCE = 8
"""A task takes up to so many, since it has to load the tokenizer first."""
LARGE_AT_ONCE = 4
"""Each has a few hundred MB in every one of its processes."""

Plain = dict[str, Any]


class Tokenizing:
    def __init__(self, agents: Agents) -> None:
        self._agents = agents
        self._turns = threading.Semaphore(LARGE_AT_ONCE)
        self._progress: dict[str | None, Callable[[], tuple[int, int]]] = {}

    def prepare(
        self, spec: Plain, bounds: Plain | None, job_id: str | None, timeout: float
    ) -> Plain:
        """Returns the job's dataset. Parts that were finished outlast a failure, in the cache."""

        def note(event: Plain) -> None:
            self._progress[job_id] = lambda: (event["done"], event["total"])

        try:
            with self._agents.errand(spec, job_id, timeout) as errand:
                errand.common = {"bounds": bounds}
                found: Plain = errand.run("prepare", {"may_share": True}, on_progress=note)
                if "work" not in found:
                    return found
                shares = _Shares(found["work"], errand)
                self._progress[job_id] = shares.progress
                with self._turn(errand):
                    shares.run(self._lanes())
                dataset: Plain = errand.run("pack", {"streams": found["streams"]})
                return dataset
        finally:
            self._progress.pop(job_id, None)

    def progress(self, job_id: str | None) -> tuple[int, int] | None:
        """Bytes that are tokenized, of those that the cache lacked."""
        measure = self._progress.get(job_id)
        return measure() if measure else None

    @contextmanager
    def _turn(self, errand: Errand) -> Iterator[None]:
        while not self._turns.acquire(timeout=GLANCE_S):
            errand.check()
        try:
            yield
        finally:
            self._turns.release()

    def _lanes(self) -> list[Site]:
        """A site for each process to run, the nodes in turn."""
        sites = self._agents.usable()
        counts = [max(1, site.idle_cores // THREADS) for site in sites]
        pairs = list(zip(sites, counts, strict=True))
        return [site for turn in range(max(counts)) for site, count in pairs if turn < count]


class _Shares:
    """Each lane takes the next parts when it is free, so a slow node does fewer."""

    def __init__(self, work: list[Plain], errand: Errand) -> None:
        self._left, self._errand = deque(work), errand
        self._total = sum(part["bytes"] for part in work)
        self._done: list[int] = []
        """For each share that has been taken."""
        self._lock = threading.Lock()

    def progress(self) -> tuple[int, int]:
        return min(sum(self._done), self._total), self._total

    def run(self, sites: list[Site]) -> None:
        sites = sites[: len(self._left)]
        with ThreadPoolExecutor(len(sites)) as threads:
            lanes = [threads.submit(self._lane, site, sites) for site in sites]
            for lane in as_completed(lanes):
                if error := lane.exception():
                    self._errand.stopped.set()
                    raise error

    def _lane(self, site: Site, sites: list[Site]) -> None:
        # A file that cannot be split leaves the other lanes' cores to its own.
        threads = max(THREADS, site.idle_cores // sum(other is site for other in sites))
        while self._tokenize_next(site, threads, len(sites)):
            pass

    def _tokenize_next(self, site: Site, threads: int, lanes: int) -> bool:
        with self._lock:
            if not self._left:
                return False
            count = min(PARTS_AT_ONCE, max(1, len(self._left) // (2 * lanes - 1)))
            share, number = [self._left.popleft() for _ in range(count)], len(self._done)
            self._done.append(0)

        def note(event: Plain) -> None:
            self._done[number] = event["done"]

        self._errand.run("tokenize", {"work": share, "threads": threads}, site, note)
        self._done[number] = sum(part["bytes"] for part in share)
        return True
