"""Children's output on its way to storage, in whole files, since object stores cannot append."""

import json
import threading
import time

VERSION = 1


class LogWriter:
    """Writes `FOLDER/ATTEMPT-NANOSECONDS.json`. The names sort in the order of writing."""

    def __init__(self, folder: str, attempt: int) -> None:
        self.folder = folder
        self.attempt = attempt
        self.pending: list[tuple[int, float, str]] = []
        self._stamp = 0
        self._writing = threading.Lock()

    def add(self, rank: int, when: float, text: str) -> None:
        self.pending.append((rank, when, text))

    def flush(self) -> None:
        """Lines stay pending if this raises. Another thread may add lines meanwhile."""
        import fsspec  # most jobs start without printing, and need not wait for this

        with self._writing:
            if not (lines := self.pending[:]):
                return
            self._stamp = max(self._stamp + 1, time.time_ns())
            files, folder = fsspec.url_to_fs(self.folder)
            path = f"{folder}/{self.attempt:06}-{self._stamp}.json"
            document = {"version": VERSION, "attempt": self.attempt, "lines": lines}
            files.makedirs(folder, exist_ok=True)
            files.pipe_file(f"{path}.part", json.dumps(document).encode())
            files.mv(f"{path}.part", path)
            del self.pending[: len(lines)]
