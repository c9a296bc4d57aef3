"""Children's output on its way to storage, in whole files, since object stores cannot append."""

import json
import threading
import time
from itertools import groupby

from skerry import storage
from skerry.messages.child import Line

VERSION = 1


class LogWriter:
    """Writes `FOLDER/ATTEMPT-NANOSECONDS.json`. The names sort in the order of writing."""

    def __init__(self, folder: str, attempt: int) -> None:
        self.folder = folder
        self.attempt = attempt
        self.pending: list[tuple[int, int, Line]] = []
        """Each line's attempt and rank."""
        self._stamp = 0
        self._writing = threading.Lock()

    def add(self, rank: int, line: Line) -> None:
        self.pending.append((self.attempt, rank, line))

    def flush(self) -> None:
        """Lines stay pending if this raises. Another thread may add lines meanwhile."""
        with self._writing:
            for attempt, entries in groupby(self.pending[:], key=lambda entry: entry[0]):
                self._write(
                    attempt, lines := [(rank, line.time, line.text) for _, rank, line in entries]
                )
                del self.pending[: len(lines)]

    def _write(self, attempt: int, lines: list[tuple[int, float, str]]) -> None:
        self._stamp = max(self._stamp + 1, time.time_ns())
        with storage.publish(storage.join(self.folder, f"{attempt:06}-{self._stamp}.json")) as path:
            path.write_text(json.dumps({"version": VERSION, "attempt": attempt, "lines": lines}))
