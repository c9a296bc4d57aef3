"""A job's data to tokens. What is too much for one task is shared among all nodes."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager

from skerry.messages.child import Progress
from skerry.messages.dataset import Dataset
from skerry.messages.tasks import Pack, Part, Prepare, Tokenize
from skerry_service.cluster.agents import GLANCE_S, Agents, TaskRunner, UsableNode

THREADS = 2
"""For each process. Reading rows and filling chat templates is Python, and could not feed more."""
PARTS_AT_ONCE = 8
"""A task takes up to so many, since it has to load the tokenizer first."""
LARGE_AT_ONCE = 4
"""Each has a few hundred MB in every one of its processes."""


class Tokenizing:
    def __init__(self, agents: Agents) -> None:
        self._agents = agents
        self._turns = threading.Semaphore(LARGE_AT_ONCE)
        self._progress: dict[str | None, Callable[[], Progress]] = {}

    def prepare(self, task: Prepare, job_id: str | None, timeout: float) -> Dataset:
        """Parts that were finished outlast a failure, in the cache."""

        def note(progress: Progress) -> None:
            self._progress[job_id] = lambda: progress

        try:
            with self._agents.runner(job_id, timeout) as runner:
                if isinstance(found := runner.run(task, on_progress=note), Dataset):
                    return found
                shares = _Shares(task, found.parts, runner)
                self._progress[job_id] = shares.progress
                with self._turn(runner):
                    shares.run(self._lanes())
                return runner.run(Pack(**vars(task), streams=found.streams))
        finally:
            self._progress.pop(job_id, None)

    def progress(self, job_id: str | None) -> Progress | None:
        """Bytes that are tokenized, of those that the cache lacked."""
        measure = self._progress.get(job_id)
        return measure() if measure else None

    @contextmanager
    def _turn(self, runner: TaskRunner) -> Iterator[None]:
        while not self._turns.acquire(timeout=GLANCE_S):
            runner.check()
        try:
            yield
        finally:
            self._turns.release()

    def _lanes(self) -> list[UsableNode]:
        """A node for each process to run, the nodes in turn."""
        nodes = self._agents.usable()
        counts = [max(1, node.idle_cores // THREADS) for node in nodes]
        pairs = list(zip(nodes, counts, strict=True))
        return [node for turn in range(max(counts)) for node, count in pairs if turn < count]


class _Shares:
    """Each lane takes the next parts when it is free, so a slow node does fewer."""

    def __init__(self, task: Prepare, parts: list[Part], runner: TaskRunner) -> None:
        self._task, self._left, self._runner = task, deque(parts), runner
        self._total = sum(part.size for part in parts)
        self._done: list[int] = []
        """For each share that has been taken."""
        self._lock = threading.Lock()

    def progress(self) -> Progress:
        return Progress(min(sum(self._done), self._total), self._total)

    def run(self, nodes: list[UsableNode]) -> None:
        nodes = nodes[: len(self._left)]
        with ThreadPoolExecutor(len(nodes)) as threads:
            lanes = [threads.submit(self._lane, node, nodes) for node in nodes]
            for lane in as_completed(lanes):
                if error := lane.exception():
                    self._runner.stopped.set()
                    raise error

    def _lane(self, node: UsableNode, nodes: list[UsableNode]) -> None:
        # A file that cannot be split leaves the other lanes' cores to its own.
        threads = max(THREADS, node.idle_cores // sum(other is node for other in nodes))
        while self._tokenize_next(node, threads, len(nodes)):
            pass

    def _tokenize_next(self, node: UsableNode, threads: int, lanes: int) -> bool:
        with self._lock:
            if not self._left:
                return False
            count = min(PARTS_AT_ONCE, max(1, len(self._left) // (2 * lanes - 1)))
            share, number = [self._left.popleft() for _ in range(count)], len(self._done)
            self._done.append(0)

        def note(progress: Progress) -> None:
            self._done[number] = progress.done

        self._runner.run(Tokenize(**vars(self._task), parts=share, threads=threads), node, note)
        self._done[number] = sum(part.size for part in share)
        return True
